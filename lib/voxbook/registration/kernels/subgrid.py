"""numba kernels for a subgrid: read the moving image around each sample, compare, and pool row by row.

Samples are handled in runs, whose values lie side by side in small buffers, so that every loop but the reading and the
pooling is vectorised. Each thread takes whole rows of the lattice, so no two add to the same element.
"""

from typing import NamedTuple

import numpy as np
from numba import float32, uintp

from voxbook.base.fast_math import exp2
from voxbook.base.jit import kernel
from voxbook.geometry.sampling_kernels import (
    compute_quadratic_weights,
    evaluate_field_row,
    get_strides,
    locate_taps,
    sum_weighted_block,
)
from voxbook.registration.kernels.dense import LOG2_E, compute_robust_weights

_RUN = 512  # samples: long enough for vector loops, and their buffers stay in the cache
_STRIDE = _RUN + 16  # of those buffers; a power of two would map every channel to the same cache lines


class Positions(NamedTuple):
    """Where the samples lie.

    Attributes:
        rows, columns: `(samples,)` each sample's index in the lattice, whose rows are counted over `[z, y]`.
        first: `(rows + 1,)` each row's first sample.
        lines: `(points, rows)` the level's row in which each stencil point lies.
    """

    rows: np.ndarray
    columns: np.ndarray
    first: np.ndarray
    lines: np.ndarray


class Source(NamedTuple):
    """An image and a field of indices into it, as `sampling_kernels.sample_rows` takes them.

    Attributes:
        weights: The mask's padded volume, or an empty one.
        bases: `(points, terms, columns)`, the x basis at each stencil point.
        to_level: Maps gradients along the image's axes to gradients along the level's.
    """

    padded: np.ndarray
    weights: np.ndarray
    ramps: np.ndarray
    lines: np.ndarray
    bases: np.ndarray
    to_level: np.ndarray


class Problem(NamedTuple):
    """The fixed image's jets `(points, 4, samples)` and weights, the descriptor, ε for (fixed, moving), and the
    loss."""

    jets: np.ndarray
    weights: np.ndarray
    pairs: np.ndarray
    gains: np.ndarray
    epsilons: np.ndarray
    squared_width: np.float32
    huber: bool


class _Run(NamedTuple):
    """Buffers. `parts` is, for each image and channel: the pair's difference times its gain, the exponent, and d."""

    jets: np.ndarray
    overlap: np.ndarray
    inverses: np.ndarray
    parts: np.ndarray
    residuals: np.ndarray
    robust: np.ndarray
    buffer: np.ndarray


@kernel
def _allocate_buffers(points: int, channels: int) -> _Run:
    return _Run(
        np.empty((points, 4, _STRIDE), np.float32),
        np.empty(_STRIDE, np.float32),
        np.empty((2, _STRIDE), np.float32),
        np.empty((2, 3, channels, _STRIDE), np.float32),
        np.empty((channels, _STRIDE), np.float32),
        np.empty(_STRIDE, np.float32),
        np.empty(_STRIDE, np.float32),
    )


@kernel
def _get_worker_range(positions: Positions, worker: int, workers: int) -> tuple[int, int]:
    """A worker's first and end sample."""
    count = len(positions.rows)
    begin, end = count * worker // workers, count * (worker + 1) // workers
    first = positions.first[positions.rows[begin]] if count else 0
    return first, positions.first[positions.rows[end]] if end < count else count


@kernel
def _compute_derivative_weights(t: float) -> tuple[float, float, float]:
    return t - float32(1), float32(1) - t - t, t


