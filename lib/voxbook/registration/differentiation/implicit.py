"""Gradients through a converged solve, by the implicit function theorem.

The solution θ is a root of the objective's gradient `F(θ, inputs)`, so `dθ = -J⁻¹ ∂F/∂inputs` with `J = ∂F/∂θ`. No
iteration is recorded: the memory is that of one evaluation of F. J is the true Jacobian. It is not symmetric, and the
Gauss-Newton matrix is too inaccurate to replace it, so that matrix only preconditions the solve.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from voxbook.base.errors import emit_warning
from voxbook.registration.optimizers.linear_solvers import (
    MIN_DAMPING,
    LinearOperator,
    build_damped_solver,
    solve_flexible_gmres,
)
from voxbook.registration.terms import HessianOperator, Term
from voxbook.registration.transform_models.protocol import TransformModel

_RIDGE = 1e-10  # keeps the gradient finite along unconstrained directions; the data term's curvature is about 1

Adjoint = Callable[[Term, TransformModel, Tensor, HessianOperator, float], Tensor]
"""Has the arguments and the result of `implicit`."""


class InexactGradientWarning(UserWarning):
    """A backward pass went through a registration whose gradient could not be computed, and was set to zero."""


class ZeroStep(torch.autograd.Function):
    """A step of zero whose backward pass is that of `-J⁻¹ F`."""

    @staticmethod
    def forward(context: Any, gradient: Tensor, solve_transposed: LinearOperator) -> Tensor:
        context.solve_transposed = solve_transposed
        return torch.zeros_like(gradient)

    @staticmethod
    def backward(context: Any, output_gradient: Tensor) -> tuple[Tensor, None]:
        if torch.is_grad_enabled():  # once_differentiable would let autograd.grad silently omit this path
            raise NotImplementedError("a registration has first derivatives only: do not use create_graph=True")
        return -context.solve_transposed(output_gradient), None


def implicit(
    objective: Term, model: TransformModel, solution: Tensor, curvature: HessianOperator, accuracy: float
) -> Tensor:
    """Return `solution`, with gradients to the inputs that `objective` and `model` were built from.

    `accuracy` is the relative residual to which the backward pass solves `Jᵀ v = g`. The system is scaled by the
    diagonal of the Hessian `curvature`, so that stiff modes do not dominate the residual.
    """
    step = torch.zeros_like(curvature.diagonal, requires_grad=True)
    gradient = objective.evaluate(model.update_parameters(solution, step)).gradient
    scale = (curvature.diagonal + MIN_DAMPING).sqrt()

    def apply_transposed(vector: Tensor) -> Tensor:
        return torch.autograd.grad(gradient, step, vector, retain_graph=True)[0] + _RIDGE * vector

    def rescale(operator: LinearOperator, factor: Tensor) -> LinearOperator:
        return lambda vector: (factor * operator(factor * vector.view_as(factor))).flatten()

    def solve_transposed(target: Tensor) -> Tensor:
        if not target.isfinite().all():
            return target
        operators = rescale(apply_transposed, 1 / scale), rescale(build_damped_solver(curvature, MIN_DAMPING), scale)
        if (solved := solve_flexible_gmres(*operators, (target / scale).flatten(), accuracy)) is not None:
            return solved.view_as(target) / scale
        emit_warning(
            "the images barely determine the transform, so its gradient is set to zero", InexactGradientWarning
        )
        return torch.zeros_like(target)

    return model.update_parameters(solution, ZeroStep.apply(gradient, solve_transposed))
