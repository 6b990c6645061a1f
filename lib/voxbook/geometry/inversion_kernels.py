"""The numba kernel that inverts a displacement field. A 2D field arrives as a volume of one slice."""

import numpy as np

from voxbook.base.jit import kernel
from voxbook.geometry.field_kernels import split_range

_MAX_ITERATIONS = 30  # 3 or 4 are usual


@kernel
def _interpolate_jets(field: np.ndarray, index: np.ndarray, out: np.ndarray) -> None:
    """`out[c]`: component c at `index` `(x, y, z)`, then its derivatives along those axes. The border repeats."""
    _, slices, height, width = field.shape
    x, y, z = min(max(index[0], 0), width - 1), min(max(index[1], 0), height - 1), min(max(index[2], 0), slices - 1)
    i, j, k = min(int(x), width - 2), min(int(y), height - 2), max(min(int(z), slices - 2), 0)
    u, v, w, next_k = x - i, y - j, z - k, min(k + 1, slices - 1)
    for c in range(len(field)):
        out[c, 0] = out[c, 1] = out[c, 2] = out[c, 3] = 0
        for plane, weight, sign in (k, 1 - w, -1.0), (next_k, w, 1.0):
            first, second = np.float64(field[c, plane, j, i]), np.float64(field[c, plane, j + 1, i])
            first_slope, second_slope = field[c, plane, j, i + 1] - first, field[c, plane, j + 1, i + 1] - second
            upper, lower = first + u * first_slope, second + u * second_slope
            value = upper + v * (lower - upper)
            out[c, 0] += weight * value
            out[c, 1] += weight * (first_slope + v * (second_slope - first_slope)) * (x == index[0])
            out[c, 2] += weight * (lower - upper) * (y == index[1])
            out[c, 3] += sign * value * (z == index[2])


@kernel
def _compute_cofactor(matrix: np.ndarray, row: int, column: int) -> float:
    a, b, c, d = (row + 1) % 3, (row + 2) % 3, (column + 1) % 3, (column + 2) % 3
    return matrix[a, c] * matrix[b, d] - matrix[a, d] * matrix[b, c]


@kernel
def invert_linear(
    worker: int,
    workers: int,
    field: np.ndarray,
    to_index: np.ndarray,
    targets: np.ndarray,
    tolerance: float,
    solutions: np.ndarray,
    has_converged: np.ndarray,
) -> None:
    """Solve `p + to_index · field(p) = target` for indices `(N, dim)`, by Newton's method with backtracking.

    Targets usually run along a row, so each starts from the displacement of the previous one.
    """
    dim = targets.shape[1]
    jets, jacobian = np.zeros((3, 4)), np.zeros((3, 3))
    index, residual, step, shift = np.zeros(3), np.zeros(3), np.zeros(3), np.zeros(3)
    for point in split_range(len(targets), worker, workers):
        best = np.inf
        for axis in range(dim):
            index[axis], step[axis] = targets[point, axis] + shift[axis], 0
        for _ in range(_MAX_ITERATIONS):
            _interpolate_jets(field, index, jets)
            error, jacobian[2, 2] = 0.0, 1
            for row in range(dim):
                residual[row] = index[row] - targets[point, row]
                for column in range(dim):
                    residual[row] += to_index[row, column] * jets[column, 0]
                    jacobian[row, column] = row == column
                    for component in range(dim):
                        jacobian[row, column] += to_index[row, component] * jets[component, 1 + column]
                error += residual[row] ** 2
            has_converged[point] = error <= tolerance**2
            if has_converged[point]:
                break
            if not error < best:  # undo half of the last step
                for axis in range(dim):
                    step[axis] /= 2
                    index[axis] += step[axis]
                continue
            best, determinant = error, 0.0
            for axis in range(3):
                determinant += jacobian[0, axis] * _compute_cofactor(jacobian, 0, axis)
            for axis in range(dim):
                step[axis] = 0
                for row in range(dim):
                    step[axis] += _compute_cofactor(jacobian, row, axis) * residual[row] / max(determinant, 1e-3)
                index[axis] -= step[axis]
        for axis in range(dim):
            solutions[point, axis] = index[axis]
            shift[axis] = index[axis] - targets[point, axis] if has_converged[point] else 0
