"""Overlapping cubic windows over a volume, blended with Gaussian weights."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from itertools import product

import numpy as np

Box = tuple[slice, ...]
Corner = tuple[int, ...]

_SIGMA = 0.125  # as a fraction of the window side
_MIN_WEIGHT = 1e-3  # as in MONAI


def create_box(corner: Iterable[int], size: Iterable[int]) -> Box:
    return tuple(slice(start, start + length) for start, length in zip(corner, size, strict=True))


@dataclass(frozen=True)
class Windows:
    """Window positions depend only on `shape`, so any box of the volume can be blended separately without seams.

    Corners are voxel indices. An axis shorter than `side` has one centred window, which extends past both ends.
    """

    shape: tuple[int, ...]
    side: int
    overlap: float

    def list_corners(self, box: Box) -> list[Corner]:
        """Return the corners of the windows that intersect `box`, in raster order."""
        step, starts = max(1, int(self.side * (1 - self.overlap))), []
        for size, span in zip(self.shape, box, strict=True):
            axis_starts = [*range(0, size - self.side, step), size - self.side]
            axis_starts = axis_starts if size >= self.side else [-((self.side - size) // 2)]
            starts.append([start for start in axis_starts if span.start - self.side < start < span.stop])
        return list(product(*starts))

    def get_input_box(self, box: Box) -> Box:
        """Return the bounding box of the windows that intersect `box`, clipped to the volume."""
        corners = self.list_corners(box)
        ends = zip(corners[0], corners[-1], self.shape, strict=True)
        return tuple(slice(max(first, 0), min(last + self.side, size)) for first, last, size in ends)

    def extract(self, voxels: np.ndarray, input_box: Box, corner: Corner) -> np.ndarray:
        """Extract the window at `corner` from the `voxels` of `input_box`, with reflection padding."""
        source, window_box = self._intersect(corner, input_box)
        return np.pad(voxels[source], [(span.start, self.side - span.stop) for span in window_box], "reflect")

    @cached_property
    def _weights(self) -> np.ndarray:
        profile = np.exp(-(((np.arange(self.side) - (self.side - 1) / 2) / (_SIGMA * self.side)) ** 2) / 2)
        return np.einsum("i,j,k->ijk", profile, profile, profile).clip(_MIN_WEIGHT).astype(np.float32)

    def blend(self, box: Box, values: Iterable[np.ndarray]) -> np.ndarray:
        """Return the Gaussian-weighted mean of `values`, which holds one window for each of `list_corners(box)`."""
        total, weight = np.zeros((2, *(span.stop - span.start for span in box)), np.float32)
        for corner, window in zip(self.list_corners(box), values, strict=True):
            target, window_box = self._intersect(corner, box)
            total[target] += window[window_box] * self._weights[window_box]
            weight[target] += self._weights[window_box]
        return total / weight

    def _intersect(self, corner: Corner, box: Box) -> tuple[Box, Box]:
        """Return the intersection of a window and `box`, in the box's and in the window's coordinates."""
        origin, end = np.array([(span.start, span.stop) for span in box]).T
        low, high = np.maximum(corner, origin), np.minimum(np.add(corner, self.side), end)
        return create_box(low - origin, high - low), create_box(low - corner, high - low)
