"""numba kernels for dense fields and separable filters. 2D arrays arrive as volumes of one slice.

Inner loops index flat arrays with unsigned offsets. A signed index could be negative, and testing for that prevents
vectorization.
"""

import numpy as np
from numba import float32, int32, uintp

from voxbook.base.jit import kernel
from voxbook.geometry.sampling_kernels import sum_weighted_block


@kernel
def split_range(count: int, worker: int, workers: int) -> range:
    return range(count * worker // workers, count * (worker + 1) // workers)


@kernel
def _locate_linear_taps(shape: tuple[int, ...], index: np.ndarray, start: np.ndarray, overlap: np.ndarray) -> None:
    """Replace `(dim, n)` indices, clamped to `shape`, by their fractions. Store each first tap's flat `start`."""
    start[:] = 0
    overlap[:] = 1
    stride = int32(1)
    for axis in range(len(index)):
        positions, length = index[axis], shape[len(shape) - 1 - axis]
        last, last_first = float32(length - 1), int32(length - 2)
        for i in range(len(start)):
            position = positions[i] if positions[i] > 0 else float32(0)  # also catches NaN
            position = position if position < last else last
            overlap[i] = max(min(overlap[i], float32(1) - abs(positions[i] - position)), float32(0))
            first = min(int32(position), last_first)
            positions[i] = position - float32(first)
            start[i] += first * stride
        stride *= int32(length)


@kernel
def warp_volumes(
    worker: int,
    workers: int,
    source: np.ndarray,
    grid_matrix: np.ndarray,
    field_matrix: np.ndarray,
    field: np.ndarray,
    out: np.ndarray,
    overlap: np.ndarray,
) -> None:
    """`out[c](x) = source[c](grid_matrix · x + field_matrix · field(x))`, linearly and with the border repeated.

    `source` and `out` are `(C, Z, Y, X)`. `grid_matrix` is `(dim, 4)`, for homogeneous `(x, y, z, 1)`.
    """
    dim, slices, height, width = field.shape
    index, start = np.zeros((3, width), np.float32), np.empty(width, np.int32)
    columns, flat, one = np.arange(width).astype(np.float32), source.ravel(), float32(1)
    strides = source[0, 0].size * (dim - 2), source.shape[3]
    for line in split_range(slices * height, worker, workers):
        z, y = divmod(line, height)
        for axis in range(dim):
            along_x, (a, b, c) = grid_matrix[axis, 0], field_matrix[axis]
            offset = float32(grid_matrix[axis, 3] + grid_matrix[axis, 1] * y + grid_matrix[axis, 2] * z)
            for x in range(width):
                shift = a * field[0, z, y, x] + b * field[1, z, y, x] + c * field[dim - 1, z, y, x]
                index[axis, x] = along_x * columns[x] + offset + shift
        _locate_linear_taps(source.shape, index[:dim], start, overlap[z, y])
        for channel in range(len(source)):
            first = channel * source[0].size
            for x in range(width):
                i, j, k = index[0, x], index[1, x], index[2, x]
                weights = (one - k, k), (one - j, j), (one - i, i)
                out[channel, z, y, x] = sum_weighted_block(flat, uintp(first + start[x]), strides, weights)


@kernel
def _interpolate_three(flat: np.ndarray, centre: int, left: int, right: int, low: float, high: float) -> float:
    return flat[centre] + low * (flat[left] - flat[centre]) + high * (flat[right] - flat[centre])


@kernel
def compose_short_steps(
    worker: int,
    workers: int,
    field: np.ndarray,
    step: np.ndarray,
    to_index: np.ndarray,
    to_world: np.ndarray,
    out: np.ndarray,
) -> None:
    """`out(x) = s + field(x + s)`, where s is `to_index · step(x)` clamped to one voxel per axis.

    Only the 27 neighbours are then needed, so every load is contiguous.
    """
    dim, slices, height, width = field.shape
    shifts, flat, one = np.zeros((3, width), np.float32), field.ravel(), float32(1)
    for line in split_range(slices * height, worker, workers):
        z, y = divmod(line, height)
        for axis in range(dim):
            a, b, c = to_index[axis]
            for x in range(width):
                shift = a * step[0, z, y, x] + b * step[1, z, y, x] + c * step[dim - 1, z, y, x]
                shifts[axis, x] = min(max(shift, -one), one)
        for component in range(dim):
            (a, b, c), target = to_world[component], out[component, z, y]
            for x in range(width):
                target[x] = a * shifts[0, x] + b * shifts[1, x] + c * shifts[2, x]
            for offset in range(2 - dim, dim - 1):
                plane, side = (component * slices + min(max(z + offset, 0), slices - 1)) * height, float32(offset)
                rows = (plane + max(y - 1, 0)) * width, (plane + y) * width, (plane + min(y + 1, height - 1)) * width
                for x in range(uintp(1), uintp(width - 1)):
                    target[x] += _interpolate_plane(flat, rows, x, x - uintp(1), x + uintp(1), shifts, side)
                for x in uintp(0), uintp(width - 1):
                    left, right = uintp(max(int(x) - 1, 0)), uintp(min(int(x) + 1, width - 1))
                    target[x] += _interpolate_plane(flat, rows, x, left, right, shifts, side)


@kernel
def _interpolate_plane(
    flat: np.ndarray, rows: tuple[int, int, int], x: int, left: int, right: int, shifts: np.ndarray, side: float
) -> float:
    """The contribution of the slice at the z offset `side`, whose three `rows` start at these flat offsets."""
    zero, above, centre, below = float32(0), uintp(rows[0]), uintp(rows[1]), uintp(rows[2])
    low, high = max(-shifts[0, x], zero), max(shifts[0, x], zero)
    a = _interpolate_three(flat, above + x, above + left, above + right, low, high)
    b = _interpolate_three(flat, centre + x, centre + left, centre + right, low, high)
    c = _interpolate_three(flat, below + x, below + left, below + right, low, high)
    weight = max(float32(1) - abs(shifts[2, x] - side), zero)
    return weight * (b + max(-shifts[1, x], zero) * (a - b) + max(shifts[1, x], zero) * (c - b))


@kernel
def _sum_shifted(
    source: np.ndarray, starts: np.ndarray, taps: np.ndarray, target: np.ndarray, offset: int, count: int
) -> None:
    """`target[offset + i] = Σ taps[k] source[starts[k] + i]`. The tap count is a multiple of 5."""
    first = uintp(offset)
    for k in range(0, len(taps), 5):
        a, b, c, d, e = starts[k], starts[k + 1], starts[k + 2], starts[k + 3], starts[k + 4]
        p, q, r, s, t = taps[k], taps[k + 1], taps[k + 2], taps[k + 3], taps[k + 4]
        for i in range(uintp(count)):
            total = p * source[a + i] + q * source[b + i] + r * source[c + i] + s * source[d + i] + t * source[e + i]
            target[first + i] = total + target[first + i] if k else total


@kernel
def filter_volumes(
    worker: int,
    workers: int,
    volumes: np.ndarray,
    taps: tuple[np.ndarray, np.ndarray, np.ndarray],
    indices: tuple[np.ndarray, np.ndarray, np.ndarray],
    radius: int,
    out: np.ndarray,
) -> None:
    """Correlate `(C, Z, Y, X)` volumes with one filter per axis: `Σ taps[k] · values[indices[i + k]]`.

    `radius` is that of the filter along x.
    """
    count, slices, height, width = volumes.shape
    flat, flat_out, columns = volumes.ravel(), out.ravel(), indices[2]
    plane, row = np.empty(height * width, np.float32), np.empty(len(columns), np.float32)
    starts, along_x = np.empty(max(len(taps[0]), len(taps[1])), np.uintp), np.arange(len(taps[2])).astype(np.uintp)
    for job in split_range(count * slices, worker, workers):
        channel, z = divmod(job, slices)
        for k in range(len(taps[0])):
            starts[k] = (channel * slices + indices[0][z + k]) * height * width
        _sum_shifted(flat, starts, taps[0], plane, 0, height * width)
        for y in range(height):
            for k in range(len(taps[1])):
                starts[k] = indices[1][y + k] * width
            _sum_shifted(plane, starts, taps[1], row, radius, width)
            for k in range(len(columns) - width):
                x = k if k < radius else width + k
                row[x] = row[radius + columns[x]]
            _sum_shifted(row, along_x, taps[2], flat_out, (job * height + y) * width, width)


@kernel
def fill_edge_vectors(field: np.ndarray, axes: np.ndarray, z: int, y: int, direction: int, out: np.ndarray) -> None:
    """`out[axis, component, x]`: the image under `x + field(x)` of the edge to the next (`direction` 1) or from the
    previous (-1) voxel of a row. `axes` `(3, 3)` has the undeformed edges as rows, which edges off the grid keep."""
    dim, slices, height, width = field.shape
    other_y, other_z, sign = (
        min(max(y + direction, 0), height - 1),
        min(max(z + direction, 0), slices - 1),
        float32(direction),
    )
    for component in range(3):
        for axis in range(3):
            out[axis, component] = axes[axis, component]
        if component < dim:
            row, along_y, along_z = field[component, z, y], field[component, z, other_y], field[component, other_z, y]
            edge_x, edge_y, edge_z, following = (
                out[0, component, int(direction < 0) :],
                out[1, component],
                out[2, component],
                row[1:],
            )
            for x in range(width - 1):
                edge_x[x] += following[x] - row[x]
            for x in range(width):
                edge_y[x] += sign * (along_y[x] - row[x])
                edge_z[x] += sign * (along_z[x] - row[x])


@kernel
def fill_cross_product(a: np.ndarray, b: np.ndarray, out: np.ndarray) -> None:
    """All three are `(3, n)`."""
    for component in range(3):
        j, k = (component + 1) % 3, (component + 2) % 3
        a_j, a_k, b_j, b_k, target = a[j], a[k], b[j], b[k], out[component]
        for x in range(len(target)):
            target[x] = a_j[x] * b_k[x] - a_k[x] * b_j[x]


@kernel
def compute_min_determinants(worker: int, workers: int, field: np.ndarray, axes: np.ndarray, out: np.ndarray) -> None:
    """`out (Z, Y, X)`: the minimum Jacobian determinant over every choice of one-sided differences."""
    _, slices, height, width = field.shape
    edges, cross = np.empty((2, 3, 3, width), np.float32), np.empty((3, width), np.float32)
    a, b, c = axes[0], axes[1], axes[2]
    scale = float32(1) / (
        a[0] * (b[1] * c[2] - b[2] * c[1]) + a[1] * (b[2] * c[0] - b[0] * c[2]) + a[2] * (b[0] * c[1] - b[1] * c[0])
    )
    for line in split_range(slices * height, worker, workers):
        z, y = divmod(line, height)
        fill_edge_vectors(field, axes, z, y, 1, edges[0])
        fill_edge_vectors(field, axes, z, y, -1, edges[1])
        target = out[z, y]
        target[:] = 1e30
        for corner in range(4):
            fill_cross_product(edges[corner % 2, 1], edges[corner // 2, 2], cross)
            for side in range(2):
                e0, e1, e2, c0, c1, c2 = (
                    edges[side, 0, 0],
                    edges[side, 0, 1],
                    edges[side, 0, 2],
                    cross[0],
                    cross[1],
                    cross[2],
                )
                for x in range(width):
                    target[x] = min(target[x], scale * (e0[x] * c0[x] + e1[x] * c1[x] + e2[x] * c2[x]))
