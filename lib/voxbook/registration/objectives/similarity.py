"""The correlation of the two images' descriptors, over the whole image and within blocks of it."""

from functools import cached_property, reduce

import numpy as np
import torch
from torch import Tensor

from voxbook.base.dispatch import with_kernels
from voxbook.geometry.fields import design_gaussian_filters, filter_axes
from voxbook.geometry.filters import crop_border
from voxbook.geometry.separable import multiply_axes
from voxbook.geometry.transforms import Transform
from voxbook.registration.descriptors.self_similarity import is_flat
from voxbook.registration.kernels import moments as kernels
from voxbook.registration.objectives.dense_distance import describe_pair
from voxbook.registration.pyramid.fixed import FixedLevel
from voxbook.registration.pyramid.levels import Level
from voxbook.registration.transform_models.cells import Cells

_BLOCKS_PER_AXIS = 8
_WINDOW_SIGMA = 1.5  # voxels, or 6 mm in a head: a little more than the descriptor's support
_MIN_WINDOW_WEIGHT = 0.3  # below this, a window is mostly noise or outside the overlap
_VARIANCE_FLOOR = 3e-5  # above float32 rounding, so that constant descriptors have a correlation of 0


class Blocks:
    """The blocks of a level, for descriptors with `padding` voxels on each side."""

    def __init__(self, fixed: FixedLevel, padding: int) -> None:
        cells = Cells.build(_BLOCKS_PER_AXIS, fixed.grid, fixed.image.data.device)
        self.shape, self.matrices = cells.grid.shape, cells.build_sum_pooling_matrices(padding)

    @cached_property
    def row_indices(self) -> np.ndarray:
        """For each row along x, the flat index of its row of blocks, or -1 in the padding."""
        rows = reduce(torch.kron, self.matrices[:-1])
        return torch.where(rows.any(0), rows.argmax(0), -1).numpy()


def _sum_block_moments_on_cpu(fixed: Tensor, moving: Tensor, weight: Tensor, blocks: Blocks) -> Tensor:
    width = weight.shape[-1]
    rows = np.zeros((np.prod(blocks.shape[:-1]), 4 + 2 * len(fixed), width), np.float32)
    descriptors = (one.contiguous().view(len(fixed), -1, width).numpy() for one in (fixed, moving))
    kernels.add_row_moments(*descriptors, weight.reshape(-1, width).numpy(), blocks.row_indices, rows)
    return (torch.from_numpy(rows).double() @ blocks.matrices[-1].T).transpose(0, 1).flatten(1)


@with_kernels(lambda *tensors: all(one.dtype == torch.float32 for one in tensors[:3]), cpu=_sum_block_moments_on_cpu)
def sum_block_moments(fixed: Tensor, moving: Tensor, weight: Tensor, blocks: Blocks) -> Tensor:
    """Per block, the weighted sums of 1, `|a|²`, `|b|²`, `a · b`, a and b: `(4 + 2 channels, blocks)` in float64."""
    return multiply_axes((_stack_products(fixed, moving) * weight).double(), blocks.matrices).flatten(1)


def _stack_products(fixed: Tensor, moving: Tensor) -> Tensor:
    products = [(a * b).sum(0) for a, b in ((fixed, fixed), (moving, moving), (fixed, moving))]
    return torch.cat([torch.stack([torch.ones_like(fixed[0]), *products]), fixed, moving])


def _correlate_moments(moments: Tensor) -> Tensor:
    """Pearson's correlation per column of `sum_block_moments`."""
    means = moments[1:] / (moments[0] + 1e-9)
    a, b = means[3:].chunk(2)
    variance_product = (means[0] - (a * a).sum(0)) * (means[1] - (b * b).sum(0))
    return (means[2] - (a * b).sum(0)) / (variance_product.clamp(min=0) + _VARIANCE_FLOOR**2).sqrt()


def _create_blocks(fixed: FixedLevel) -> dict[int, Blocks]:
    """By padding, since the kernels' descriptors keep theirs."""
    return {padding: Blocks(fixed, padding) for padding in (0, fixed.margin)}


class DescribedPair:
    """A level's two images under one transform, warped and described once for all measurements of that alignment.

    Attributes:
        warped, overlap: As from `Level.warp`.
        moments: From `sum_block_moments`. They are 0 if the warped image is constant.
    """

    @torch.no_grad()
    def __init__(self, level: Level, transform: Transform, epsilon: float | None = None) -> None:
        self.level, self.transform, (self.warped, self.overlap) = level, transform, level.warp_by(transform)
        epsilon = epsilon or level.estimate_moving_epsilon(self.warped, self.overlap)
        self._fixed, self._moving, fixed_weight, overlap = describe_pair(
            level.fixed, self.warped, self.overlap, epsilon
        )
        self._weight, self._total_weight = fixed_weight * overlap * (not is_flat(epsilon)), float(fixed_weight.sum())
        self._blocks = level.fixed.get_cached(_create_blocks)[(len(overlap) - level.grid.shape[0]) // 2]
        self.moments = sum_block_moments(self._fixed, self._moving, self._weight, self._blocks)

    @cached_property
    def correlation(self) -> float:
        """Pearson's correlation of the descriptors over the overlap."""
        totals = self.moments.sum(1)
        return float(_correlate_moments(totals)) if totals[0] >= 1 else 0.0

    @property
    def similarity(self) -> float:
        """The correlation, times the square root of the fraction of weight that overlaps.

        The cost cannot rank distant alignments: it prefers structure against air to structure against the wrong
        structure, and ignores the size of the overlap.
        """
        return self.correlation * self.overlap_fraction**0.5

    @property
    def overlap_fraction(self) -> float:
        """Of the fixed image's weight."""
        return float(self.moments[0].sum()) / self._total_weight if self._total_weight else 0.0

    @torch.no_grad()
    def correlate_locally(self) -> Tensor:
        """Per voxel, the correlation within a Gaussian window. It is NaN where that window has little weight."""
        grid, padding = self.level.grid, (len(self._weight) - self.level.grid.shape[0]) // 2
        products = crop_border(_stack_products(self._fixed, self._moving) * self._weight, grid.dim, padding)
        moments = filter_axes(products, design_gaussian_filters(grid, _WINDOW_SIGMA))
        return torch.where(moments[0] > _MIN_WINDOW_WEIGHT, _correlate_moments(moments), torch.nan)

    @torch.no_grad()
    def correlate_blocks(self, shift: int = 0, axis: int = 0) -> Tensor:
        """Each block's correlation, after the warped image is shifted by `shift` voxels along an array axis."""
        if not shift:
            return _correlate_moments(self.moments)
        shifted = self._moving.roll(shift, 1 + axis)
        return _correlate_moments(sum_block_moments(self._fixed, shifted, self._weight, self._blocks))
