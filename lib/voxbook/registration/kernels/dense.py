"""numba kernels that describe an image tile by tile, compare it with the fixed one, and backpropagate the residuals.

Every volume has one padded layout `(Z, Y, X)`; a 2D image is one slice. A tile is some slices of some whole rows:
(first z, end z, first y, end y). Each of its slices is handled as one flat run, so a neighbour is a constant offset and
every inner loop is long and contiguous. Runs include the padding between rows, where the values are finite and
undefined and the weight is zero.
"""

from typing import NamedTuple

import numpy as np
from numba import float32

from voxbook.base.fast_math import exp2, log
from voxbook.base.jit import kernel

LOG2_E = np.float32(1.4426950408889634)


class Stencil(NamedTuple):
    """A `SelfSimilarity` as arrays. Offsets are `[z, y, x]`; in 2D `depth` is 0 and so is every z offset."""

    differences: np.ndarray
    gains: np.ndarray
    maps: np.ndarray
    shifts: np.ndarray
    radius: int
    side: np.float32
    margin: int
    depth: int


class Template(NamedTuple):
    """What is precomputed of the fixed image: flat volumes, and `(channels, voxels)` descriptors."""

    image: np.ndarray
    descriptors: np.ndarray
    inverse: np.ndarray  # 1 / (V + ε)
    weight: np.ndarray


class _Layout(NamedTuple):
    """Where a tile with its margin lies in the volumes, and its strides in a buffer of its own."""

    first: int
    stride: int
    slices: int
    plane: int
    width: int


@kernel
def _compute_layout(shape: tuple[int, int, int], stencil: Stencil, tile: np.ndarray) -> _Layout:
    _, height, width = shape
    first = ((tile[0] - stencil.margin * stencil.depth) * height + tile[2] - stencil.margin) * width
    slices, rows = tile[1] - tile[0] + 2 * stencil.margin * stencil.depth, tile[3] - tile[2] + 2 * stencil.margin
    return _Layout(first, height * width, slices, rows * width, width)


@kernel
def _get_neighbour_offset(stencil: Stencil, j: int, tile: _Layout) -> int:
    return stencil.differences[j, 0] * tile.stride + stencil.differences[j, 1] * tile.width + stencil.differences[j, 2]


@kernel
def _apply_three_taps(source: np.ndarray, step: int, side: float, target: np.ndarray) -> None:
    middle, high, centre = source[step:], source[2 * step :], float32(1) - side - side
    for i in range(len(target)):
        target[i] = side * (source[i] + high[i]) + centre * middle[i]


@kernel
def _compute_patch_mean(
    source: np.ndarray, target: np.ndarray, count: int, stencil: Stencil, tile: _Layout
) -> np.ndarray:
    """Filter back and forth between two buffers, and return the last written. The result moves down by the radius."""
    for step in (tile.plane * stencil.depth, tile.width, 1):
        for _ in range(stencil.radius if step else 0):
            count -= 2 * step
            _apply_three_taps(source, step, stencil.side, target[:count])
            source, target = target, source
    return source


@kernel
def _compute_distance_maps(
    image: np.ndarray, stencil: Stencil, tile: _Layout, maps: np.ndarray, buffer: np.ndarray
) -> None:
    """Fill `maps[j]` with `E_j` over a tile and its margin."""
    odd = stencil.radius * (2 + stencil.depth) % 2
    for j in range(len(maps)):
        source, target = (buffer, maps[j]) if odd else (maps[j], buffer)
        gain, step = stencil.gains[j], _get_neighbour_offset(stencil, j, tile)
        for z in range(tile.slices):
            at = tile.first + z * tile.stride
            values, next_values, squares = image[at:], image[at + step :], source[z * tile.plane :]
            for i in range(min(tile.plane, len(next_values))):
                difference = next_values[i] - values[i]
                squares[i] = gain * difference * difference
        _compute_patch_mean(source, target, tile.slices * tile.plane, stencil, tile)


