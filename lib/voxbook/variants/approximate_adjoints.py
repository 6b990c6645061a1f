"""Two common approximations of the implicit gradient, to compare it with."""

from dataclasses import dataclass

import torch
from torch import Tensor

from voxbook.registration.differentiation.implicit import ZeroStep
from voxbook.registration.optimizers.linear_solvers import MIN_DAMPING, build_damped_solver
from voxbook.registration.terms import HessianOperator, Term
from voxbook.registration.transform_models.protocol import TransformModel


@dataclass(frozen=True)
class Unrolled:
    """Record `steps` more iterations `θ ← θ - gain · H⁻¹ F(θ)` at the solution, and backpropagate through them.

    This sums as many terms of the Neumann series of `J⁻¹`, so it tends to the implicit gradient if the iteration
    contracts, which for a spline needs a `gain` well under ½. Its memory grows with every step.
    """

    steps: int
    gain: float = 0.3

    def __call__(
        self, objective: Term, model: TransformModel, solution: Tensor, curvature: HessianOperator, accuracy: float
    ) -> Tensor:
        inverse = build_damped_solver(curvature, MIN_DAMPING, accuracy, torch.float64)
        for _ in range(self.steps):  # at the solution each step is zero, and only its derivative matters
            solution = model.update_parameters(
                solution, self.gain * ZeroStep.apply(objective.evaluate(solution).gradient, inverse)
            )
        return solution


def gauss_newton(gain: float = 1.0) -> Unrolled:
    """Use the Gauss-Newton matrix H, divided by `gain`, in place of the true Jacobian. That is one unrolled step."""
    return Unrolled(1, gain)
