"""The interface of an optimizer, and the one loop that runs any of them."""

from dataclasses import dataclass
from enum import StrEnum
from typing import Any, Protocol

import torch
from torch import Tensor

from voxbook.base.buffers import reuse_buffers
from voxbook.registration.terms import Term
from voxbook.registration.transform_models.protocol import TransformModel


class StopReason(StrEnum):
    """Why a solve ended."""

    CONVERGED = "converged"
    COMPLETED = "completed its schedule"
    STALLED = "no step improved the alignment"
    ITERATION_LIMIT = "reached the iteration limit"
    FOLDS = "every deformation that was tried folded"
    NO_STRUCTURE = "the images have no structure in common to align"

    @property
    def is_success(self) -> bool:
        return self in (StopReason.CONVERGED, StopReason.COMPLETED)


@dataclass(frozen=True)
class Problem:
    """Find the parameters of `model` at which the gradient of `objective` vanishes, to within `tol` mm RMS."""

    objective: Term
    model: TransformModel
    tol: float


@dataclass(kw_only=True)
class OptimizerState:
    """What every optimizer tracks. Each adds fields of its own in a subclass.

    Attributes:
        parameters: The current estimate.
        evaluated: The last accepted parameters at which the objective was evaluated.
        costs: The cost at the start and after each iteration; a rejected step repeats it.
        step_length: Of the last step in mm RMS, which estimates the distance to the root of the gradient.
    """

    parameters: Tensor
    evaluated: Tensor
    costs: list[float]
    step_length: float = 0.0


class Optimizer(Protocol):
    """An iteration over an explicit state. The optimizer itself holds only settings, so one serves every level."""

    def init(self, problem: Problem, parameters: Tensor) -> OptimizerState: ...

    def step(self, problem: Problem, state: Any) -> OptimizerState:
        """The state after one iteration. It may be the same object, updated in place."""

    def terminate(self, problem: Problem, state: Any) -> StopReason | None:
        """Why to stop in this state, or None to continue."""


@dataclass(frozen=True)
class Solution:
    """The end of a solve, with the fields of `OptimizerState`."""

    parameters: Tensor
    evaluated: Tensor
    stop: StopReason
    costs: tuple[float, ...] = ()
    step_length: float = 0.0


@torch.no_grad()
@reuse_buffers()
def minimize(optimizer: Optimizer, problem: Problem, start: Tensor, max_iterations: int) -> Solution:
    """A solve that does not converge never ends on a higher cost than it began with."""
    state, stop = optimizer.init(problem, start), StopReason.ITERATION_LIMIT
    for _ in range(max_iterations):
        state = optimizer.step(problem, state)
        if (reason := optimizer.terminate(problem, state)) is not None:
            stop = reason
            break
    if stop == StopReason.CONVERGED or state.costs[-1] <= state.costs[0]:
        return Solution(state.parameters, state.evaluated, stop, tuple(state.costs), state.step_length)
    return Solution(start, start, stop, tuple(state.costs), state.step_length)
