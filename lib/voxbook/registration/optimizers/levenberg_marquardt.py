"""Levenberg-Marquardt, for any objective with a Hessian and any model."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from voxbook.registration.optimizers.linear_solvers import MIN_DAMPING, build_damped_solver, dot
from voxbook.registration.optimizers.protocol import OptimizerState, Problem, StopReason
from voxbook.registration.optimizers.step_rules import LBFGS, GaussNewton
from voxbook.registration.terms import HessianOperator, ValueAndGradient, build_hessian

_INITIAL_DAMPING = 1e-3
_MAX_DAMPING = 1e3  # if a step with this damping still fails, there is no descent direction
_MAX_STEP_VOXELS = 1.5  # RMS; the descriptors' capture range
_TIGHT_TOL_VOXELS = 1e-3  # a tolerance below this applies to the whole field of view, including the background
_CONVERGENCE_WINDOW = 15  # iterations under a tight tolerance: along flat directions, one step understates the error
_LINEAR_SOLVE_ACCURACY = 0.1  # more costs as much as the evaluations that it saves
_LINEAR_STEP_VOXELS = 0.25  # RMS, within which the gradient is close to linear in the step


@dataclass(kw_only=True)
class _State(OptimizerState):
    """`short_step_count` is the number of consecutive steps within the tolerance, and `trust_radius` is in mm RMS."""

    current: ValueAndGradient
    hessian: HessianOperator
    step_rule: GaussNewton
    trust_radius: float
    damping: float = _INITIAL_DAMPING
    short_step_count: int = 0
    has_converged: bool = False


@dataclass(frozen=True, kw_only=True)
class Solver:
    """The default optimizer: Levenberg-Marquardt, with steps that L-BFGS corrects.

    A step is accepted if it lowers the cost. An inverse-compositional gradient is not exactly the cost's derivative, so
    that rule alone would stall near the root. A short step is therefore also accepted if the gradient, integrated along
    it, is negative. The solve thus ends at the root itself, which is what the implicit gradient differentiates.

    Attributes:
        steps: Creates the rule that turns gradients into steps: `LBFGS`, `Anderson` or `GaussNewton`.
        guarded: Limit each step, and reject and damp one that fails. If false, every step is taken.
        dtype: The precision in which the normal equations are solved. By default it is as in `build_damped_solver`.
    """

    steps: Callable[[], GaussNewton] = LBFGS
    guarded: bool = True
    dtype: torch.dtype | None = None

    def init(self, problem: Problem, parameters: Tensor) -> _State:
        hessian, current = build_hessian(problem.objective, parameters), problem.objective.evaluate(parameters)
        return _State(
            parameters=parameters,
            evaluated=parameters,
            costs=[float(current.cost)],
            current=current,
            hessian=hessian,
            step_rule=self.steps(),
            trust_radius=_MAX_STEP_VOXELS * problem.model.grid.voxel,
        )

    def step(self, problem: Problem, state: _State) -> _State:
        grid, tol, damping = problem.model.grid, problem.tol, state.damping
        linear_solve = build_damped_solver(state.hessian, damping, _LINEAR_SOLVE_ACCURACY, self.dtype)
        step = state.step_rule.compute_step(state.current.gradient, linear_solve, damping)
        curvature, squared_norm = torch.stack([dot(step, state.hessian.apply(step)), dot(step, step)]).tolist()
        is_tight = tol < _TIGHT_TOL_VOXELS * grid.voxel
        # By default the Hessian weights the length, so that displacements of the background do not count.
        length = state.step_length = (squared_norm if is_tight else max(min(curvature, squared_norm), 0)) ** 0.5
        is_short = length <= tol and (state.short_step_count > 0 or damping <= 1)
        state.short_step_count = state.short_step_count + 1 if is_short else 0
        state.has_converged = is_short and (
            not is_tight or length <= tol / 100 or state.short_step_count == _CONVERGENCE_WINDOW or damping > 1
        )
        if state.has_converged:
            state.parameters = problem.model.update_parameters(state.parameters, step)
            return state
        if length > state.trust_radius and self.guarded:
            ratio, state.step_length = state.trust_radius / length, state.trust_radius
            step, curvature = step * ratio, curvature * ratio**2
        self._try_step(problem, state, step, curvature)
        return state

    def terminate(self, problem: Problem, state: _State) -> StopReason | None:
        if state.has_converged:
            return StopReason.CONVERGED
        return StopReason.STALLED if state.damping > _MAX_DAMPING else None

    def _try_step(self, problem: Problem, state: _State, step: Tensor, curvature: float) -> None:
        """Accept or reject `step`, whose `stepᵀ H step` is `curvature`, and adapt the damping and the trust radius."""
        voxel, length, current = problem.model.grid.voxel, state.step_length, state.current
        candidate = problem.model.update_parameters(state.parameters, step)
        trial = problem.objective.evaluate(candidate)
        state.step_rule.record_step(step, trial.gradient - current.gradient, curvature)
        cost, derivative = torch.stack([trial.cost, dot(step, current.gradient + trial.gradient)]).tolist()
        is_descent = length < _LINEAR_STEP_VOXELS * voxel and derivative < 0
        is_accepted = cost < state.costs[-1] or is_descent or not self.guarded
        if is_accepted:
            state.parameters, state.evaluated, state.current = candidate, candidate, trial
            state.damping = max(state.damping / 5, MIN_DAMPING)
            state.trust_radius = min(max(state.trust_radius, 2 * length), _MAX_STEP_VOXELS * voxel)
        else:
            state.damping, state.trust_radius = max(state.damping * 4, 0.02), length / 2
        state.costs.append(cost if is_accepted else state.costs[-1])
