"""Mutual information in the form of Mattes et al., IEEE TMI 2003, and its data term."""

from dataclasses import dataclass
from math import log

import torch
from torch import Tensor

from voxbook.geometry.splines import compute_spline_weights
from voxbook.registration.objectives.data_term import DataTerm, Measure
from voxbook.registration.objectives.intensity_metric import IntensityComparison
from voxbook.registration.objectives.metric_adapter import apply_chain_rule, compute_outer_products
from voxbook.registration.objectives.samplers import DenseSampler, Samples
from voxbook.registration.pyramid.levels import Level
from voxbook.registration.transform_models.protocol import TransformModel

_PADDING_BINS = 2  # at each end, for the window's tails, as in ITK
_LOG_EPSILON = 1e-16  # added under the logarithms: an empty bin would otherwise give 0 · -∞, and NaN gradients

Range = tuple[Tensor, Tensor]


def mutual_information(
    fixed: Tensor,
    moving: Tensor,
    weight: Tensor | None = None,
    bins: int = 32,
    ranges: tuple[Range, Range] | None = None,
) -> Tensor:
    """`Σ p(f, m) ln(p(f, m) / p(f) p(m))` in nats, for two images of one shape. Differentiable in `moving`.

    Each voxel adds its weight to the joint histogram: to one bin of the fixed image, and through a cubic B-spline
    window to four of the moving one. The bins span each image's range, or the `(low, high)` of `ranges`.
    """
    positions = []
    for image, (low, high) in zip((fixed, moving), ranges or (fixed.aminmax(), moving.aminmax()), strict=True):
        fraction = (image.flatten() - low) / torch.where(high > low, high - low, 1)
        positions.append(fraction.clamp(0, 1) * (bins - 2 * _PADDING_BINS) + _PADDING_BINS)
    row = positions[0].detach().long().clamp(max=bins - _PADDING_BINS - 1)
    first_column, windows = compute_spline_weights(positions[1], 3)
    joint = moving.new_zeros(bins * bins, dtype=torch.float64)
    for offset, window in enumerate(windows):
        counts = window if weight is None else window * weight.flatten()
        column = (first_column + offset).clamp(max=bins - 1)  # only a weight of 0 falls beyond the last bin
        joint = joint.index_add(0, row * bins + column, counts.double())
    joint = joint.view(bins, bins) / (joint.sum() + _LOG_EPSILON)
    return (
        joint * ((joint + _LOG_EPSILON).log() - (joint.sum(1, keepdim=True) * joint.sum(0) + _LOG_EPSILON).log())
    ).sum()


@dataclass(frozen=True, kw_only=True)
class MutualInformation(Measure):
    """Minus the mutual information of the fixed and the warped image's intensities."""

    bins: int = 32

    def build_term(self, level: Level, model: TransformModel, start: Tensor, octaves: int = 0) -> DataTerm:
        sampler = DenseSampler(level, 1, weights_by_variance=False)
        return _InformationComparison(sampler, model.cells, 1.0, self.bins).build_term(model, start, log(self.bins))


@dataclass(frozen=True, eq=False)
class _InformationComparison(IntensityComparison):
    bins: int

    def compute_metric(self, fixed: Tensor, warped: Tensor, weight: Tensor) -> Tensor:
        """The moving bins span the whole moving image, so that they do not depend on the transform."""
        fixed_range, moving_range = ((one.amin(), one.amax()) for one in (fixed, self.sampler.level.moving.data))
        return log(self.bins) - mutual_information(fixed, warped, weight, self.bins, (fixed_range, moving_range))

    def estimate_hessians(self, moving: Samples, overlap: Tensor) -> Tensor:
        """The true Hessian is dense and indefinite. MI is a log-likelihood, so the outer product of each voxel's
        gradient, which is the empirical Fisher information, approximates it."""
        cost, moving, weight = self.trace_cost(moving, overlap)
        gradient = self.sampler.crop(apply_chain_rule(cost, [(1.0, moving)]), 1)[:, None]
        return compute_outer_products(gradient, gradient) / weight.clamp(min=1e-6)
