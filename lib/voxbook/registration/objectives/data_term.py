"""The term that compares the two images, and the recipes that build it."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Protocol, Self

import torch
from torch import Tensor

from voxbook.base.quantization import quantize_log_scale
from voxbook.registration.objectives.metric_adapter import Comparison, MetricValueAndGradient
from voxbook.registration.pyramid.levels import Level, PairPyramid
from voxbook.registration.terms import HessianOperator, Term, ValueAndGradient, WeightedSum
from voxbook.registration.transform_models.protocol import TransformModel

# The usual fraction of the fixed image's Hessian that remains, given the other modality and the robust weights.
HESSIAN_SCALE = 0.25
_MIN_CURVATURE = 1e-9  # per voxel², for a cost of order 1; rounding error alone stays below it
_PRIOR_WEIGHT = 1  # virtual voxels of the maximum cost, so that an alignment without overlap has the highest cost


def _average_hessians(hessians: Tensor, metric: MetricValueAndGradient, to_index: Tensor) -> Tensor:
    """From sums per voxel² to means per mm²."""
    return torch.einsum("ia,ij...,jb->ab...", to_index, hessians / (metric.weight + _PRIOR_WEIGHT), to_index)


@dataclass(frozen=True, eq=False)
class DataTerm:
    """The weighted mean of a cost over the overlap, divided by its mean curvature, which makes its unit mm².

    The Hessian and the normalization are constants, which `build` computes at the initial parameters.

    Attributes:
        cell_hessians: `(dim, dim, *cells)`, with respect to each cell's displacement in mm.
        scale: The quantized mean curvature.
        max_cost: The cost of one voxel in unrelated images.
        has_structure: Whether the images constrain the transform at all.
    """

    comparison: Comparison[Any]
    model: TransformModel
    cell_hessians: Tensor
    scale: float
    max_cost: float
    has_structure: bool
    _to_index: Tensor
    _memo: list[Any] = field(default_factory=list, init=False)

    @classmethod
    def build(
        cls,
        comparison: Comparison[Any],
        model: TransformModel,
        start: Tensor,
        metric: MetricValueAndGradient,
        hessians: Tensor,
        max_cost: float,
        is_flat: bool,
        mean_curvature: float = 1.0,
    ) -> Self:
        """`metric` and the summed `hessians` `(dim, dim, *cells)`, per voxel², are the comparison's at `start`."""
        grid = model.grid
        to_index = torch.from_numpy(grid.to_index[:-1, :-1]).to(start.device)
        hessians = _average_hessians(hessians, metric, to_index)
        mean = float(hessians.diagonal().sum()) / grid.dim
        has_structure = not is_flat and mean * grid.voxel**2 > _MIN_CURVATURE * max_cost
        scale = quantize_log_scale(mean) / mean_curvature if has_structure else 1.0
        term = cls(comparison, model, (hessians / scale).contiguous(), scale, max_cost, has_structure, to_index)
        term._memo[:] = start, start._version, metric
        return term

    def update_hessians(self, parameters: Tensor) -> Self:
        """The same function with its Hessian estimated at `parameters`. Regions that became aligned have stiffened."""
        hessians = self.comparison.estimate_shared_hessians(self.model.transform_points(parameters))
        if hessians is None:
            return self
        hessians = _average_hessians(hessians, self._compare(parameters), self._to_index) / self.scale
        term = replace(self, cell_hessians=hessians.contiguous())
        term._memo[:] = self._memo
        return term

    def with_inputs(self, pyramid: PairPyramid, model: TransformModel) -> Self:
        """The same function of an equal pyramid and model that carry gradients."""
        sampler = self.comparison.sampler
        level = pyramid.get_level(sampler.level.halvings)
        comparison = replace(self.comparison, sampler=sampler.with_level(level))
        return replace(self, comparison=comparison, model=model.with_grid(level.grid))

    def evaluate(self, parameters: Tensor) -> ValueAndGradient:
        metric = self._compare(parameters)
        cost = (metric.cost + _PRIOR_WEIGHT * self.max_cost) / (self.scale * (metric.weight + _PRIOR_WEIGHT))
        cell_gradient = self.compute_displacement_gradient(parameters)
        return ValueAndGradient(cost, self.model.apply_jacobian_transpose(cell_gradient))

    def compute_displacement_gradient(self, parameters: Tensor) -> Tensor:
        """The gradient with respect to each cell's displacement: `(dim, *cells)` in mm."""
        metric = self._compare(parameters)
        return torch.tensordot(self._to_index.T / (self.scale * (metric.weight + _PRIOR_WEIGHT)), metric.gradient, 1)

    def build_hessian(self, parameters: Tensor) -> HessianOperator:
        return HessianOperator(
            lambda step: self.model.apply_jacobian_transpose(self.apply_hessian(step)),
            self.model.project_hessian_diagonal(self.cell_hessians),
        )

    def apply_hessian(self, step: Tensor) -> Tensor:
        """The change of `compute_displacement_gradient` under `step`, according to `cell_hessians`."""
        first, *others = self.model.apply_jacobian(step).split(1, -1 - self.model.grid.dim)
        hessians = self._float32_hessians if step.dtype == torch.float32 else self.cell_hessians
        change = hessians[0] * first
        for column, displacement in zip(hessians[1:], others, strict=True):
            change.addcmul_(column, displacement)
        return change

    @cached_property
    def _float32_hessians(self) -> Tensor:
        return self.cell_hessians.float()

    def _compare(self, parameters: Tensor) -> MetricValueAndGradient:
        """Memoized for the last parameters. Their version counter reveals an update in place."""
        if not self._memo or self._memo[0] is not parameters or self._memo[1] != parameters._version:
            # A copy has its own autograd leaves. `parameters` may depend on an earlier evaluation's, as when unrolling.
            comparison = replace(self.comparison) if torch.is_grad_enabled() else self.comparison
            self._memo[:] = parameters, parameters._version, comparison(self.model.transform_points(parameters))
        return self._memo[2]


