"""The numba kernel of `Adam`."""

import numpy as np
from numba import float32

from voxbook.base.jit import kernel


@kernel
def update_moments(
    worker: int, workers: int, gradient: np.ndarray, first: np.ndarray, second: np.ndarray, constants: np.ndarray
) -> None:
    """Update both moments in place, and replace `gradient` by the step. The arrays are flat."""
    first_rate, second_rate, scale, epsilon = constants
    for i in range(np.uintp(len(first) * worker // workers), np.uintp(len(first) * (worker + 1) // workers)):
        value = gradient[i]
        mean, square = first[i] + first_rate * (value - first[i]), second[i] + second_rate * (value * value - second[i])
        first[i], second[i], gradient[i] = mean, square, scale * mean / (float32(np.sqrt(square)) + epsilon)