@kernel
def _backpropagate_maps(
    image: np.ndarray, stencil: Stencil, tile: _Layout, maps: np.ndarray, buffer: np.ndarray, out: np.ndarray
) -> None:
    """The transpose of `_compute_distance_maps`' derivative: add `Σ_j maps[j] · ∂E_j/∂image` to `out`, and clear the
    maps.

    The maps start after `_get_leading_zero_count` zeros, which makes the same filter its own transpose.
    """
    for j in range(len(maps)):
        smoothed = _compute_patch_mean(
            maps[j], buffer, _get_leading_zero_count(stencil, tile) + tile.slices * tile.plane, stencil, tile
        )
        gain, step = float32(2) * stencil.gains[j], _get_neighbour_offset(stencil, j, tile)
        for z in range(tile.slices):
            at = tile.first + z * tile.stride
            values, next_values, intensity_gradient = image[at:], image[at + step :], smoothed[z * tile.plane :]
            near, far, count = out[at:], out[at + step :], min(tile.plane, len(next_values))
            for i in range(count):
                intensity_gradient[i] *= gain * (next_values[i] - values[i])
                near[i] -= intensity_gradient[i]
            for i in range(count):
                far[i] += intensity_gradient[i]
        maps[j] = 0


@kernel
def _get_leading_zero_count(stencil: Stencil, tile: _Layout) -> int:
    return 2 * stencil.radius * (tile.plane * stencil.depth + tile.width + 1)


@kernel
def _get_channel(maps: np.ndarray, stencil: Stencil, channel: int, tile: _Layout, start: int) -> np.ndarray:
    """A channel's run in its distance map. `start` is the run's offset in the tile's buffer if there were no margin."""
    reach, shift = stencil.margin - stencil.radius, stencil.shifts[channel]
    offset = (reach * stencil.depth + shift[0]) * tile.plane + (reach + shift[1]) * tile.width + shift[2]
    return maps[stencil.maps[channel], start + offset - stencil.radius :]


@kernel
def _compute_inverse_variance(
    maps: np.ndarray, stencil: Stencil, tile: _Layout, start: int, epsilon: float, out: np.ndarray
) -> None:
    """`1 / (V + ε)` along a run."""
    out[:] = 0
    for channel in range(len(stencil.maps)):
        distance = _get_channel(maps, stencil, channel, tile, start)
        for i in range(len(out)):
            out[i] += distance[i]
    fraction = float32(1 / len(stencil.maps))
    for i in range(len(out)):
        out[i] = float32(1) / (out[i] * fraction + epsilon)


@kernel
def describe(
    worker: int,
    workers: int,
    image: np.ndarray,
    stencil: Stencil,
    epsilon: float,
    tiles: np.ndarray,
    scratch: np.ndarray,
    out: np.ndarray,
    out_inverse: np.ndarray,
) -> None:
    """Fill `out (channels, voxels)` with descriptors, and `out_inverse` with `1 / (V + ε)`."""
    buffer, maps, x = scratch[worker, 0, 0], scratch[worker, 1], stencil.margin
    for index in range(worker, len(tiles), workers):
        first_z, end_z, first_y, end_y = tiles[index, 0], tiles[index, 1], tiles[index, 2], tiles[index, 3]
        tile = _compute_layout(image.shape, stencil, tiles[index])
        _compute_distance_maps(image.ravel(), stencil, tile, maps, buffer)
        run = (end_y - first_y) * tile.width - 2 * x
        for z in range(first_z, end_z):
            at, start = z * tile.stride + first_y * tile.width + x, (z - first_z) * tile.plane + x
            inverse = out_inverse[at : at + run]
            _compute_inverse_variance(maps, stencil, tile, start, epsilon, inverse)
            for channel in range(len(out)):
                distance, target = _get_channel(maps, stencil, channel, tile, start), out[channel, at:]
                for i in range(run):
                    target[i] = exp2(-LOG2_E * (distance[i] + epsilon) * inverse[i])


