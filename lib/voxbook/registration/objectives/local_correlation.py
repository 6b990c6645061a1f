"""The local normalized cross-correlation (LNCC), as the data term of a dense displacement field.

With means, variances and the covariance taken over a window around each voxel,

    cost = -mean w · cov(F, W)² / ((var F + ε) (var W + ε)).

The square makes it indifferent to the sign of the local contrast, so it also compares different modalities. The
gradient is written out, since autograd would keep about twenty volumes.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from voxbook.base.buffers import allocate_empty
from voxbook.base.dispatch import with_kernels
from voxbook.base.jit import choose_thread_count, launch_kernel
from voxbook.geometry.fields import as_volumes, filter_axes, warp_linear
from voxbook.geometry.filters import compute_spatial_gradient, pad_replicate
from voxbook.geometry.grid import Grid
from voxbook.registration.kernels import correlation as kernels
from voxbook.registration.objectives.data_term import DataTerms
from voxbook.registration.pyramid.levels import Level
from voxbook.registration.terms import ValueAndGradient
from voxbook.registration.transform_models.diffeomorphic import DiffeomorphicModel
from voxbook.registration.transform_models.protocol import TransformModel

_RADIUS = 4  # of the window, in the shortest voxel sides; each axis has at least one voxel on either side
_MIN_USABLE_FRACTION = 1e-6  # of a window, so that one without usable voxels has finite moments
_EPSILON = 0.05**2  # in units of the image's variance; it keeps noise in uniform regions from correlating


def design_window(grid: Grid) -> list[np.ndarray]:
    """Per array axis, the taps of the window's mean."""
    radii = np.maximum(np.round(_RADIUS * grid.spacing.min() / grid.spacing[::-1]), 1).astype(int)
    return [np.full(2 * radius + 1, 1 / (2 * radius + 1)) for radius in radii]


def compute_local_moments(fixed: Tensor, warped: Tensor, window: list[np.ndarray]) -> tuple[Tensor, Tensor, Tensor]:
    """Per voxel, `cov(F, W)`, `var F` and `var W` over the window. Rounding can make a variance slightly negative."""
    f, w, ff, ww, fw = filter_axes(torch.stack([fixed, warped, fixed * fixed, warped * warped, fixed * warped]), window)
    return fw - f * w, ff - f * f, ww - w * w


def compute_local_correlation(fixed: Tensor, warped: Tensor, window: list[np.ndarray]) -> tuple[Tensor, Tensor]:
    """The definition: per voxel, the squared correlation ρ² and `var W + ε`."""
    covariance, fixed_variance, warped_variance = compute_local_moments(fixed, warped, window)
    variance = warped_variance + _EPSILON
    return covariance.square() / ((fixed_variance + _EPSILON) * variance), variance


def _compare_on_cpu(self: "LocalCorrelationTerm", warped: Tensor, overlap: Tensor) -> ValueAndGradient:
    grid, thread_count = self.grid, choose_thread_count(self.grid.voxels)

    def as_rows(values: Tensor) -> np.ndarray:
        return values.numpy().reshape(*values.shape[: -grid.dim], grid.shape[0], -1)

    means, totals = allocate_empty(3, *grid.shape), np.empty(grid.shape[0])
    launch_kernel(kernels.compute_products, thread_count, as_rows(self.fixed), as_rows(warped), as_rows(means))
    means = filter_axes(means, self.window)
    rows = map(as_rows, (means, *self.fixed_moments, overlap))
    launch_kernel(kernels.compute_coefficients, thread_count, *rows, np.float32(_EPSILON), totals)
    means, matrix = filter_axes(means, self.window), np.zeros((3, 3), np.float32)
    matrix[: grid.dim, : grid.dim] = self.to_gradient
    images = (as_volumes(one, grid.dim)[0] for one in (self.fixed, warped))
    launch_kernel(kernels.apply_chain_rule, thread_count, *images, matrix, as_volumes(means, grid.dim))
    return ValueAndGradient(torch.tensor(-totals.sum() / grid.voxels), means[: grid.dim])


