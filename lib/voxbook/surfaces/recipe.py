"""The write-up's postprocessing, as published. Its opening can delete flat sheets 1 or 2 voxels thick."""

from collections.abc import Callable

import numpy as np
from scipy import ndimage

from voxbook.surfaces.components import label_components

MIN_COMPONENT_VOXELS = 50


def _build_cross(*axes: int) -> np.ndarray:
    """Return the 3³ structuring element of a voxel and its face neighbours along `axes`."""
    distances = np.abs(np.indices((3, 3, 3)) - 1)
    return (distances.sum(0) <= 1) & (distances.sum(0) == distances[list(axes)].sum(0))


def _remove_small_components(mask: np.ndarray, min_voxels: int) -> np.ndarray:
    component_labels = label_components(mask, 26)[0]
    return mask & (np.bincount(component_labels.ravel()) >= min_voxels)[component_labels]


def _fill_slice_holes(mask: np.ndarray, slicewise: bool) -> np.ndarray:
    """Fill the 2D holes of every slice along each axis in turn or, unless `slicewise`, the 3D cavities."""
    for axes in [(1, 2), (0, 2), (0, 1)] if slicewise else [(0, 1, 2)]:
        border = [(1, 1) if axis in axes else (0, 0) for axis in range(3)]
        background, count = ndimage.label(~np.pad(mask, border), _build_cross(*axes))
        enclosed = np.ones(count + 1, bool)
        enclosed[background.take(0, axes[0])] = False
        mask = enclosed[background[tuple(slice(1, -1) if axis in axes else slice(None) for axis in range(3))]]
    return mask


def apply_writeup_recipe(
    mask: np.ndarray, min_voxels: int = MIN_COMPONENT_VOXELS, slicewise: bool = True
) -> np.ndarray:
    """Apply closing, hole filling and opening, removing components under `min_voxels` before and after.

    A step that reduces the component count is skipped. The closing is padded, since SciPy's erodes the volume's border.
    """
    cross = _build_cross(1, 2) if slicewise else _build_cross(0, 1, 2)
    steps: list[Callable[[np.ndarray], np.ndarray]] = [
        lambda mask: ndimage.binary_closing(np.pad(mask, 1), cross)[1:-1, 1:-1, 1:-1],
        lambda mask: _fill_slice_holes(mask, slicewise),
        lambda mask: ndimage.binary_opening(mask, cross),
    ]
    mask = _remove_small_components(mask, min_voxels)
    count = label_components(mask, 26)[1]
    for step in steps:
        changed = step(mask)
        if (new_count := label_components(changed, 26)[1]) >= count:
            mask, count = changed, new_count
    return _remove_small_components(mask, min_voxels)
