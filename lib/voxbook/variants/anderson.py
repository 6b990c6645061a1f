"""Anderson acceleration as a step rule."""

import torch
from torch import Tensor

from voxbook.registration.optimizers.linear_solvers import LinearOperator
from voxbook.registration.optimizers.step_rules import LBFGS


class Anderson(LBFGS):
    """Anderson acceleration, with the last `memory` steps S and gradient changes Y.

    γ minimizes `|g - Yγ|` in the metric of H⁻¹, and the step is `-Sγ - H⁻¹(g - Yγ)`.
    """

    def __init__(self, memory: int = 5) -> None:
        super().__init__(memory)

    def compute_step(self, gradient: Tensor, solve: LinearOperator, damping: float) -> Tensor:
        if not self._pairs:
            return super().compute_step(gradient, solve, damping)
        steps = torch.stack([step for step, _ in self._pairs])
        changes = torch.stack([change for _, change in self._pairs]) + damping * steps
        solved = torch.stack([solve(change) for change in changes]).flatten(1)
        gram = solved @ changes.flatten(1).T
        ridge = 1e-4 * gram.diagonal().diag()  # successive steps are nearly parallel
        weights = torch.linalg.solve(gram + ridge, solved @ gradient.flatten())
        return -torch.tensordot(weights, steps, 1) - self._gain * solve(gradient - torch.tensordot(weights, changes, 1))
