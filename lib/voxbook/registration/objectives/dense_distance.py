"""The descriptor distance `Σ w ρ(Σ_k (d_k[warped] - d_k[fixed])²)` on every voxel."""

from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from voxbook.base.dispatch import with_kernels
from voxbook.geometry.filters import compute_spatial_gradient, crop_border
from voxbook.geometry.separable import PointField, multiply_axes
from voxbook.registration.descriptors.self_similarity import is_flat
from voxbook.registration.objectives import dense_launchers as launchers
from voxbook.registration.objectives.data_term import HESSIAN_SCALE, DataTerm
from voxbook.registration.objectives.metric_adapter import Comparison, MetricValueAndGradient, compute_outer_products
from voxbook.registration.objectives.robust_losses import Loss, Robust, estimate_descriptor_scale
from voxbook.registration.objectives.samplers import DenseSampler, Samples
from voxbook.registration.pyramid.fixed import FixedLevel
from voxbook.registration.pyramid.levels import Level
from voxbook.registration.transform_models.cells import Cells
from voxbook.registration.transform_models.protocol import TransformModel


def _is_builtin_float32(fixed: FixedLevel, *_: object) -> bool:
    return fixed.custom is None and fixed.image.data.dtype == torch.float32


def _trace_fixed(fixed: FixedLevel) -> tuple[Tensor, Tensor]:
    """The padded image as an autograd leaf, and its descriptors with one voxel of padding."""
    with torch.enable_grad():
        image = fixed.padded_image.clone().requires_grad_()
        return image, fixed.describe(image, fixed.epsilon)


@with_kernels(_is_builtin_float32, cpu=launchers.describe_pair)
def describe_pair(fixed: FixedLevel, warped: Tensor, overlap: Tensor, epsilon: float) -> tuple[Tensor, ...]:
    """Both images' descriptors `(channels, *shape)`, the fixed image's weights, and `overlap`.

    `warped` and `overlap` are padded by `fixed.margin`. The results may keep that padding, with a weight of 0.
    """
    dim = fixed.grid.dim
    descriptors = (
        crop_border(one, dim, 1) for one in (fixed.get_cached(_trace_fixed)[1], fixed.describe(warped, epsilon))
    )
    return *descriptors, fixed.voxel_weights, crop_border(overlap, dim, fixed.margin)


@with_kernels(_is_builtin_float32, cpu=launchers.compute_hessians)
def compute_hessians(fixed: FixedLevel, overlap: Tensor, cells: Cells) -> Tensor:
    """The inverse-compositional Hessian `Σ w Σ_k ∇d_k[fixed] ∇d_k[fixed]ᵀ`: `(dim, dim, *cells)`."""
    gradients = compute_spatial_gradient(fixed.get_cached(_trace_fixed)[1], fixed.grid.dim)
    weight = fixed.voxel_weights * crop_border(overlap, fixed.grid.dim, fixed.margin)
    products = weight * compute_outer_products(gradients, gradients)
    return multiply_axes(products.double(), cells.build_sum_pooling_matrices(0))


def _compare_on_cpu(
    self: "DenseDistance", fixed: FixedLevel, warped: Tensor, overlap: Tensor
) -> MetricValueAndGradient:
    return launchers.compare(fixed, warped, overlap, self.epsilon, self.loss, self.forward_share, self.cells)


@dataclass(frozen=True, eq=False)
class DenseDistance(Comparison[DenseSampler]):
    """`epsilon` is the moving image's."""

    epsilon: float
    loss: Loss

    @cached_property
    def fixed_features(self) -> tuple[Samples, Tensor]:
        """From the level's cache, except in grad mode: a shared leaf would link this cost to the previous stage's."""
        fixed = self.sampler.level.fixed
        image, descriptors = _trace_fixed(fixed) if torch.is_grad_enabled() else fixed.get_cached(_trace_fixed)
        with torch.enable_grad():
            return Samples(image, self.sampler.fixed_samples.gradient), self.sampler.crop(descriptors, 1)

    def describe(self, values: Tensor, is_fixed: bool) -> Tensor:
        assert not is_fixed
        return self.sampler.crop(self.sampler.level.fixed.describe(values, self.epsilon), 1)

    def compute_cost(self, fixed: Tensor, warped: Tensor, weight: Tensor) -> Tensor:
        return self.loss.compute_total(warped - fixed, weight)

    def __call__(self, points: PointField) -> MetricValueAndGradient:
        return self.compare_warped(self.sampler.level.fixed, *self.sampler.level.warp(points))

    @with_kernels(lambda _, fixed, *others: _is_builtin_float32(fixed), cpu=_compare_on_cpu)
    def compare_warped(self, fixed: FixedLevel, warped: Tensor, overlap: Tensor) -> MetricValueAndGradient:
        return self.compare_samples(
            self.sampler.differentiate(warped), crop_border(overlap, fixed.grid.dim, fixed.margin)
        )


def build_dense_term(
    level: Level, model: TransformModel, start: Tensor, robust: Robust, octaves: int, forward_share: float
) -> DataTerm:
    fixed, (warped, overlap) = level.fixed, level.warp(model.transform_points(start))
    epsilon, channel_count, unit = level.estimate_moving_epsilon(warped, overlap), len(fixed.descriptor.pairs), 1.0
    if fixed.custom is not None:
        descriptors = crop_border(fixed.get_cached(_trace_fixed)[1], level.grid.dim, 1)
        channel_count, unit = len(descriptors), estimate_descriptor_scale(descriptors, fixed.voxel_weights)

    def compute_residuals() -> Tensor:
        first, second, fixed_weight, moving_weight = describe_pair(fixed, warped, overlap, epsilon)
        weight = fixed_weight * moving_weight
        return (second - first)[:, weight > weight.max() / 2]

    loss = robust.build_loss(channel_count, unit, octaves, compute_residuals)
    distance = DenseDistance(DenseSampler(level, fixed.margin), model.cells, forward_share, epsilon, loss)
    metric, hessians = distance.compare_warped(fixed, warped, overlap), compute_hessians(fixed, overlap, model.cells)
    max_cost = channel_count * unit**2
    return DataTerm.build(distance, model, start, metric, HESSIAN_SCALE * hessians, max_cost, is_flat(epsilon))
