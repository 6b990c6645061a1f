"""Conversion between a file's geometry and a `Grid`, which has no axis of length 1."""

from dataclasses import replace

import numpy as np

from voxbook.base.errors import InputError
from voxbook.geometry.grid import Grid, NiftiGeometry
from voxbook.io.nifti_geometry import ResolvedGeometry


def build_grid(file_shape: tuple[int, ...], to_world: np.ndarray, nifti: NiftiGeometry | None = None) -> Grid:
    """Drops spatial axes of length 1, so that a volume of one slice is 2D. The arguments are an `ImageFile`'s."""
    spatial_shape = file_shape[-3:]
    if len(to_world) == len(spatial_shape):  # a 2D series
        spatial_shape = spatial_shape[1:]
    axes, shape = (
        [axis for axis, length in enumerate(spatial_shape[::-1]) if length > 1],
        [n for n in spatial_shape if n > 1],
    )
    if len(axes) < 2:
        raise InputError("it is a single row of voxels, but a 2D or 3D image is needed")
    linear, origin = to_world[: len(spatial_shape), axes], to_world[: len(spatial_shape), -1]
    if len(axes) == len(spatial_shape):
        return replace(Grid.of(shape, 1.0, origin, linear), nifti=nifti)
    grid, placement = Grid.of(shape, 1.0, *_rotate_into_plane(linear, origin)[::-1]), np.eye(4)
    placement[:3] = to_world[:3, [*axes, 3 - sum(axes), -1]]
    # A shape with a time axis always has a z axis, even if the file is 2D.
    has_3d_position = len(file_shape) == 3 or not np.allclose(np.abs(placement[2]), [0, 0, 1, 0])
    return replace(grid, placement=placement if has_3d_position else None, nifti=nifti)


def refresh_grid(grid: Grid) -> Grid:
    """Make `nifti` and `placement` agree with a `shape` or `to_world` that was replaced after reading."""
    if isinstance(nifti := grid.nifti, ResolvedGeometry):
        original = Grid((*nifti.size, 1)[2::-1], nifti.to_world)
        if not (original.matches(grid) or build_grid(original.shape, original.to_world).matches(grid)):
            grid = replace(grid, nifti=None)
    if grid.placement is None or (original := build_grid((1, *grid.shape), grid.placement)).matches(grid):
        return grid
    axes, change = [*_find_plane_axes(grid.placement[:3, :2]), 3], np.eye(4)
    change[np.ix_(axes, axes)] = grid.to_world @ original.to_index
    return replace(grid, placement=change @ grid.placement)


def match_reference_dimension(grid: Grid, dim: int) -> Grid:
    """Under a 3D transform, a slice is a volume with its file's axes. A 2D NIfTI file is the plane z = 0."""
    if grid.dim < dim and isinstance(grid.nifti, ResolvedGeometry):
        return Grid((*grid.nifti.size, 1)[2::-1], grid.nifti.to_world, nifti=grid.nifti)
    return grid.to_volume() if grid.dim < dim and grid.placement is not None else grid


def pad_slice(grid: Grid, step: float = 1.0) -> Grid:
    """Add a neighbour at `step` voxels on each side of an axis of length 1, as derivatives and affine fits need."""
    is_flat = grid.size == 1
    return grid.window(-step * is_flat, np.where(is_flat, step, 1), grid.size + 2 * is_flat) if is_flat.any() else grid


def _find_plane_axes(columns: np.ndarray) -> np.ndarray:
    """The two world axes that are nearest to the plane of `columns`."""
    return np.delete(np.arange(3), np.abs(np.cross(*columns.T)).argmax())


def _rotate_into_plane(columns: np.ndarray, origin: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """A slice's axes and origin in the nearest plane of the world's axes. Lengths are kept."""
    plane_axes = _find_plane_axes(columns)
    left, _, right = np.linalg.svd(np.nan_to_num(columns[plane_axes]))
    return left @ right * np.linalg.norm(columns, axis=0), origin[plane_axes]
