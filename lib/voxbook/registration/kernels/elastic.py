"""The numba kernel of `ElasticEnergy`."""

import numpy as np
from numba import float32, uintp

from voxbook.base.fast_math import log
from voxbook.base.jit import kernel

_BLOCK = 256  # voxels of a row at a time; a constant stride lets the compiler prove that the stores do not overlap

type Vector = tuple[float, float, float]


@kernel
def _compute_cross_product(a: Vector, b: Vector) -> Vector:
    return a[1] * b[2] - a[2] * b[1], a[2] * b[0] - a[0] * b[2], a[0] * b[1] - a[1] * b[0]


@kernel
def _compute_dot_product(a: Vector, b: Vector) -> float:
    return a[0] * b[0] + a[1] * b[1] + a[2] * b[2]


@kernel
def _add_vectors(a: Vector, b: Vector) -> Vector:
    return a[0] + b[0], a[1] + b[1], a[2] + b[2]


@kernel
def _load_vector(block: np.ndarray, axis: int, i: int) -> Vector:
    return block[3 * axis * _BLOCK + i], block[(3 * axis + 1) * _BLOCK + i], block[(3 * axis + 2) * _BLOCK + i]


@kernel
def _store_sum(block: np.ndarray, axis: int, i: int, p: float, a: Vector, q: float, b: Vector) -> None:
    block[3 * axis * _BLOCK + i] = p * a[0] + q * b[0]
    block[(3 * axis + 1) * _BLOCK + i] = p * a[1] + q * b[1]
    block[(3 * axis + 2) * _BLOCK + i] = p * a[2] + q * b[2]


@kernel
def _differentiate_density(block: np.ndarray, count: int, axes: np.ndarray, constants: np.ndarray) -> float:
    """Replace the differences `[axis, component, i]` by the density's derivatives by them, and return its sum."""
    weight_x, weight_y, weight_z, volume_weight, inverse_volume, knee = constants
    rest_x, rest_y = (axes[0, 0], axes[0, 1], axes[0, 2]), (axes[1, 0], axes[1, 1], axes[1, 2])
    rest_z, two = (axes[2, 0], axes[2, 1], axes[2, 2]), float32(2)
    curvature, total = (float32(1) - log(knee)) / (knee * knee), float32(0)
    for i in range(count):
        x, y, z = _load_vector(block, 0, i), _load_vector(block, 1, i), _load_vector(block, 2, i)
        edge_x, edge_y, edge_z = _add_vectors(rest_x, x), _add_vectors(rest_y, y), _add_vectors(rest_z, z)
        cofactor = _compute_cross_product(edge_y, edge_z)
        determinant = inverse_volume * _compute_dot_product(edge_x, cofactor)
        clamped = determinant if determinant > knee else knee
        logarithm, excess = log(clamped), determinant - clamped
        half_derivative = logarithm / clamped + curvature * excess
        total += volume_weight * (logarithm * logarithm + excess * (logarithm / clamped + half_derivative))
        total += weight_x * _compute_dot_product(x, x) + weight_y * _compute_dot_product(y, y)
        total += weight_z * _compute_dot_product(z, z)
        factor = two * volume_weight * inverse_volume * half_derivative
        _store_sum(block, 0, i, two * weight_x, x, factor, cofactor)
        _store_sum(block, 1, i, two * weight_y, y, factor, _compute_cross_product(edge_z, edge_x))
        _store_sum(block, 2, i, two * weight_z, z, factor, _compute_cross_product(edge_x, edge_y))
    return total


@kernel
def compute_elastic_gradient(
    worker: int,
    workers: int,
    field: np.ndarray,
    axes: np.ndarray,
    constants: np.ndarray,
    out: np.ndarray,
    totals: np.ndarray,
) -> None:
    """Store the gradient in `out`, and add each slice's energy to `totals`.

    `constants` are the weights of the squared differences along x, y and z and of the volume term, a voxel's inverse
    volume, and the knee. A difference affects the next slice too, so each worker begins one slice before its own.
    """
    dim, slices, height, width = field.shape
    block, flat, carry = np.zeros(9 * _BLOCK, np.float32), field.ravel(), np.zeros(dim, np.float32)
    from_row, from_slice = np.zeros((dim, width), np.float32), np.zeros((dim, height, width), np.float32)
    first, end, unused = slices * worker // workers, slices * (worker + 1) // workers, np.empty(width, np.float32)
    for z in range(max(first - 1, 0), end):
        for y in range(height):
            strides = 1, width * (y + 1 < height), height * width * (z + 1 < slices)
            keep_y, keep_z = float32(strides[1] > 0), float32(strides[2] > 0)
            for left in range(0, width, _BLOCK):
                count = min(_BLOCK, width - left)
                count_x = count - (left + count == width)  # the voxels that have a next one along x
                for component in range(3):
                    here = uintp(((min(component, dim - 1) * slices + z) * height + y) * width + left)
                    for axis in range(3):
                        there, row = here + uintp(strides[axis] * (component < dim)), (3 * axis + component) * _BLOCK
                        block[row + count - 1] = 0
                        for i in range(uintp(count if axis else count_x)):
                            block[uintp(row) + i] = flat[there + i] - flat[here + i]
                energy = _differentiate_density(block, count, axes, constants)
                if z >= first:
                    totals[z] += energy
                for component in range(dim):
                    row, start = uintp(component * _BLOCK), uintp(left)
                    target = out[component, z, y] if z >= first else unused
                    block[component * _BLOCK + count - 1] *= float32(count_x == count)
                    for i in range(uintp(count)):
                        x = start + i
                        along_y, along_z = block[row + i + uintp(3 * _BLOCK)], block[row + i + uintp(6 * _BLOCK)]
                        inflow = from_row[component, x] + from_slice[component, y, x]
                        from_row[component, x], from_slice[component, y, x] = keep_y * along_y, keep_z * along_z
                        target[x] = inflow - block[row + i] - keep_y * along_y - keep_z * along_z
                    for i in range(uintp(count - 1)):
                        target[start + i + uintp(1)] += block[row + i]
                    target[left] += carry[component]
                    carry[component] = block[component * _BLOCK + count - 1]