@dataclass(frozen=True, kw_only=True)
class Measure(ABC):
    """A recipe for a data term, and the levels on which it applies. Levels are indexed like a list, coarsest first.

    Attributes:
        weight: Relative to the level's other measures. Each term is normalized to a curvature of 1.
        on: The indices of the levels on which it applies; by default all.
        coarser: Compare the images this many levels above the one being solved, if the pyramid has that level.
    """

    weight: float = 1.0
    on: tuple[int, ...] | None = None
    coarser: int = 0

    @abstractmethod
    def build_term(self, level: Level, model: TransformModel, start: Tensor, octaves: int = 0) -> DataTerm:
        """The term on a level that lies `octaves` above the finest, normalized at the parameters `start`."""


class ImageTerm(Term, Protocol):
    """What the pipeline needs of a data term. Estimating the stiffness and differentiating need a `DataTerm`."""

    @property
    def has_structure(self) -> bool: ...


@dataclass(frozen=True)
class DataTerms[T: ImageTerm]:
    """One level's data terms, with weights that sum to 1. The first reads the finest images, and is the `main` one."""

    terms: list[tuple[float, T]]
    model: TransformModel

    @property
    def main(self) -> T:
        return self.terms[0][1]

    def regularize(self, stiffness: Tensor | float | None) -> WeightedSum:
        """`Σ weight · data term + stiffness · regularizer`, without the regularizer if either is None."""
        regularizer = self.model.regularizer
        return WeightedSum(
            [*self.terms, *([] if regularizer is None or stiffness is None else [(stiffness, regularizer)])]
        )

    def update_hessians(self: "DataTerms[DataTerm]", parameters: Tensor) -> "DataTerms[DataTerm]":
        return DataTerms([(weight, term.update_hessians(parameters)) for weight, term in self.terms], self.model)

    def with_inputs(self: "DataTerms[DataTerm]", pyramid: PairPyramid, model: TransformModel) -> "DataTerms[DataTerm]":
        return DataTerms([(weight, term.with_inputs(pyramid, model)) for weight, term in self.terms], model)
