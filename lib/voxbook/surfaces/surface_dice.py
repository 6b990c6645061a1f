"""Surface Dice (Nikolov and others, 2018), computed by a local search around each surface element."""

from math import sqrt

import numpy as np

from voxbook.base.jit import kernel
from voxbook.surfaces.components import list_cube_offsets, map_in_threads

TOLERANCE = 2  # voxels

# Marching-cubes area of a connected group of cell corners, keyed by (corner count, maximum degree).
_AREAS = {
    (1, 0): sqrt(3) / 8,
    (2, 1): sqrt(2) / 2,
    (3, 2): 1 / 2 + 3 * sqrt(3) / 8,
    (4, 3): 3 * sqrt(3) / 4,
    (4, 2): sqrt(3) / 2 + sqrt(2) / 2,
}


def _compute_element_area(code: int) -> float:
    """Return the area in a cell whose corners in the mask are the bits `4 z + 2 y + x` of `code`.

    Each connected group of corners of the minority class contributes one polygon.
    """
    corners = {corner for corner in range(8) if (code >> corner & 1) == (code.bit_count() <= 4)}
    area = 0.0
    while corners:
        group = {corners.pop()}
        for _ in range(3):
            group |= corners & {corner ^ axis for corner in group for axis in (1, 2, 4)}
        corners -= group
        degrees = [sum(corner ^ axis in group for axis in (1, 2, 4)) for corner in group]
        area += 1.0 if degrees == [2] * 4 else _AREAS[len(group), max(degrees)]
    return area


ELEMENT_AREAS = np.array([_compute_element_area(code) for code in range(256)])


def _encode_cells(mask: np.ndarray) -> np.ndarray:
    """Return the 8-bit corner code of each 2 × 2 × 2 cell, padded by `TOLERANCE` for the search."""
    codes = np.pad(mask.view(np.uint8), TOLERANCE + 1)
    codes = codes[:, :, :-1] + codes[:, :, 1:] * np.uint8(2)
    codes = codes[:, :-1] + codes[:, 1:] * np.uint8(4)
    return np.ascontiguousarray(codes[:-1] + codes[1:] * np.uint8(16))


@kernel
def _count_elements(codes: np.ndarray, other_codes: np.ndarray, offsets: np.ndarray) -> np.ndarray:
    """Count surface elements by code, as `(2, 256)`: all of them, and those within `offsets` of the other surface."""
    counts = np.zeros((2, 256), np.int64)
    for cell, code in enumerate(codes):
        if 0 < code < 255:
            counts[0, code] += 1
            for offset in offsets:
                if 0 < other_codes[cell + offset] < 255:
                    counts[1, code] += 1
                    break
    return counts


def compute_surface_dice(predicted: np.ndarray, true: np.ndarray) -> float:
    """Return the fraction of both masks' surface area that lies within 2 voxels of the other mask's surface."""
    codes = map_in_threads(_encode_cells, (predicted, true))
    cube = list_cube_offsets(-TOLERANCE, TOLERANCE)
    squares = (cube**2).sum(1)
    offsets = cube[np.argsort(squares)][: np.count_nonzero(squares <= TOLERANCE**2)] @ codes[0].strides
    flat = [volume.ravel() for volume in codes]
    area, matched_area = sum(map_in_threads(_count_elements, flat, flat[::-1], [offsets] * 2)) @ ELEMENT_AREAS
    return float(matched_area / area) if area else 1.0
