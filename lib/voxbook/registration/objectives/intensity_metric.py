"""A data term from any function `metric(fixed, warped, weight)`."""

from abc import abstractmethod
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from voxbook.registration.descriptors.self_similarity import is_flat
from voxbook.registration.objectives.data_term import DataTerm, Measure
from voxbook.registration.objectives.metric_adapter import Comparison, compute_outer_products
from voxbook.registration.objectives.samplers import (
    DenseSampler,
    Sampler,
    Samples,
    SubgridSampler,
    is_subgrid_worthwhile,
)
from voxbook.registration.pyramid.levels import Level
from voxbook.registration.transform_models.protocol import TransformModel

MetricFunction = Callable[[Tensor, Tensor, Tensor], Tensor]


@dataclass(frozen=True, kw_only=True)
class IntensityMetric(Measure):
    """Any twice-differentiable function of the two images' standardized intensities.

    Attributes:
        metric: Maps `(fixed, warped, weight)`, each `(N, 1, *shape)`, to a weighted mean cost that is 0 for a perfect
            match. N is 1.
        radius: The metric's support radius. Both images get this many more voxels on each side than `weight` has.
        samples: If given, a volume with over twice as many usable voxels is compared on a subgrid of at most this many
            points. That needs a `radius` of 0, since neighbouring samples are not neighbouring voxels.
        max_cost: About the cost of unrelated images, which an alignment without overlap is given.
    """

    metric: MetricFunction
    radius: int = 0
    samples: int | None = None
    max_cost: float = 1.0

    def build_term(self, level: Level, model: TransformModel, start: Tensor, octaves: int = 0) -> DataTerm:
        sampler: Sampler = DenseSampler(level, self.radius + 1, weights_by_variance=False)
        if (
            self.samples
            and not self.radius
            and is_subgrid_worthwhile(level, model.transform_points(start), self.samples)
        ):
            sampler = SubgridSampler.build(level, self.samples)
        return _FunctionComparison(sampler, model.cells, 1.0, self.metric).build_term(model, start, self.max_cost)


@dataclass(frozen=True, eq=False)
class IntensityComparison(Comparison[Sampler]):
    @abstractmethod
    def compute_metric(self, fixed: Tensor, warped: Tensor, weight: Tensor) -> Tensor:
        """As `IntensityMetric.metric`."""

    def describe(self, values: Tensor, is_fixed: bool) -> Tensor:
        """Remove the padding that only the spatial gradient needs."""
        return self.sampler.crop(values, 1)

    def compute_cost(self, fixed: Tensor, warped: Tensor, weight: Tensor) -> Tensor:
        expanded = weight.expand(*fixed.shape[: fixed.ndim - weight.ndim], *weight.shape)  # over the stencil points
        return weight.sum(dtype=torch.float64) * self.compute_metric(
            *(image[None, None] for image in (fixed, warped, expanded))
        )

    def build_term(self, model: TransformModel, start: Tensor, max_cost: float) -> DataTerm:
        points, level = model.transform_points(start), self.sampler.level
        moving, overlap = self.sampler.read_moving(points)
        metric, hessians = self.compare_samples(moving, overlap), self.estimate_hessians(moving, overlap)
        epsilon = level.estimate_moving_epsilon(*level.warp(points))
        return DataTerm.build(
            self, model, start, metric, self.sampler.pool(hessians, self.cells), max_cost, is_flat(epsilon)
        )

    def estimate_hessians(self, moving: Samples, overlap: Tensor) -> Tensor:
        """`h w ∇W ∇Wᵀ` per sample, where h matches the metric's Gauss-Newton curvature under translation."""
        cost, moving, weight = self.trace_cost(moving, overlap)
        (derivative,) = torch.autograd.grad(cost, moving.values, create_graph=True)
        products = [
            torch.autograd.grad(derivative, moving.values, one, retain_graph=True)[0] for one in moving.gradient
        ]
        gradient = self.sampler.crop(moving.gradient, self.sampler.padding).reshape(len(products), -1, *weight.shape)
        hessians = weight * compute_outer_products(gradient, gradient)
        return hessians * ((moving.gradient * torch.stack(products)).sum().abs() / (hessians.diagonal().sum() + 1e-30))


@dataclass(frozen=True, eq=False)
class _FunctionComparison(IntensityComparison):
    metric: MetricFunction

    def compute_metric(self, fixed: Tensor, warped: Tensor, weight: Tensor) -> Tensor:
        return self.metric(fixed, warped, weight)
