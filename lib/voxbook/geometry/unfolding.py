"""Removing the folds of a dense displacement field by smoothing it locally."""

import numpy as np
import torch
from torch import Tensor

from voxbook.geometry.fields import compute_min_determinants, design_gaussian_filters, filter_axes
from voxbook.geometry.grid import Grid

_SIGMA = 0.8  # voxels
_MAX_ITERATIONS = 100  # about 5 are usual, or 20 with thick slices
_BLOCK_SIZE = 8  # voxels: the margin around folds within which the field is smoothed
_GUARD = 3  # voxels at the border of such a region stay unchanged, so that it joins the rest of the field


def remove_folding(field: Tensor, grid: Grid, min_jacobian: float) -> tuple[Tensor, float]:
    """Smooth `field` around each voxel whose determinant is below `min_jacobian`, until there is none.

    Folds are rare, so the regions around them are smoothed separately. Also returns the new minimum determinant.
    """
    determinants = compute_min_determinants(field, grid)
    if (minimum := float(determinants.min())) >= min_jacobian:
        return field, minimum
    field, whole = field.clone(), [tuple(slice(0, length) for length in grid.shape)]
    for regions in _find_regions(determinants < min_jacobian), whole:
        for region in regions:
            minimum = _smooth_region(field, grid, region, min_jacobian)
    return field, minimum


def _find_regions(is_folded: Tensor) -> list[tuple[slice, ...]]:
    """The bounding boxes of the groups of blocks that contain or touch a fold."""
    from scipy import ndimage  # slow to import, and needed only after a fold

    blocks = np.zeros(-(-np.array(is_folded.shape) // _BLOCK_SIZE), bool)
    blocks[tuple(is_folded.nonzero().cpu().numpy().T // _BLOCK_SIZE)] = True
    boxes = ndimage.find_objects(ndimage.label(ndimage.maximum_filter(blocks, 3))[0])
    return [
        tuple(
            slice(_BLOCK_SIZE * one.start, min(_BLOCK_SIZE * one.stop, n))
            for one, n in zip(box, is_folded.shape, strict=True)
        )
        for box in boxes
    ]


def _smooth_region(field: Tensor, grid: Grid, region: tuple[slice, ...], min_jacobian: float) -> float:
    """Update `field` in place, and return the minimum determinant in the region without its guard."""
    part = field[:, *region].contiguous()
    part_grid, filters = (
        Grid(tuple(part.shape[1:]), grid.to_world),
        design_gaussian_filters(Grid.of(grid.shape), _SIGMA),
    )
    interior = tuple(
        slice(_GUARD * (one.start > 0), -_GUARD if one.stop < length else None)
        for one, length in zip(region, grid.shape, strict=True)
    )
    for iteration in range(_MAX_ITERATIONS + 1):
        determinants = compute_min_determinants(part, part_grid)[interior]
        if (minimum := float(determinants.min())) >= min_jacobian or iteration == _MAX_ITERATIONS:
            break
        is_folded = torch.zeros_like(part[0])
        is_folded[interior] = determinants < min_jacobian
        blend = filter_axes(is_folded, filters).mul_(8 + 4 * iteration).clamp_(max=1)  # widens with each iteration
        part.lerp_(filter_axes(part, filters), blend)
    field[:, *region] = part
    return minimum