@kernel
def _read_run(source: Source, positions: Positions, first: int, count: int, run: _Run) -> None:
    """Fill the run's jets, with each stencil point's value and gradient, and its overlap."""
    padded, to_level, fraction = source.padded, source.to_level, float32(1 / len(run.jets))
    flat, mask, strides = padded.ravel(), source.weights.ravel(), get_strides(padded)
    row_index, index = np.empty((3, source.bases.shape[2]), np.float32), np.empty((3, _STRIDE), np.float32)
    start, ramp, overlap = np.empty(count, np.int32), run.buffer[:count], run.overlap
    overlap[:] = 0
    for point in range(len(run.jets)):
        for row in range(positions.rows[first], positions.rows[first + count - 1] + 1):
            begin, end = max(positions.first[row], first), min(positions.first[row + 1], first + count)
            if end > begin:
                evaluate_field_row(source.lines[positions.lines[point, row]], source.bases[point], row_index)
                for i in range(begin, end):
                    column, at = uintp(positions.columns[uintp(i)]), uintp(i - first)
                    index[0, at], index[1, at], index[2, at] = (
                        row_index[0, column],
                        row_index[1, column],
                        row_index[2, column],
                    )
        locate_taps(padded, 2, source.ramps, index, start, ramp)
        value, along_x, along_y, along_z = (
            run.jets[point, 0],
            run.jets[point, 1],
            run.jets[point, 2],
            run.jets[point, 3],
        )
        for i in range(count):
            x, y, z, at = index[0, i], index[1, i], index[2, i], uintp(start[i])
            wx, wy, wz = compute_quadratic_weights(x), compute_quadratic_weights(y), compute_quadratic_weights(z)
            value[i], along_x[i], along_y[i], along_z[i] = (  # stored together, so that the four share their loads
                sum_weighted_block(flat, at, strides, (wz, wy, wx)),
                sum_weighted_block(flat, at, strides, (wz, wy, _compute_derivative_weights(x))),
                sum_weighted_block(flat, at, strides, (wz, _compute_derivative_weights(y), wx)),
                sum_weighted_block(flat, at, strides, (_compute_derivative_weights(z), wy, wx)),
            )
        for i in range(count if len(mask) else 0):
            taps = (
                compute_quadratic_weights(index[2, i]),
                compute_quadratic_weights(index[1, i]),
                compute_quadratic_weights(index[0, i]),
            )
            ramp[i] *= sum_weighted_block(mask, uintp(start[i]), strides, taps)
        for axis in range(3):
            transformed, from_x, from_y, from_z = index[axis], to_level[axis, 0], to_level[axis, 1], to_level[axis, 2]
            for i in range(count):
                transformed[i] = from_x * along_x[i] + from_y * along_y[i] + from_z * along_z[i]
        for axis in range(3):
            _copy(index[axis], run.jets[point, 1 + axis, :count])
        for i in range(count):
            overlap[i] += fraction * ramp[i]


@kernel
def _copy(source: np.ndarray, target: np.ndarray) -> None:
    for i in range(len(target)):  # several times faster than numba's slice assignment
        target[i] = source[i]


@kernel
def read_jets(
    worker: int, workers: int, source: Source, positions: Positions, jets: np.ndarray, overlap: np.ndarray
) -> None:
    """Fill `jets (points, 4, samples)` and `overlap (samples,)`."""
    run, (begin, end) = _allocate_buffers(len(jets), len(jets)), _get_worker_range(positions, worker, workers)
    for first in range(begin, end, _RUN):
        count = min(_RUN, end - first)
        _read_run(source, positions, first, count, run)
        _copy(run.overlap, overlap[first : first + count])
        for point in range(len(jets)):
            for part in range(4):
                _copy(run.jets[point, part], jets[point, part, first : first + count])


