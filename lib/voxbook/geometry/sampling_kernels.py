"""numba kernels behind `geometry.sampling`. 2D images arrive as volumes of one slice."""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import float32, int32, types, uintp
from numba.extending import intrinsic

from voxbook.base.jit import kernel

# Border copies that `sample_rows` expects on each axis: a quadratic spline at index -0.5 reaches one voxel back, and
# one at the far border loads four lanes starting at the last voxel.
PAD_BEFORE, PAD_AFTER = 1, 3


@intrinsic
def sum_weighted_block(_: Any, flat: Any, start: Any, strides: Any, weights: Any) -> Any:
    """`Σ wz[k] wy[j] wx[i] flat[start + k·strides[0] + j·strides[1] + i]`, for up to four `wx`.

    Each row is one load of two lanes for two `wx` and otherwise four, which the compiler does not find by itself.
    """

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        lane_count = 2 if len(signature.args[3][2]) == 2 else 4
        lanes = ir.VectorType(ir.FloatType(), lane_count)
        data = context.make_array(signature.args[0])(context, builder, arguments[0]).data
        plane, row = (builder.extract_value(arguments[2], axis) for axis in range(2))
        along_z, along_y, along_x = (
            [builder.extract_value(arguments[3], [axis, tap]) for tap in range(len(signature.args[3][axis]))]
            for axis in range(3)
        )

        def pack_vector(values: list[Any]) -> Any:
            packed = ir.Constant(lanes, [0.0] * lane_count)
            for lane, value in enumerate(values):
                packed = builder.insert_element(packed, value, ir.IntType(32)(lane))
            return packed

        def sum_weighted(vectors: list[Any], factors: list[Any]) -> Any:
            total, *rest = (
                builder.fmul(v, pack_vector([f] * lane_count), flags=["fast"])
                for v, f in zip(vectors, factors, strict=True)
            )
            for term in rest:
                total = builder.fadd(total, term, flags=["fast"])
            return total

        def load(k: int, j: int) -> Any:
            offset = builder.add(builder.mul(plane, plane.type(k)), builder.mul(row, row.type(j)))
            address = builder.gep(data, [builder.add(arguments[1], offset)])
            return builder.load(builder.bitcast(address, lanes.as_pointer()), align=4)

        planes = [sum_weighted([load(k, j) for j in range(len(along_y))], along_y) for k in range(len(along_z))]
        line, total = sum_weighted(planes, along_z), ir.FloatType()(0)
        for lane, factor in enumerate(along_x):
            term = builder.fmul(builder.extract_element(line, ir.IntType(32)(lane)), factor, flags=["fast"])
            total = builder.fadd(total, term, flags=["fast"])
        return total

    return types.float32(flat, start, strides, weights), generate


@kernel
def evaluate_field_row(line: np.ndarray, basis_x: np.ndarray, out: np.ndarray) -> None:
    """`out = line @ basis_x`, for `(3, n)` coefficients and an `(n, X)` basis."""
    out[:] = 0
    for term in range(len(basis_x)):
        x, y, z = line[0, term], line[1, term], line[2, term]
        for i in range(basis_x.shape[1]):
            value = basis_x[term, i]
            out[0, i] += x * value
            out[1, i] += y * value
            out[2, i] += z * value


@kernel
def get_strides(padded: np.ndarray) -> tuple[int, int]:
    """Along z and y, in elements. A 2D image is one slice without padding along z, which every tap then reads."""
    return padded.shape[2] * padded.shape[1] * (len(padded) > 1), padded.shape[2]


@kernel
def locate_taps(
    padded: np.ndarray, degree: int, ramps: np.ndarray, index: np.ndarray, start: np.ndarray, ramp: np.ndarray
) -> None:
    """Turn `(3, n)` indices into the fractions past their first taps. Store those taps' flat `start`, and the fade."""
    half, one, (plane, row) = float32(0.5), float32(1), get_strides(padded)
    steps = 1, row, plane
    start[:] = 0
    ramp[:] = 1
    for axis in range(3):
        far = float32(max(padded.shape[2 - axis] - PAD_BEFORE - PAD_AFTER, 1) - 0.5)
        shift, step = float32(PAD_BEFORE - (degree - 1) / 2), int32(steps[axis])
        begin, inverse_width, positions = ramps[axis, 0], ramps[axis, 1], index[axis]
        for i in range(len(start)):
            position = positions[i]
            depth = min(max((min(position + half, far - position) - begin) * inverse_width, float32(0)), one)
            ramp[i] *= depth * depth * (float32(3) - depth - depth)
            position = position if position > -half else -half  # also catches NaN
            position = (position if position < far else far) + shift
            first = int32(position)
            positions[i] = position - float32(first)
            start[i] += first * step


