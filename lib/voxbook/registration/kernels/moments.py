"""The numba kernel of `sum_block_moments`."""

import numpy as np

from voxbook.base.jit import kernel


@kernel
def add_row_moments(
    fixed: np.ndarray, moving: np.ndarray, weight: np.ndarray, blocks: np.ndarray, out: np.ndarray
) -> None:
    """Add each row of the descriptors `(channels, rows, X)` to `out[blocks[row]]`. A negative block omits the row."""
    channel_count, row_count, width = fixed.shape
    for row in range(row_count):
        block = blocks[row]
        if block < 0:
            continue
        for x in range(width):
            out[block, 0, x] += weight[row, x]
        for channel in range(channel_count):
            for x in range(width):
                a, b, w = fixed[channel, row, x], moving[channel, row, x], weight[row, x]
                out[block, 1, x] += w * a * a
                out[block, 2, x] += w * b * b
                out[block, 3, x] += w * a * b
            for x in range(width):
                out[block, 4 + channel, x] += weight[row, x] * fixed[channel, row, x]
            for x in range(width):
                out[block, 4 + channel_count + channel, x] += weight[row, x] * moving[channel, row, x]