class LocalCorrelationTerm:
    """The weight w is the product of both masks, and is 0 outside the moving image."""

    def __init__(self, level: Level, model: DiffeomorphicModel) -> None:
        fixed, mask = level.fixed.scan.get_level(level.halvings[0])
        moving, moving_mask = level.moving_scan.get_level(level.halvings[1])
        self._moving = (moving.data[None] if moving_mask is None else torch.stack([moving.data, moving_mask])).float()
        self._to_index = moving.grid.to_index @ model.affine.matrix.numpy(force=True)
        self.grid, self.fixed, self.window = level.grid, fixed.data.detach().float(), design_window(level.grid)
        self._mask, self.has_masks = mask, mask is not None or moving_mask is not None
        self.to_gradient = self.grid.to_index[:-1, :-1].T / self.grid.voxels**0.5
        self.has_structure = all(bool(torch.lt(*one.data.aminmax())) for one in (fixed, moving))

    def evaluate(self, parameters: Tensor) -> ValueAndGradient:
        return self._compare(*self.warp(parameters))

    def warp(self, field: Tensor) -> tuple[Tensor, Tensor]:
        """The moving image on the grid, and w."""
        (warped, *masks), overlap = warp_linear(self._moving, self._to_index, self.grid, field)
        for mask in masks if self._mask is None else [*masks, self._mask]:
            overlap.mul_(mask)
        return warped, overlap

    @cached_property
    def fixed_moments(self) -> tuple[Tensor, Tensor]:
        """`mean F` and `1 / (var F + ε)`, which are constant if there are no masks."""
        mean, mean_square = (filter_axes(one, self.window) for one in (self.fixed, self.fixed.square()))
        return mean, _compute_variance(mean, mean_square).reciprocal_()

    @with_kernels(lambda self, *_: not self.has_masks, cpu=_compare_on_cpu)
    def _compare(self, warped: Tensor, weight: Tensor) -> ValueAndGradient:
        """Moments are taken over the usable voxels m of a window, whose fraction is `n = B[m]` for the mean B.

        With `p = w cov / (n var F · var W)` and `q = p cov / var W`,

            ∂cost/∂W = 2 m (W B[q] - F B[p] + B[p mean F - q mean W]).
        """
        fixed, dim = self.fixed, self.grid.dim
        usable = weight if self.has_masks else torch.ones_like(weight)
        count = filter_axes(usable, self.window).add_(_MIN_USABLE_FRACTION * self.has_masks)

        def compute_mean(values: Tensor) -> Tensor:
            return filter_axes(usable * values, self.window).div_(count)

        fixed_mean, mean = compute_mean(fixed), compute_mean(warped)
        fixed_variance = _compute_variance(fixed_mean, compute_mean(fixed * fixed))
        variance = _compute_variance(mean, compute_mean(warped * warped))
        slope = compute_mean(fixed * warped).addcmul_(fixed_mean, mean, value=-1).div_(variance)
        p = slope * weight / fixed_variance
        cost = -(variance * p * slope).mean(dtype=torch.float64)
        p /= count
        mean_p, mean_q, remainder = (
            filter_axes(one, self.window) for one in (p, p * slope, p * (fixed_mean - slope * mean))
        )
        derivative = remainder.addcmul_(fixed, mean_p, value=-1).addcmul_(warped, mean_q).mul_(usable)
        gradient = compute_spatial_gradient(pad_replicate(warped, dim, 1), dim).mul_(derivative)
        return ValueAndGradient(cost, torch.tensordot(gradient.new_tensor(2 * self.to_gradient), gradient, 1))


@dataclass(frozen=True)
class LocalCorrelation:
    """The `Objective` of a `DiffeomorphicModel`."""

    def build_data_terms(self, level: Level, model: TransformModel, start: Tensor) -> DataTerms:
        assert isinstance(model, DiffeomorphicModel)
        return DataTerms([(1.0, LocalCorrelationTerm(level, model))], model)


def _compute_variance(mean: Tensor, mean_square: Tensor) -> Tensor:
    """`var + ε`, in the memory of `mean_square`."""
    return mean_square.addcmul_(mean, mean, value=-1).clamp_(min=0).add_(_EPSILON)