@kernel
def _compare_run(
    source: Source, positions: Positions, problem: Problem, first: int, count: int, run: _Run
) -> tuple[float, float]:
    """Read and describe a run, fill its residuals and robust weights, and return its weight and cost."""
    _read_run(source, positions, first, count, run)
    pairs, fraction = problem.pairs, float32(1 / len(problem.pairs))
    for side in range(2):
        jets, offset = (run.jets, 0) if side else (problem.jets, first)
        inverse, epsilon = run.inverses[side], problem.epsilons[side]
        inverse[:] = epsilon
        for k in range(len(pairs)):
            a, b, gain = jets[pairs[k, 0], 0, offset:], jets[pairs[k, 1], 0, offset:], problem.gains[k]
            difference, exponent = run.parts[side, 0, k], run.parts[side, 1, k]
            for i in range(count):
                difference[i] = gain * (a[i] - b[i])
                exponent[i] = difference[i] * (a[i] - b[i])
                inverse[i] += fraction * exponent[i]
        for i in range(count):
            inverse[i] = float32(1) / inverse[i]
        for k in range(len(pairs)):
            exponent, descriptors = run.parts[side, 1, k], run.parts[side, 2, k]
            for i in range(count):
                exponent[i] = (exponent[i] + epsilon) * inverse[i]
                descriptors[i] = exp2(-LOG2_E * exponent[i])
    squares = run.buffer
    squares[:] = 0
    for k in range(len(pairs)):
        residual, fixed, moving = run.residuals[k], run.parts[0, 2, k], run.parts[1, 2, k]
        for i in range(count):
            residual[i] = moving[i] - fixed[i]
            squares[i] += residual[i] * residual[i]
    voxel_weights = problem.weights[first:]
    return compute_robust_weights(
        squares, voxel_weights, run.overlap, problem.squared_width, problem.huber, run.robust[:count]
    )


@kernel
def _backpropagate_run(run: _Run, side: int, pairs: np.ndarray, factor: float, count: int, out: np.ndarray) -> None:
    """`out[p] = factor · w ω Σ_k r_k ∂d_k/∂I_p` for one of the images."""
    shared, scale, fraction = run.buffer, run.inverses[side], float32(1 / len(pairs))
    shared[:] = 0
    out[:] = 0
    for i in range(count):
        scale[i] *= float32(2) * factor * run.robust[i]
    for k in range(len(pairs)):
        residual, exponent, descriptors = run.residuals[k], run.parts[side, 1, k], run.parts[side, 2, k]
        for i in range(count):
            shared[i] += fraction * residual[i] * descriptors[i] * exponent[i]
    for k in range(len(pairs)):
        residual, intensity_gradient, descriptors = run.residuals[k], run.parts[side, 0, k], run.parts[side, 2, k]
        for i in range(count):
            intensity_gradient[i] *= scale[i] * (shared[i] - residual[i] * descriptors[i])
        a, b = out[pairs[k, 0]], out[pairs[k, 1]]
        for i in range(count):
            a[i] += intensity_gradient[i]
            b[i] -= intensity_gradient[i]


@kernel
def splat_gradients(
    worker: int,
    workers: int,
    source: Source,
    positions: Positions,
    problem: Problem,
    factors: np.ndarray,
    groups: np.ndarray,
    lower_cells: np.ndarray,
    upper_weights: np.ndarray,
    out: np.ndarray,
    totals: np.ndarray,
) -> None:
    """Add each point's gradient to `out (groups, rows, cells, 3)`, and the weight and cost to `totals (workers, 2)`.

    Points in the same row of the level share a group. Along x, the fraction `upper_weights (points, columns)` of a
    point's gradient goes to the cell after `lower_cells`, and the rest to that cell.
    """
    points, (begin, end) = len(problem.jets), _get_worker_range(positions, worker, workers)
    run, intensity_gradients = _allocate_buffers(points, len(problem.pairs)), np.empty((2, points, _STRIDE), np.float32)
    for first in range(begin, end, _RUN):
        count = min(_RUN, end - first)
        weight, cost = _compare_run(source, positions, problem, first, count, run)
        totals[worker, 0] += weight
        totals[worker, 1] += cost
        for side in range(2):
            _backpropagate_run(run, side, problem.pairs, factors[side], count, intensity_gradients[side])
        rows, columns = positions.rows[first:], positions.columns[first:]
        for point in range(points):
            on_fixed, on_moving, gradients = (
                intensity_gradients[0, point],
                intensity_gradients[1, point],
                run.jets[point],
            )
            for axis in range(1, 4):
                fixed, cell_gradient = problem.jets[point, axis, first:], gradients[axis]
                for i in range(count):
                    cell_gradient[i] = on_fixed[i] * fixed[i] + on_moving[i] * cell_gradient[i]
            pooled, cells, weights, width = (
                out[groups[point]].ravel(),
                lower_cells[point],
                upper_weights[point],
                out.shape[2],
            )
            for i in range(count):
                far, at = weights[uintp(columns[i])], uintp(3 * (rows[i] * width + cells[uintp(columns[i])]))
                x, y, z, near = gradients[1, i], gradients[2, i], gradients[3, i], float32(1) - far
                for offset, part in enumerate((near * x, near * y, near * z, far * x, far * y, far * z)):
                    pooled[at + uintp(offset)] += part


