"""Dense displacement fields `(dim, *shape)` in mm, with components `(x, y, z)`: warping, filtering and folding."""

from collections.abc import Sequence
from functools import lru_cache, reduce
from itertools import product

import numpy as np
import torch
from torch import Tensor

from voxbook.base.buffers import allocate_empty
from voxbook.base.dispatch import with_kernels
from voxbook.base.jit import choose_thread_count, launch_kernel
from voxbook.geometry import field_kernels as kernels
from voxbook.geometry.grid import Grid
from voxbook.geometry.sampling import normalize_indices
from voxbook.geometry.transforms import compute_determinant


def is_float32(values: Tensor, *_: object) -> bool:
    return values.dtype == torch.float32


def as_volumes(values: Tensor, dim: int) -> np.ndarray:
    """`(C, Z, Y, X)`, which shares the memory of contiguous `values`."""
    return np.ascontiguousarray(values.numpy(force=True)).reshape(-1, *[1] * (3 - dim), *values.shape[-dim:])


def get_edge_vectors(grid: Grid) -> np.ndarray:
    """`(3, 3)` in float32: a voxel's edges along x, y and z as rows, in mm. A 2D grid has a unit z edge."""
    edges = np.eye(3, dtype=np.float32)
    edges[: grid.dim, : grid.dim] = grid.to_world[:-1, :-1].T
    return edges


def _pad_columns(matrix: np.ndarray) -> np.ndarray:
    """`(dim, 3)` in float32, for kernels that read three components."""
    padded = np.zeros((len(matrix), 3), np.float32)
    padded[:, : len(matrix)] = matrix
    return padded


def _warp_on_cpu(source: Tensor, to_index: np.ndarray, grid: Grid, field: Tensor) -> tuple[Tensor, Tensor]:
    out, overlap = allocate_empty(len(source), *grid.shape), allocate_empty(*grid.shape)
    grid_matrix = (to_index @ grid.to_world)[:-1, [0, 1, -2, -1]].astype(np.float32, "C")  # z is 0 in 2D
    matrices = grid_matrix, _pad_columns(to_index[:-1, :-1])
    volumes, displacements, outputs, overlaps = (as_volumes(one, grid.dim) for one in (source, field, out, overlap))
    arguments = volumes, *matrices, displacements, outputs, overlaps[0]
    launch_kernel(kernels.warp_volumes, choose_thread_count(out.numel()), *arguments)
    return out, overlap


@with_kernels(lambda source, _, grid, field: is_float32(source) and is_float32(field), cpu=_warp_on_cpu)
def warp_linear(source: Tensor, to_index: np.ndarray, grid: Grid, field: Tensor) -> tuple[Tensor, Tensor]:
    """Interpolate `source` `(C, *shape)` at the indices `to_index · (x + field(x))`, for each point x of `grid`.

    Border values repeat outwards, and each axis needs two voxels. Also returns the overlap `(*grid.shape)`, which
    falls from 1 at the outermost voxels to 0 one voxel further out.
    """
    size = grid.dim + 1, *[1] * grid.dim
    columns = torch.from_numpy(to_index @ grid.to_world)[:-1].to(field).T.reshape(size[0], grid.dim, *size[1:])
    index = columns[-1] + torch.tensordot(torch.from_numpy(to_index[:-1, :-1]).to(field), field, 1)
    for axis, length in enumerate(grid.shape[::-1]):
        index = index + columns[axis] * torch.arange(length).to(field).view(-1, *[1] * axis)
    index, lengths = index.movedim(0, -1).to(source.dtype), source.new_tensor(source.shape[:0:-1])
    overlap = (torch.minimum(index + 1, lengths - index)).amin(-1).clamp(0, 1)
    points = normalize_indices(index, lengths)
    return torch.nn.functional.grid_sample(source[None], points[None], "bilinear", "border", False)[0], overlap


def _compose_on_cpu(field: Tensor, step: Tensor, scale: float, grid: Grid) -> Tensor:
    out = allocate_empty(*field.shape)
    matrices = _pad_columns(scale * grid.to_index[:-1, :-1]), _pad_columns(grid.to_world[:-1, :-1])
    arguments = as_volumes(field, grid.dim), as_volumes(step, grid.dim), *matrices, as_volumes(out, grid.dim)
    launch_kernel(kernels.compose_short_steps, choose_thread_count(out.numel()), *arguments)
    return out


