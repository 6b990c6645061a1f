"""The numba kernels of `LocalCorrelationTerm`, between which it filters. Volumes are `(Z, Y, X)`."""

import numpy as np
from numba import float32, uintp

from voxbook.base.jit import kernel
from voxbook.geometry.field_kernels import split_range


@kernel
def compute_products(worker: int, workers: int, fixed: np.ndarray, warped: np.ndarray, out: np.ndarray) -> None:
    """`out (3, slices, n)` receives W, W² and F W."""
    for z in split_range(len(fixed), worker, workers):
        for i in range(fixed.shape[1]):
            value = warped[z, i]
            out[0, z, i], out[1, z, i], out[2, z, i] = value, value * value, value * fixed[z, i]


@kernel
def compute_coefficients(
    worker: int,
    workers: int,
    means: np.ndarray,
    fixed_mean: np.ndarray,
    fixed_factor: np.ndarray,
    overlap: np.ndarray,
    epsilon: float,
    totals: np.ndarray,
) -> None:
    """Replace the window means of `compute_products` by p, q and `p mean F - q mean W`. Sum `w ρ²` per slice."""
    for z in split_range(len(overlap), worker, workers):
        total = float32(0)
        for i in range(overlap.shape[1]):
            mean = means[0, z, i]
            variance = max(means[1, z, i] - mean * mean, float32(0)) + epsilon
            slope = (means[2, z, i] - fixed_mean[z, i] * mean) / variance
            p = slope * fixed_factor[z, i] * overlap[z, i]
            means[0, z, i], means[1, z, i], means[2, z, i] = p, p * slope, p * (fixed_mean[z, i] - slope * mean)
            total += variance * p * slope
        totals[z] = total


@kernel
def apply_chain_rule(
    worker: int, workers: int, fixed: np.ndarray, warped: np.ndarray, matrix: np.ndarray, means: np.ndarray
) -> None:
    """Replace the window means of `compute_coefficients` by the gradient. `matrix` `(3, 3)` maps it to mm."""
    slices, height, width = fixed.shape
    rows = np.empty((3, width), np.float32)
    for line in split_range(slices * height, worker, workers):
        z, y = divmod(line, height)
        above, below, front, back = max(y - 1, 0), min(y + 1, height - 1), max(z - 1, 0), min(z + 1, slices - 1)
        for x in range(uintp(1), uintp(width - 1)):
            rows[0, x] = warped[z, y, x + uintp(1)] - warped[z, y, x - uintp(1)]
        rows[0, 0], rows[0, -1] = warped[z, y, 1] - warped[z, y, 0], warped[z, y, -1] - warped[z, y, -2]
        for x in range(width):
            derivative = means[2, z, y, x] - means[0, z, y, x] * fixed[z, y, x] + means[1, z, y, x] * warped[z, y, x]
            rows[0, x] *= derivative
            rows[1, x] = derivative * (warped[z, below, x] - warped[z, above, x])
            rows[2, x] = derivative * (warped[back, y, x] - warped[front, y, x])
        for component in range(3):
            a, b, c = matrix[component]
            for x in range(width):
                means[component, z, y, x] = a * rows[0, x] + b * rows[1, x] + c * rows[2, x]
