"""Slices through an image as they should be shown: upright, with square pixels, whatever the file's axis order."""

from dataclasses import dataclass
from itertools import permutations

import numpy as np
import torch

from voxbook.geometry.grid import Grid
from voxbook.geometry.image import Image
from voxbook.geometry.resampling import resample
from voxbook.geometry.transforms import Transform

GRID_LINE_COUNT = 20  # of a warp grid, across the field of view

# The LPS directions of an image's rightward and downward axes, in the radiological convention.
_VIEWS = {
    "Axial": ((1, 0, 0), (0, 1, 0)),
    "Coronal": ((1, 0, 0), (0, 0, -1)),
    "Sagittal": ((0, 1, 0), (0, 0, -1)),
}


@dataclass(frozen=True)
class Plane:
    """An image's pixels in physical space: a 2D grid, or a 3D one of a single slice."""

    name: str
    grid: Grid

    def sample(self, image: Image, transform: Transform | None = None) -> np.ndarray:
        """The image in this plane, `(rows, columns)` in [0, 1], windowed the same way in every plane."""
        return sample_windowed(image, transform, self.grid, image).reshape(self.grid.shape[-2:])

    def draw_warp_grid(self, transform: Transform, line_spacing: float) -> np.ndarray:
        """Lines in [0, 1] of a grid with `line_spacing` mm cells in the moving image, deformed by `transform`."""
        with torch.no_grad():
            points = transform(self.grid.points()).cpu().numpy().reshape(*self.grid.shape[-2:], -1)
        cells = points @ self.grid.direction[:, :2] / line_spacing
        pixel_distances = np.abs(cells - cells.round()) * line_spacing / self.grid.spacing[0]
        return (1 - pixel_distances.min(-1)).clip(0)


@torch.no_grad()
def sample_windowed(image: Image, transform: Transform | None, grid: Grid, reference: Image) -> np.ndarray:
    """`image` on `grid`, in [0, 1] between two percentiles of `reference`. It is 0 where `image` has no data."""
    voxels = reference.data.flatten()[:: max(1, reference.grid.voxels // 200_003)].double().cpu().numpy()
    voxels = voxels[np.isfinite(voxels)]
    low, high = np.percentile(voxels, [0.5, 99.7]).tolist() if len(voxels) else (0, 0)
    return (
        resample(image, transform, grid, fill=low)
        .data.sub(low)
        .div_((high - low) or 1)
        .nan_to_num_()
        .clamp_(0, 1)
        .cpu()
        .numpy()
    )


def find_anatomical_axes(grid: Grid) -> tuple[np.ndarray, np.ndarray]:
    """Which of the grid's axes are nearest to L, P and S, and their directions as columns, signed to point that way."""
    order = np.array(max(permutations(range(grid.dim)), key=lambda one: np.abs(grid.direction[:, one]).trace()))
    return order, grid.direction[:, order] * np.where(grid.direction[range(grid.dim), order] < 0, -1, 1)


def build_central_planes(grid: Grid, pixels: int = 400) -> list[Plane]:
    """The one plane of a 2D grid, or three through the middle of a 3D one.

    They follow the grid's own axes, each given the nearest anatomical name, so a thick slice is seen whole. The field
    of view's longest side has `pixels` pixels.
    """
    nearest, axes = find_anatomical_axes(grid)
    pixel_size, planes = grid.extent.max() / pixels, []
    for name, view in (_VIEWS if grid.dim == 3 else {"Slice": ((1, 0), (0, 1))}).items():
        frame = np.array([*view, np.cross(*view)] if grid.dim == 3 else view, float).T
        size = np.maximum(np.round(grid.extent[nearest] @ np.abs(frame) / pixel_size), 1).astype(int)
        size[2:] = 1
        centre = grid.centre
        if name == "Sagittal":  # the midline itself is a featureless gap between the hemispheres
            centre = centre + 0.05 * grid.extent[nearest[0]] * axes[:, 0]
        origin = centre - axes @ frame @ ((size - 1) / 2 * pixel_size)
        planes.append(Plane(name, Grid.of(size[::-1].tolist(), pixel_size, origin, axes @ frame)))
    return planes