@kernel
def _accumulate_residuals(
    distance: np.ndarray, inverse: np.ndarray, epsilon: float, fixed: np.ndarray, products: np.ndarray, sums: np.ndarray
) -> None:
    """For one channel along a run: store `r d` for each image, and add `r²` and each image's `-r d ln d` to `sums`."""
    squares, of_fixed, of_moving = sums[0], sums[1], sums[2]
    with_fixed, with_moving = products[0], products[1]
    for i in range(len(inverse)):
        exponent = (distance[i] + epsilon) * inverse[i]
        moving = exp2(-LOG2_E * exponent)
        residual = moving - fixed[i]
        squares[i] += residual * residual
        with_fixed[i], with_moving[i] = residual * fixed[i], residual * moving
        of_moving[i] += residual * moving * exponent
    for i in range(len(inverse)):
        of_fixed[i] -= with_fixed[i] * log(fixed[i])


@kernel
def compute_robust_weights(
    squares: np.ndarray,
    fixed_weight: np.ndarray,
    moving_weight: np.ndarray,
    squared_width: float,
    huber: bool,
    out: np.ndarray,
) -> tuple[float, float]:
    """`Loss` along a run: store `w ω`, and return `Σ w` and `Σ w ρ`."""
    one, weight, cost = float32(1), float32(0), float32(0)
    for i in range(len(out)):
        out[i] = fixed_weight[i] * moving_weight[i]
        weight += out[i]
    if huber:
        for i in range(len(out)):
            relative = squares[i] / squared_width
            excess = np.sqrt(max(relative, one))
            cost += out[i] * (min(relative, one) + float32(2) * (excess - one))
            out[i] /= excess
    else:
        for i in range(len(out)):
            denominator = one + squares[i] / squared_width
            cost += out[i] * log(denominator)
            out[i] /= denominator
    return weight, cost * squared_width / 2


@kernel
def compare(
    worker: int,
    workers: int,
    warped: np.ndarray,
    stencil: Stencil,
    epsilon: float,
    bands: np.ndarray,
    scratch: np.ndarray,
    fixed: Template,
    overlap: np.ndarray,
    squared_width: float,
    huber: bool,
    intensity_gradients: np.ndarray,
    totals: np.ndarray,
) -> None:
    """Add `Σ_k w ω r_k ∂d_k/∂I` to `intensity_gradients (2, voxels)`, for the fixed and the warped image, and each
    band's weight and cost to `totals (bands, 2)`.

    A band is the tiles of the same rows. It writes to its margin too, so bands given together must not be neighbours.
    """
    buffer, maps, pad, channels = scratch[worker, 0, 0], scratch[worker, 1], stencil.margin + 1, len(stencil.maps)
    images = (fixed.image, warped.ravel())
    for band in range(worker, len(bands), workers):
        first_y, end_y = bands[band, 0, 2], bands[band, 0, 3]
        run = (end_y - first_y) * warped.shape[2] - 2 * pad
        products, sums = np.empty((channels, 2, run), np.float32), np.empty((3, run), np.float32)
        inverse, robust, squares = np.empty(run, np.float32), np.empty(run, np.float32), sums[0]
        for index in range(bands.shape[1]):
            first_z, tile = bands[band, index, 0], _compute_layout(warped.shape, stencil, bands[band, index])
            _compute_distance_maps(images[1], stencil, tile, maps, buffer)
            for z in range(first_z, bands[band, index, 1]):
                at, start = z * tile.stride + first_y * tile.width + pad, (z - first_z) * tile.plane + pad
                _compute_inverse_variance(maps, stencil, tile, start, epsilon, inverse)
                sums[:] = 0
                for channel in range(channels):
                    distance = _get_channel(maps, stencil, channel, tile, start)
                    _accumulate_residuals(
                        distance, inverse, epsilon, fixed.descriptors[channel, at:], products[channel], sums
                    )
                weight, cost = compute_robust_weights(
                    squares, fixed.weight[at:], overlap[at:], squared_width, huber, robust
                )
                totals[band, 0] += weight
                totals[band, 1] += cost
                for side in range(2):
                    scale, shared = inverse if side else fixed.inverse[at:], sums[1 + side]
                    fraction = float32(1 / channels)
                    for channel in range(channels):
                        target = _get_channel(
                            scratch[worker, 2 + side],
                            stencil,
                            channel,
                            tile,
                            start + _get_leading_zero_count(stencil, tile),
                        )
                        own = products[channel, side]
                        for i in range(run):
                            target[i] += robust[i] * scale[i] * (fraction * shared[i] - own[i])
            for side in range(2):
                _backpropagate_maps(
                    images[side], stencil, tile, scratch[worker, 2 + side], buffer, intensity_gradients[side]
                )


