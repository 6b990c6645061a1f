"""`match`: supervoxel correspondences and a transform between two scans."""

from dataclasses import dataclass, field

import numpy as np
import torch

from voxbook.base.errors import InputError
from voxbook.geometry.grid import Grid
from voxbook.geometry.image import Image
from voxbook.geometry.resampling import resample
from voxbook.geometry.transforms import Transform
from voxbook.io.images import ImageSource, as_image
from voxbook.supervoxels.context_features import FEATURES, ContextFeatureSampler
from voxbook.supervoxels.guided import build_partition_pyramid, match_coarse_to_fine
from voxbook.supervoxels.paper import Matching
from voxbook.supervoxels.partitions import Partition, compute_mean_pitch, partition
from voxbook.supervoxels.tissue import Tissue, Window

MIN_SUPPORT = 0.5  # planted pairs reach at least 0.8, and unrelated or upside-down anatomy about 0.2


@dataclass(frozen=True, eq=False)
class Match:
    """The supervoxels of two scans, matched independently in both directions.

    Attributes:
        matching: The partitions, the `forward` and `backward` matches, and their `inconsistency` in mm.
        transform: Maps fixed to moving points; fitted to the consistent matches. Usable as `initial` of `register`.
        support: Fraction of supervoxels whose most similar supervoxel in the other scan agrees with the transform.
    """

    matching: Matching = field(repr=False)
    transform: Transform = field(repr=False)
    support: float

    @property
    def failed(self) -> bool:
        return self.support < MIN_SUPPORT

    def propagate(self, labels: ImageSource) -> Image:
        """Resample the moving scan's `labels` onto the fixed grid, preserving their values and dtype.

        Resampling is voxelwise, so it preserves bone, air, and organs smaller than a supervoxel. `matching.propagate`
        gives the paper's one label per supervoxel instead.
        """
        labels = validate_labels(labels, self.matching.moving.tissue.grid)
        return resample(labels, self.transform, self.matching.fixed.tissue.grid, "nearest")


@torch.no_grad()
def match(
    fixed: ImageSource,
    moving: ImageSource,
    *,
    window: Window = None,
    moving_window: Window = None,
    fixed_mask: ImageSource | None = None,
    moving_mask: ImageSource | None = None,
    count: int = 2000,
    compactness: float = 0.2,
    features: str | None = None,
) -> Match:
    """Partition two 3D scans, on any grids, into supervoxels, and match them coarse to fine.

    Args:
        window: Intensity range `(low, high)` to partition. By default CT soft tissue, -200 to 200 HU; lungs need about
            `(-1100, -400)`. `"auto"` selects all voxels brighter than the background.
        moving_window: The window of the moving scan, if its modality differs.
        fixed_mask, moving_mask: Only their nonzero voxels are partitioned.
        count: Number of supervoxels per scan.
        compactness: The intensity difference, as a fraction of the window, that costs as much as a distance of one
            supervoxel width.
        features: `"intensity"` or `"mind"`. By default MIND if a window is `"auto"` or the windows differ.
    """
    windows = window, window if moving_window is None else moving_window
    features = features or ("mind" if "auto" in windows or windows[0] != windows[1] else "intensity")
    roles = zip((fixed, moving), windows, (fixed_mask, moving_mask), ("fixed", "moving"), strict=True)
    tissues = [Tissue.of(as_image(scan, f"the {role} image"), bounds, mask, role) for scan, bounds, mask, role in roles]
    first, second = (partition(tissue, count, compactness) for tissue in tissues)
    return match_partitions(first, second, features, compactness)


def match_partitions(
    fixed: Partition, moving: Partition, features: str = "intensity", compactness: float = 0.2, levels: int = 3
) -> Match:
    if features not in FEATURES:
        raise InputError(f"features must be one of {', '.join(FEATURES)}, got {features!r}")
    pitch = compute_mean_pitch(fixed, moving)
    samplers = [ContextFeatureSampler(part.tissue, pitch, features) for part in (fixed, moving)]
    first, second = (build_partition_pyramid(part, levels, compactness) for part in (fixed, moving))
    forward = match_coarse_to_fine(first, second, samplers)
    backward = match_coarse_to_fine(second, first, samplers[::-1])
    matching = Matching(fixed, moving, forward.matches, backward.matches)
    return Match(matching, forward.transform, min(forward.support, backward.support))


def validate_labels(source: ImageSource, grid: Grid) -> Image:
    """Load integer labels, and check that they cover the voxels of `grid`, in any axis order."""
    labels = as_image(source, "the labels", labels=True)
    if isinstance(source, np.ndarray | torch.Tensor) and labels.grid.shape == grid.shape:
        labels = Image(labels.data, grid)
    elif labels.grid.dim == grid.dim and labels.grid.shares_voxels(grid):
        labels = Image(labels.data, grid, labels.metadata)
    is_same_size = labels.grid.dim == grid.dim and labels.grid.voxels == grid.voxels
    if not is_same_size or _measure_corner_distance(labels.grid, grid) > 0.1:
        actual, expected = (" × ".join(map(str, size)) for size in (labels.grid.size, grid.size))
        raise InputError(f"labels must lie on the moving scan's grid ({expected}), got a different grid ({actual})")
    values = labels.numpy()
    if values.dtype.kind == "f" and (values != values.round()).any():
        raise InputError("labels must be integers, got fractional values: is this a scan or a probability map?")
    if not values.any():
        raise InputError("the labels are empty: every voxel is 0")
    return labels


def _measure_corner_distance(first: Grid, second: Grid) -> float:
    """Return the maximum distance, in voxels, from a corner of `first` to the nearest corner of `second`."""
    first_corners, second_corners = (grid.lattice(2).points().view(-1, grid.dim) for grid in (first, second))
    return float(torch.cdist(first_corners, second_corners).amin(1).max() / second.spacing.min())
