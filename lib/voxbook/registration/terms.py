"""What an optimizer minimizes: a weighted sum of terms."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Protocol, runtime_checkable

import torch
from torch import Tensor

from voxbook.base.buffers import allocate_empty
from voxbook.base.errors import InputError


@dataclass(frozen=True)
class HessianOperator:
    """A positive semi-definite matrix over a model's steps.

    Attributes:
        apply: Multiplies steps `(..., *step shape)` by the matrix.
        diagonal: Its diagonal, or an estimate of it, in a shape that broadcasts to the step's.
    """

    apply: Callable[[Tensor], Tensor]
    diagonal: Tensor


@dataclass(frozen=True)
class ValueAndGradient:
    """A cost, and its gradient with respect to a step of the model. The cost is float64."""

    cost: Tensor
    gradient: Tensor


class Term(Protocol):
    """One part of the cost, normalized to mm²: a data term grows by about ½ when every point is 1 mm off."""

    def evaluate(self, parameters: Tensor) -> ValueAndGradient:
        """The gradient must be differentiable in the parameters and in the inputs that the term was built from."""


@runtime_checkable
class SecondOrderTerm(Term, Protocol):
    """A term with a Hessian, which Levenberg-Marquardt, the choice of stiffness and the implicit gradient need."""

    def build_hessian(self, parameters: Tensor) -> HessianOperator:
        """It is only a preconditioner: the solution does not depend on it, so it may be stale or approximate."""


def build_hessian(term: Term, parameters: Tensor) -> HessianOperator:
    if not isinstance(term, SecondOrderTerm):
        raise InputError(f"{type(term).__name__} has no build_hessian: add it, or use Adam with a given stiffness")
    return term.build_hessian(parameters)


@dataclass(frozen=True)
class WeightedSum:
    """`Σ weight · term`, itself a term."""

    terms: Sequence[tuple[Tensor | float, Term]]

    def evaluate(self, parameters: Tensor) -> ValueAndGradient:
        parts = [(weight, term.evaluate(parameters)) for weight, term in self.terms]
        cost = _sum_weighted([(weight, part.cost) for weight, part in parts])
        return ValueAndGradient(cost, _sum_weighted([(weight, part.gradient) for weight, part in parts]))

    def build_hessian(self, parameters: Tensor) -> HessianOperator:
        parts = [(weight, build_hessian(term, parameters)) for weight, term in self.terms]
        return HessianOperator(
            lambda step: _sum_weighted([(weight, part.apply(step)) for weight, part in parts]),
            _sum_weighted([(weight, part.diagonal) for weight, part in parts]),
        )


def _sum_weighted(pairs: list[tuple[Tensor | float, Tensor]]) -> Tensor:
    """A dense field's gradient is large, so weights that are numbers get no pass of their own."""
    (weight, total), *others = pairs
    total = total if isinstance(weight, float) and weight == 1 else weight * total
    for weight, value in others:
        if isinstance(weight, Tensor):
            total = total + weight * value
        else:
            is_field = total.is_cpu and total.dtype == value.dtype == torch.float32 and total.shape == value.shape
            out = allocate_empty(*total.shape) if is_field and not torch.is_grad_enabled() else None
            total = torch.add(total, value, alpha=weight, out=out)
    return total