@with_kernels(lambda field, step, *_: is_float32(field) and is_float32(step), cpu=_compose_on_cpu)
def compose_step(field: Tensor, step: Tensor, scale: float, grid: Grid) -> Tensor:
    """The field of `(x + field) ∘ (x + s)`, where s is `scale · step` limited to one voxel along each axis."""
    to_index, to_world = (field.new_tensor(matrix[:-1, :-1]) for matrix in (grid.to_index, grid.to_world))
    limited = torch.tensordot(to_world, torch.tensordot(scale * to_index, step.to(field), 1).clamp(-1, 1), 1)
    return warp_linear(field, grid.to_index, grid, limited)[0] + limited


def design_gaussian_filters(grid: Grid, sigma: float) -> list[np.ndarray]:
    """Per array axis, a Gaussian whose standard deviation is `sigma` times the shortest voxel side, cut at 2σ."""
    filters = []
    for deviation in sigma * grid.spacing.min() / grid.spacing[::-1]:
        radius = int(2 * deviation + 0.4)
        taps = np.exp(-0.5 * (np.arange(-radius, radius + 1) / deviation) ** 2)
        filters.append(taps / taps.sum())
    return filters


@lru_cache(64)
def _prepare_filter(taps: tuple[float, ...], length: int) -> tuple[np.ndarray, np.ndarray]:
    """The taps, padded with zeros to a multiple of 5, and the mirrored index of each position that they reach."""
    radius, padding = len(taps) // 2, -len(taps) % 5
    indices = np.pad(np.arange(length), (radius, radius + padding), "symmetric")
    return np.pad(np.array(taps, np.float32), (0, padding)), indices


def _filter_on_cpu(values: Tensor, filters: Sequence[np.ndarray]) -> Tensor:
    out = allocate_empty(*values.shape)
    volumes, outputs = (as_volumes(one, len(filters)) for one in (values, out))
    taps = [(1.0,), *(tuple(one.tolist()) for one in filters)][-3:]
    prepared = zip(*map(_prepare_filter, taps, volumes.shape[1:]), strict=True)
    thread_count = choose_thread_count(out.numel())
    launch_kernel(kernels.filter_volumes, thread_count, volumes, *prepared, len(taps[2]) // 2, outputs)
    return out


@with_kernels(is_float32, cpu=_filter_on_cpu)
def filter_axes(values: Tensor, filters: Sequence[np.ndarray]) -> Tensor:
    """Correlate each of the last axes with its odd-length filter, mirroring the values about the border.

    For symmetric filters this operator is its own transpose.
    """
    for axis, taps in enumerate(filters, -len(filters)):
        length = values.shape[axis]
        indices = torch.from_numpy(np.pad(np.arange(length), len(taps) // 2, "symmetric")).to(values.device)
        padded = values.index_select(axis, indices)
        values = padded.narrow(axis, 0, length) * taps[0]
        for offset, weight in enumerate(taps[1:], 1):
            values = values.add(padded.narrow(axis, offset, length), alpha=weight)
    return values


def compute_edge_differences(field: Tensor, is_forward: bool) -> list[Tensor]:
    """One-sided differences along x, y and z, each of the field's shape, and 0 where they would leave the grid."""
    return [
        field.diff(dim=axis, append=field.narrow(axis, -1, 1))
        if is_forward
        else field.diff(dim=axis, prepend=field.narrow(axis, 0, 1))
        for axis in range(len(field), 0, -1)
    ]


def compute_edge_determinant(differences: Sequence[Tensor], grid: Grid) -> Tensor:
    """The Jacobian determinant of `x + field(x)`, from the field's `differences` along x, y and z."""
    edges = differences[0].new_tensor(grid.to_world[:-1, :-1].T).view(grid.dim, grid.dim, *[1] * grid.dim)
    columns = [edge + difference for edge, difference in zip(edges, differences, strict=True)]
    return compute_determinant(columns) / float(np.linalg.det(grid.to_world))


def _compute_min_determinants_on_cpu(field: Tensor, grid: Grid) -> Tensor:
    out = allocate_empty(*grid.shape)
    arguments = as_volumes(field, grid.dim), get_edge_vectors(grid), as_volumes(out, grid.dim)[0]
    launch_kernel(kernels.compute_min_determinants, choose_thread_count(grid.voxels), *arguments)
    return out


@with_kernels(is_float32, cpu=_compute_min_determinants_on_cpu)
def compute_min_determinants(field: Tensor, grid: Grid) -> Tensor:
    """Per voxel, the minimum Jacobian determinant of the linearly interpolated map at the corners that meet there.

    The determinant by central differences is the mean over these corners, so it is positive if their minimum is.
    """
    choices = product(*zip(*(compute_edge_differences(field, is_forward) for is_forward in (True, False)), strict=True))
    return reduce(torch.minimum, (compute_edge_determinant(differences, grid) for differences in choices))
