"""A data term that describes each image once, and then warps the stored descriptors: textbook Lucas-Kanade."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from voxbook.geometry.filters import compute_spatial_gradient
from voxbook.geometry.image import Image
from voxbook.geometry.pyramid import Pyramid
from voxbook.geometry.sampling import NO_FADE, Interpolator
from voxbook.geometry.separable import PointField, SeparableField
from voxbook.registration.descriptors.self_similarity import is_flat
from voxbook.registration.objectives.data_term import HESSIAN_SCALE, DataTerm, Measure
from voxbook.registration.objectives.metric_adapter import (
    Comparison,
    MetricValueAndGradient,
    apply_chain_rule,
    compute_outer_products,
    create_leaf,
)
from voxbook.registration.objectives.robust_losses import Loss, Robust, estimate_descriptor_scale
from voxbook.registration.objectives.samplers import DenseSampler, Samples
from voxbook.registration.pyramid.fixed import SPLINE_DEGREE, apply_spline_blur
from voxbook.registration.pyramid.levels import Level
from voxbook.registration.transform_models.protocol import TransformModel

Reader = Callable[[PointField], Tensor]
"""Evaluates a descriptor field at continuous voxel indices: `(channels, *shape)`."""


def build_interpolating_reader(descriptors: Tensor) -> Reader:
    """Interpolate a field `(channels, *shape)` with the same spline as images."""
    fade = np.tile(NO_FADE, (descriptors.ndim - 1, 1))
    interpolators = [Interpolator(channel, SPLINE_DEGREE, fade) for channel in descriptors]
    return lambda index: torch.stack([interpolator(index)[0] for interpolator in interpolators])


@dataclass(frozen=True, kw_only=True)
class StoredFields(Measure):
    """`ρ(|d[moving] ∘ T - d[fixed]|²)`, with the gradient `Σ_k r_k ∇d_k`.

    Channels refer to the image's axes, so this is wrong wherever T rotates, unless `turn` reorients them.

    Attributes:
        pooled: Describe at full resolution and downsample the descriptors, instead of describing each level.
        reader: Builds a continuous field from stored descriptors.
        turn: Maps the moving descriptors `(channels, *shape)` and the Jacobian `(dim, dim, *shape)` from fixed to
            moving image axes to the descriptors in the fixed image's axes.
        forward_share: The fraction of `∇d` that comes from the warped field rather than the fixed one.
    """

    pooled: bool = False
    reader: Callable[[Tensor], Reader] = build_interpolating_reader
    turn: Callable[[Tensor, Tensor], Tensor] | None = None
    robust: Robust = field(default_factory=Robust)
    forward_share: float = 0.5

    def build_term(self, level: Level, model: TransformModel, start: Tensor, octaves: int = 0) -> DataTerm:
        sampler, points = _FieldSampler(level, 1, measure=self), model.transform_points(start)
        moving, overlap = sampler.read_moving(points)
        fixed, gradient = (sampler.crop(one, 1) for one in sampler.fixed_samples)
        weight = sampler.weights * overlap
        unit = estimate_descriptor_scale(fixed, weight)

        def compute_residuals() -> Tensor:
            return (sampler.crop(moving.values, 1) - fixed)[:, weight > weight.max() / 2]

        loss = self.robust.build_loss(len(fixed), unit, octaves, compute_residuals)
        distance = _FieldDistance(sampler, model.cells, self.forward_share, loss)
        hessians = HESSIAN_SCALE * sampler.pool(weight * compute_outer_products(gradient, gradient), model.cells)
        epsilon = level.estimate_moving_epsilon(*level.warp(points))
        return DataTerm.build(
            distance, model, start, distance(points), hessians, len(fixed) * unit**2, is_flat(epsilon)
        )


@dataclass(frozen=True, eq=False, kw_only=True)
class _FieldSampler(DenseSampler):
    """Samples descriptor fields in place of the images."""

    measure: StoredFields

    @cached_property
    def readers(self) -> list[Reader]:
        level, fixed, readers = self.level, self.level.fixed, []
        scans, images = (fixed.scan, level.moving_scan), (fixed.image, level.moving)
        for scan, image, halvings in zip(scans, images, level.halvings, strict=True):
            source = scan.get_level((0,) * level.grid.dim)[0] if self.measure.pooled else image
            descriptors = (fixed.custom or fixed.descriptor)(apply_spline_blur(source.data))
            if self.measure.pooled:
                descriptors = torch.stack([Pyramid(Image(one, source.grid))[halvings].data for one in descriptors])
            readers.append(self.measure.reader(descriptors))
        return readers

    @cached_property
    def fixed_samples(self) -> Samples:
        identity = SeparableField.from_grid(self.level.grid, self.level.device).apply_matrix(self.level.grid.to_index)
        return self.differentiate(self.readers[0](identity.pad(1)))

    def read_moving(self, points: PointField) -> tuple[Samples, Tensor]:
        index = points.apply_matrix(self.level.moving.grid.to_index)
        return self.differentiate(self.readers[1](index.pad(1))), self.level.warp(points, 0)[1]


@dataclass(frozen=True, eq=False)
class _FieldDistance(Comparison[_FieldSampler]):
    loss: Loss

    def compute_cost(self, fixed: Tensor, warped: Tensor, weight: Tensor) -> Tensor:
        return self.loss.compute_total(self.sampler.crop(warped - fixed, 1), weight)

    def __call__(self, points: PointField) -> MetricValueAndGradient:
        """A step also changes the reorientation. Without that part of the gradient, a spline is unstable."""
        level, reorient = self.sampler.level, self.sampler.measure.turn
        if reorient is None:
            return super().__call__(points)
        (moving, overlap), index_sampler = self.sampler.read_moving(points), DenseSampler(level, 2)
        index = points.apply_matrix(level.moving.grid.to_index).pad(2).to_dense(overlap.dtype).movedim(-1, 0)
        indices = create_leaf(index_sampler.differentiate(index))
        to_mm = overlap.new_tensor(np.outer(level.moving.grid.spacing, 1 / level.grid.spacing))
        with torch.enable_grad():
            jacobian = torch.einsum("ji...,ij->ij...", compute_spatial_gradient(indices.values, level.grid.dim), to_mm)
            reoriented = reorient(moving.values, jacobian)
            cost = self.compute_cost(self.fixed_features[1], reoriented, self.sampler.weights * overlap)
        metric = self.compare_samples(self.sampler.differentiate(reoriented), overlap)
        rotation_part = index_sampler.splat(apply_chain_rule(cost, [(1.0, indices)]), self.cells)
        return metric._replace(gradient=metric.gradient + rotation_part)