@kernel
def splat_gradients(
    worker: int,
    workers: int,
    fixed: np.ndarray,
    warped: np.ndarray,
    intensity_gradients: np.ndarray,
    factors: np.ndarray,
    splat_matrix: np.ndarray,
    out: np.ndarray,
) -> None:
    """`out[axis, z] = splat_matrix @ Σ_image factor · ∂cost/∂image · ∂image/∂axis`, for `(cells, Y)` splat_matrix.

    Clears `intensity_gradients`.
    """
    slices, height, width = warped.shape
    depth, images = int(slices > 1), (fixed, warped.ravel())
    steps, cell_gradient = (1, width, height * width), np.empty(width, np.float32)
    for z in range(depth + worker, slices - depth, workers):
        for y in range(1, height - 1):
            at = (z * height + y) * width
            for axis in range(len(out)):
                cell_gradient[:] = 0
                for side in range(2):
                    intensity_gradient, half = intensity_gradients[side, at:], float32(0.5) * factors[side]
                    next_values, previous_values = images[side][at + steps[axis] :], images[side][at - steps[axis] :]
                    for x in range(width):
                        cell_gradient[x] += half * intensity_gradient[x] * (next_values[x] - previous_values[x])
                for cell in range(len(splat_matrix)):
                    coefficient = splat_matrix[cell, y]
                    if coefficient != 0:
                        for x in range(width):
                            out[axis, z, cell, x] += coefficient * cell_gradient[x]
        intensity_gradients[:, z * height * width : (z + 1) * height * width] = 0


@kernel
def _subtract(a: np.ndarray, b: np.ndarray, out: np.ndarray) -> None:
    for i in range(len(out)):
        out[i] = a[i] - b[i]


@kernel
def _add_product(a: np.ndarray, b: np.ndarray, out: np.ndarray) -> None:
    for i in range(len(out)):
        out[i] += a[i] * b[i]


@kernel
def pool_hessians(
    worker: int, workers: int, fixed: Template, overlap: np.ndarray, pad: int, rows: int, out: np.ndarray
) -> None:
    """`Σ w Σ_k ∇d_k ∇d_kᵀ` per cell of `rows` rows: `out (6, Z, cells, X)`, ordered xx, xy, xz, yy, yz, zz."""
    slices, height, width = overlap.shape
    depth, flat = int(slices > 1), overlap.ravel()
    plane = height * width * depth
    derivatives, sums = np.empty((3, rows * width), np.float32), np.empty((6, rows * width), np.float32)
    for z in range(pad * depth + worker, slices - pad * depth, workers):
        for cell in range(out.shape[2]):
            count = min(rows, height - 2 * pad - cell * rows)
            at, run = (z * height + pad + cell * rows) * width, count * width
            sums[:] = 0
            for index in range(len(fixed.descriptors)):
                channel = fixed.descriptors[index]
                for axis, step in enumerate((1, width, plane)):
                    _subtract(channel[at + step :], channel[at - step :], derivatives[axis, :run])
                for entry, (a, b) in enumerate(((0, 0), (0, 1), (0, 2), (1, 1), (1, 2), (2, 2))):
                    _add_product(derivatives[a], derivatives[b], sums[entry, :run])
            for entry in range(6):
                for y in range(count):
                    fixed_weight, moving_weight = fixed.weight[at + y * width :], flat[at + y * width :]
                    values = sums[entry, y * width :]
                    for x in range(width):
                        out[entry, z, cell, x] += float32(0.25) * fixed_weight[x] * moving_weight[x] * values[x]
