"""Coarser copies of an image, halved along each axis separately."""

import numpy as np
import torch
from torch import Tensor

from voxbook.geometry.grid import Grid
from voxbook.geometry.image import Image

MIN_AXIS_LENGTH = 8  # voxels; with fewer, most patches would extend past the border


def halve_axis(image: Image, axis: int) -> Image:
    """Smooth one axis (0 is x) with a binomial filter and keep every second sample, centred on the field of view.

    An odd axis uses (1, 4, 6, 4, 1) and an even one (1, 3, 3, 1), so flipping an image flips its pyramid.
    """
    length, array_axis = int(image.grid.size[axis]), image.grid.dim - 1 - axis
    taps = (1, 4, 6, 4, 1) if length % 2 else (1, 3, 3, 1)
    kept, margin = (length + 1) // 2, (len(taps) - 1) // 2
    data = image.data
    low, high = data.narrow(array_axis, 0, 1), data.narrow(array_axis, length - 1, 1)
    padded = torch.cat([*[low] * margin, data, *[high] * margin], array_axis)

    def get_tap(tap: int) -> Tensor:
        return padded[(*[slice(None)] * array_axis, slice(tap, tap + 2 * kept - 1, 2))]

    total = get_tap(0) * (taps[0] / sum(taps))
    for tap in range(1, len(taps)):
        total.add_(get_tap(tap), alpha=taps[tap] / sum(taps))
    is_halved = np.arange(image.grid.dim) == axis
    start = is_halved * (0.0 if length % 2 else 0.5)
    return Image(total, image.grid.window(start, 1 + is_halved, np.where(is_halved, kept, image.grid.size)))


def count_halvings(grid: Grid, spacing: np.ndarray | float) -> tuple[int, ...]:
    """How often to halve each axis `(x, y, z)` to come nearest to a spacing in mm."""
    requested = np.round(np.log2(spacing / grid.spacing))
    possible = np.floor(np.log2(grid.size / MIN_AXIS_LENGTH))
    return tuple(int(count) for count in np.minimum(requested, possible).clip(0))


class Pyramid:
    """An image at any number of halvings per axis. Levels are built on demand and cached."""

    def __init__(self, image: Image) -> None:
        self._levels = {(0,) * image.grid.dim: image}

    def __getitem__(self, halvings: tuple[int, ...]) -> Image:
        if halvings not in self._levels:
            finer = max((key for key in self._levels if np.all(np.less_equal(key, halvings))), key=sum)
            missing = np.subtract(halvings, finer)
            is_next = missing == missing.max()
            image = self[tuple(int(count) for count in halvings - is_next)]
            for axis in np.flatnonzero(is_next)[::-1]:  # the slowest array axis first: it is the cheapest to stride
                image = halve_axis(image, int(axis))
            self._levels[halvings] = image
        return self._levels[halvings]