@kernel
def sample_rows(
    worker: int,
    workers: int,
    padded: np.ndarray,
    lines: np.ndarray,
    basis_x: np.ndarray,
    degree: int,
    ramps: np.ndarray,
    values: np.ndarray,
    overlap: np.ndarray,
) -> None:
    """Sample a padded volume with a spline of degree 1 or 2, at indices `lines[r] @ basis_x` for each output row r."""
    flat, width, one = padded.ravel(), values.shape[1], float32(1)
    strides = get_strides(padded)
    index = np.empty((3, basis_x.shape[1]), np.float32)
    start = np.empty(basis_x.shape[1], np.int32)
    ramp = np.empty(basis_x.shape[1], np.float32)
    for row in range(len(lines) * worker // workers, len(lines) * (worker + 1) // workers):
        evaluate_field_row(lines[row], basis_x, index)
        locate_taps(padded, degree, ramps, index, start, ramp)
        for i in range(width):
            overlap[row, i] = ramp[i]
        if degree == 1:
            for i in range(width):
                x, y, z = index[0, i], index[1, i], index[2, i]
                linear = ((one - z, z), (one - y, y), (one - x, x))
                values[row, i] = sum_weighted_block(flat, uintp(start[i]), strides, linear)
        else:
            for i in range(width):
                taps = (
                    compute_quadratic_weights(index[2, i]),
                    compute_quadratic_weights(index[1, i]),
                    compute_quadratic_weights(index[0, i]),
                )
                values[row, i] = sum_weighted_block(flat, uintp(start[i]), strides, taps)


@kernel
def compute_quadratic_weights(t: float) -> tuple[float, float, float]:
    last = float32(0.5) * t * t
    first = last + float32(0.5) - t
    return first, float32(1) - first - last, last


@kernel
def _compute_taps(
    shape: tuple[int, ...], axis: int, position: float, degree: int, weights: np.ndarray, knots: np.ndarray
) -> None:
    """Fill one axis's row of `weights` and `knots`, both `(3, 4)`, by de Boor's recurrence."""
    shifted = position - (degree - 1) / 2
    first = np.floor(shifted)
    weights[axis, 0] = 1
    for order in range(1, degree + 1):
        carried = 0.0
        for knot in range(order):
            rising = weights[axis, knot] * (shifted - first + order - 1 - knot) * (1 / order)
            weights[axis, knot] += carried - rising
            carried = rising
        weights[axis, order] = carried
    for tap in range(degree + 1):
        knots[axis, tap] = min(max(int(first) + tap, 0), shape[3 - axis] - 1)


@kernel
def _sum_taps(volume: np.ndarray, channel: int, dim: int, degree: int, weights: np.ndarray, knots: np.ndarray) -> float:
    total = 0.0
    for k in range(degree + 1 if dim == 3 else 1):
        for j in range(degree + 1):
            line = 0.0
            for i in range(degree + 1):
                line += weights[0, i] * volume[channel, knots[2, k], knots[1, j], knots[0, i]]
            total += weights[2, k] * weights[1, j] * line
    return total


@kernel
def sample_points(
    worker: int, workers: int, volume: np.ndarray, index: np.ndarray, degree: int, out: np.ndarray
) -> None:
    """Evaluate `(C, Z, Y, X)` spline coefficients at `(N, dim)` indices into `(C, N)`, in float64."""
    weights, knots = np.ones((3, 4)), np.zeros((3, 4), np.uintp)
    dim, count = index.shape[1], len(index)
    for point in range(count * worker // workers, count * (worker + 1) // workers):
        for axis in range(dim):
            _compute_taps(volume.shape, axis, index[point, axis], degree, weights, knots)
        for channel in range(len(volume)):
            out[channel, point] = _sum_taps(volume, channel, dim, degree, weights, knots)


@kernel
def invert_cubic(
    worker: int,
    workers: int,
    volume: np.ndarray,
    targets: np.ndarray,
    tolerance: float,
    displacements: np.ndarray,
    has_converged: np.ndarray,
) -> None:
    """Solve `m = u(target - m)` for `displacements (N, dim)` by fixed-point steps. `volume` is u's cubic spline, in
    indices.

    Targets usually run along a row, so each starts from the parabola through the last three, and needs two steps or so.
    """
    weights, knots, max_iterations = np.ones((3, 4)), np.zeros((3, 4), np.uintp), 12
    dim, count, converged_count = targets.shape[1], len(targets), 0
    for point in range(count * worker // workers, count * (worker + 1) // workers):
        for axis in range(dim):
            extrapolated = (
                3 * (displacements[point - 1, axis] - displacements[point - 2, axis]) + displacements[point - 3, axis]
                if converged_count > 2
                else 0.0
            )
            displacements[point, axis] = extrapolated
        for _ in range(max_iterations):
            for axis in range(dim):
                _compute_taps(volume.shape, axis, targets[point, axis] - displacements[point, axis], 3, weights, knots)
            residual = 0.0
            for axis in range(dim):
                displacement = _sum_taps(volume, axis, dim, 3, weights, knots)
                residual += (displacement - displacements[point, axis]) ** 2
                displacements[point, axis] = displacement
            has_converged[point] = residual <= tolerance**2
            if has_converged[point]:
                break
        converged_count = converged_count + 1 if has_converged[point] else 0