@kernel
def pool_hessians(
    worker: int,
    workers: int,
    source: Source,
    positions: Positions,
    problem: Problem,
    cells: np.ndarray,
    out: np.ndarray,
) -> None:
    """Add `w Σ_k ∇d_k[fixed] ∇d_k[fixed]ᵀ` and `w ω Σ_k ∇d_k[fixed] ∇d_k[moving]ᵀ`, made symmetric, to
    `out (rows, cells, 2 · 6)`, each ordered xx, xy, xz, yy, yz, zz. `cells` is by column."""
    pairs, channels, (begin, end) = problem.pairs, len(problem.pairs), _get_worker_range(positions, worker, workers)
    run = _allocate_buffers(len(problem.jets), channels)
    derivatives, sums = np.empty((2, 3, channels, _STRIDE), np.float32), np.empty((12, _STRIDE), np.float32)
    for first in range(begin, end, _RUN):
        count = min(_RUN, end - first)
        _compare_run(source, positions, problem, first, count, run)
        for side in range(2):
            jets, offset = (run.jets, 0) if side else (problem.jets, first)
            mean, inverse = run.buffer, run.inverses[side]
            for axis in range(3):
                mean[:] = 0
                for k in range(channels):
                    a, b = jets[pairs[k, 0], 1 + axis, offset:], jets[pairs[k, 1], 1 + axis, offset:]
                    derivative, difference = derivatives[side, axis, k], run.parts[side, 0, k]
                    for i in range(count):
                        derivative[i] = float32(2) * difference[i] * (a[i] - b[i]) * inverse[i]
                        mean[i] += derivative[i] * float32(1 / channels)
                for k in range(channels):
                    derivative, exponent, descriptors = (
                        derivatives[side, axis, k],
                        run.parts[side, 1, k],
                        run.parts[side, 2, k],
                    )
                    for i in range(count):
                        derivative[i] = descriptors[i] * (exponent[i] * mean[i] - derivative[i])
        sums[:] = 0
        for entry, (one, other) in enumerate(((0, 0), (0, 1), (0, 2), (1, 1), (1, 2), (2, 2))):
            own, cross = sums[entry], sums[6 + entry]
            for k in range(channels):
                a, b, moving_a, moving_b = (
                    derivatives[0, one, k],
                    derivatives[0, other, k],
                    derivatives[1, one, k],
                    derivatives[1, other, k],
                )
                for i in range(count):
                    own[i] += a[i] * b[i]
                    cross[i] += a[i] * moving_b[i] + moving_a[i] * b[i]
        for i in range(count):
            target = out[positions.rows[first + i], cells[positions.columns[first + i]]]
            plain, robust = problem.weights[first + i] * run.overlap[i], float32(0.5) * run.robust[i]
            for entry in range(6):
                target[entry] += plain * sums[entry, i]
                target[6 + entry] += robust * sums[6 + entry, i]
