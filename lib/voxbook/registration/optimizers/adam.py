"""Adam (Kingma and Ba, ICLR 2015), for objectives without a Hessian."""

from dataclasses import dataclass

import numpy as np
from torch import Tensor

from voxbook.base.buffers import allocate_zeros
from voxbook.base.dispatch import with_kernels
from voxbook.base.jit import choose_thread_count, launch_kernel
from voxbook.geometry.fields import design_gaussian_filters, filter_axes, is_float32
from voxbook.registration.kernels import adam as kernels
from voxbook.registration.optimizers.protocol import OptimizerState, Problem, StopReason

_FIRST_MOMENT_DECAY, _SECOND_MOMENT_DECAY = 0.8, 0.999  # the first is below the paper's, for solves of few iterations
_EPSILON = 1e-12  # below any gradient that the images cause


@dataclass(kw_only=True)
class _State(OptimizerState):
    gradient: Tensor
    first_moment: Tensor
    second_moment: Tensor
    filters: list[np.ndarray]


def _update_moments_on_cpu(gradient: Tensor, first: Tensor, second: Tensor, rate: float) -> Tensor:
    constants = np.array([1 - _FIRST_MOMENT_DECAY, 1 - _SECOND_MOMENT_DECAY, rate, _EPSILON], np.float32)
    arrays = (one.view(-1).numpy() for one in (gradient, first, second))
    launch_kernel(kernels.update_moments, choose_thread_count(gradient.numel() // 4), *arrays, constants)
    return gradient


@with_kernels(is_float32, cpu=_update_moments_on_cpu)
def _update_moments(gradient: Tensor, first: Tensor, second: Tensor, rate: float) -> Tensor:
    """Update both moments in place, and return `rate · m / √v`, which may overwrite `gradient`."""
    first.lerp_(gradient, 1 - _FIRST_MOMENT_DECAY)
    second.lerp_(gradient.square(), 1 - _SECOND_MOMENT_DECAY)
    return rate * first / second.sqrt().add_(_EPSILON)


@dataclass(frozen=True)
class Adam:
    """A fixed number of steps `-rate · m / √v`, where m and v are running means of the gradient and of its square.

    `torch.optim.Adam` cannot be used, because a model may compose a step with its parameters instead of adding it.

    Attributes:
        iterations: Above 50, the stage needs a `max_iterations` that is at least as high.
        first_step, last_step: The RMS displacement per step, in the shortest voxel sides. It falls geometrically.
        smoothing: For a field of steps, the standard deviation in voxels of a Gaussian G. The iteration then runs on
            the variable p of `step = G p`.
    """

    iterations: int = 50
    first_step: float = 0.5
    last_step: float = 0.02
    smoothing: float = 0.0

    def init(self, problem: Problem, parameters: Tensor) -> _State:
        current = problem.objective.evaluate(parameters)
        gradient = current.gradient
        first_moment, second_moment = (
            allocate_zeros(gradient.shape, gradient.dtype, gradient.device) for _ in range(2)
        )
        return _State(
            parameters=parameters,
            evaluated=parameters,
            costs=[float(current.cost)],
            gradient=gradient,
            first_moment=first_moment,
            second_moment=second_moment,
            filters=design_gaussian_filters(problem.model.grid, self.smoothing) if self.smoothing else [],
        )

    def step(self, problem: Problem, state: _State) -> _State:
        count = len(state.costs)

        def smooth(values: Tensor) -> Tensor:
            return filter_axes(values, state.filters) if state.filters else values.clone()

        length = self.first_step * (self.last_step / self.first_step) ** (count / self.iterations)
        bias_correction = (1 - _SECOND_MOMENT_DECAY**count) ** 0.5 / (1 - _FIRST_MOMENT_DECAY**count)
        rate = length * float(problem.model.grid.spacing.min()) * bias_correction / state.gradient.numel() ** 0.5
        state.gradient = smooth(state.gradient)  # reassigning frees each field as early as possible
        state.gradient = smooth(_update_moments(state.gradient, state.first_moment, state.second_moment, -rate))
        state.parameters = state.evaluated = problem.model.update_parameters(state.parameters, state.gradient)
        if count == self.iterations:
            state.step_length = float(state.gradient.norm())
        del state.gradient
        current = problem.objective.evaluate(state.parameters)
        state.gradient = current.gradient
        state.costs.append(float(current.cost))
        return state

    def terminate(self, problem: Problem, state: _State) -> StopReason | None:
        return StopReason.COMPLETED if len(state.costs) > self.iterations else None
