"""Refusing a file that is too large, before its voxels take any memory."""

from collections.abc import Sequence
from math import prod

import numpy as np

from voxbook.base.errors import InputError
from voxbook.base.memory import check_memory

MAX_VOXELS = 2**31  # in one file: four times a whole-body CT, and twice a large diffusion series
DAMAGED = "it is damaged or truncated"


def check_size(size: Sequence[int]) -> None:
    size_text = " × ".join(map(str, size))
    if min(size, default=0) < 1:
        raise InputError(f"its header gives an impossible size, {size_text}")
    if prod(map(int, size)) > MAX_VOXELS:
        raise InputError(
            f"its header declares {size_text} voxels, over the limit of {MAX_VOXELS:,}: crop or downsample it"
        )


def check_read_memory(shape: Sequence[int], dtype: np.dtype) -> None:
    """The voxels must fit together with one copy, which decompression, scaling or transposition makes."""
    check_memory(2 * prod(map(int, shape)) * dtype.itemsize, "reading it")
