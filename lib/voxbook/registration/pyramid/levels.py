"""The pyramid of a pair of images."""

from dataclasses import dataclass, field
from functools import cached_property
from math import floor, inf, log2

import numpy as np
import torch
from torch import Tensor

from voxbook.base.quantization import quantize_log_scale
from voxbook.geometry.filters import smooth_image
from voxbook.geometry.image import Image
from voxbook.geometry.pyramid import MIN_AXIS_LENGTH, count_halvings
from voxbook.geometry.sampling import Interpolator
from voxbook.geometry.separable import DenseField, PointField
from voxbook.geometry.transforms import Transform
from voxbook.registration.pyramid.fixed import SPLINE_DEGREE, FixedPyramid
from voxbook.registration.pyramid.preprocessing import Scan

_MIN_COARSEST_SIZE = 22  # voxels along the longest side: enough to tell a head's front from its back
_MAX_ANISOTROPY = 3.5  # beyond this, pixels are halved once: on clinical scans twice as fast, and no less accurate
# The depths, in voxels, over which the overlap weight rises. Nearer the border, a descriptor's support leaves the
# image.
_FADE_DEPTHS = np.array([0.5, 3])

Halvings = tuple[tuple[int, ...], tuple[int, ...]]  # of the fixed and of the moving image, per axis (x, y, z)


def _choose_blur(noise_variance: float, dim: int) -> float:
    """The blur, in voxels, for a level whose noisier image has this fraction of its variance in noise.

    Blur adds bias, so it helps only noisy scans. The threshold is higher in 3D, where each knot averages more voxels.
    """
    threshold = {2: 0.012, 3: 0.05}[dim]
    return 0.0 if noise_variance < threshold else 0.4 if noise_variance < 1.7 * threshold else 0.65


class Level:
    """Both images at about one resolution. Transforms are evaluated on `grid`, which is the fixed level's."""

    def __init__(self, pair: "PairPyramid", halvings: Halvings) -> None:
        self.halvings, self.moving_scan = halvings, pair.moving
        noise_variance = max(map(Scan.get_noise_variance, (pair.fixed.scan, pair.moving), halvings))
        blur = _choose_blur(noise_variance, pair.moving.grid.dim) if pair.smoothing is None else pair.smoothing
        self.fixed = pair.fixed.get_level(halvings[0], blur)
        moving, self.moving_mask = pair.moving.get_level(halvings[1])
        self.grid, self.moving = self.fixed.grid, Image(smooth_image(moving.data, moving.grid.dim, blur), moving.grid)
        self.device = moving.data.device
        fade = np.minimum(moving.grid.size / 16, 1)[:, None] * _FADE_DEPTHS  # narrower for a thin slab
        self.interpolator = Interpolator(self.moving.data, SPLINE_DEGREE, fade)
        self.mask_interpolator = (
            None if self.moving_mask is None else Interpolator(self.moving_mask, SPLINE_DEGREE, fade)
        )

    def warp(self, points: PointField, padding: int | None = None) -> tuple[Tensor, Tensor]:
        """The moving image and its overlap weights at `points` in mm, padded by `padding` or else `fixed.margin`."""
        index = points.apply_matrix(self.moving.grid.to_index).pad(self.fixed.margin if padding is None else padding)
        warped, overlap = self.interpolator(index)
        return warped, overlap if self.mask_interpolator is None else overlap * self.mask_interpolator(index)[0]

    def warp_by(self, transform: Transform) -> tuple[Tensor, Tensor]:
        mapped_slabs = (mapped for _, mapped in transform.map_slabs(self.grid, self.device))
        return self.warp(transform.to_separable(self.grid) or DenseField(torch.cat(list(mapped_slabs))))

    def estimate_moving_epsilon(self, warped: Tensor, overlap: Tensor) -> float:
        return self.compute_moving_epsilon(self.fixed.descriptor.estimate_image_variance(warped, overlap))

    def compute_moving_epsilon(self, typical_variance: float) -> float:
        return quantize_log_scale(self.fixed.descriptor.compute_epsilon(typical_variance, self.moving_scan.unit))

    @cached_property
    def max_usable_voxel_count(self) -> float:
        """An upper bound on the voxels of `grid` that can have weight, given both masks and both fields of view."""
        volumes = [
            grid.voxel**grid.dim * (grid.voxels if mask is None else float(mask.detach().sum()))
            for grid, mask in ((self.grid, self.fixed.mask), (self.moving.grid, self.moving_mask))
        ]
        return min(volumes) / self.grid.voxel**self.grid.dim


@dataclass
class PairPyramid:
    """Two scans and their levels, which are built on demand and cached.

    Attributes:
        smoothing: As in `Method`.
        max_voxel_count: Finer levels are omitted.
    """

    fixed: FixedPyramid
    moving: Scan
    smoothing: float | None = None
    max_voxel_count: float = inf
    _levels: dict[Halvings, Level] = field(default_factory=dict)

    def get_level(self, halvings: Halvings) -> Level:
        if halvings not in self._levels:
            self._levels[halvings] = Level(self, halvings)
        return self._levels[halvings]

    def coarsen_level(self, level: Level) -> Level:
        """The level with twice the spacing, along each axis that stays long enough."""
        fixed, moving = (
            count_halvings(scan.grid, 2 * grid.spacing)
            for scan, grid in ((self.fixed.scan, level.grid), (self.moving, level.moving.grid))
        )
        return self.get_level((fixed, moving))

    def select_levels(self, linear: np.ndarray, max_anisotropy: float = _MAX_ANISOTROPY) -> list[Level]:
        """The pyramid, coarsest level first. The matrix `linear` maps fixed directions to moving ones.

        Each axis is halved separately, to no finer than the level's spacing or than the other image in that direction.
        Thin slices are thus averaged to match thick ones, and the coarse levels are about isotropic.
        """
        fixed, moving = self.fixed.scan.grid, self.moving.grid
        cosines = np.square(moving.direction.T @ linear @ fixed.direction)
        along_fixed = np.sqrt(moving.spacing**2 @ cosines) / cosines.sum(0)
        along_moving = np.sqrt(cosines @ fixed.spacing**2)
        scale = abs(np.linalg.det(linear)) ** (1 / fixed.dim)
        finest = float(max(fixed.spacing.min(), along_fixed.min()))
        finest = float(np.clip(fixed.spacing.max() / max_anisotropy, finest, 2 * finest))
        count = max(1, 1 + floor(log2(fixed.extent.max() / (finest * _MIN_COARSEST_SIZE))))
        # A thin slab must stay several voxels thick on the other image's levels too, or no voxel might sample it.
        coarsest = (moving.extent[:, None] / np.sqrt(cosines + 1e-12)).min(0) / MIN_AXIS_LENGTH
        halvings = [
            (
                count_halvings(fixed, np.maximum(np.minimum(spacing, coarsest), along_fixed)),
                count_halvings(moving, np.maximum(spacing * scale, along_moving)),
            )
            for spacing in finest * 2.0 ** np.arange(count)[::-1]
        ]
        coarsest_pair, *finer_pairs = dict.fromkeys(halvings)
        allowed = [pair for pair in finer_pairs if fixed.voxels / 2 ** sum(pair[0]) <= self.max_voxel_count]
        return [self.get_level(pair) for pair in (coarsest_pair, *allowed)]
