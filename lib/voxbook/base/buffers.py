"""Large float32 CPU tensors without the cost of fresh pages, which can exceed that of the arithmetic on them."""

import weakref
from collections import UserDict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from math import prod

import numpy as np
import torch
from torch import Tensor

_MIN_POOLED_SIZE = 2**15  # elements; the C allocator reuses smaller blocks itself
type _Pool = UserDict[int, list[np.ndarray]]  # free arrays by size; unlike a dict, it can have a weak reference
_free_arrays = ContextVar[_Pool | None]("free_arrays", default=None)


@contextmanager
def reuse_buffers() -> Iterator[None]:
    """Within this block, `allocate_empty` reuses the memory of its earlier tensors of that size that were freed."""
    token = _free_arrays.set(UserDict())
    try:
        yield
    finally:
        _free_arrays.reset(token)


def allocate_empty(*shape: int) -> Tensor:
    """NumPy requests huge pages, so even a first write is several times faster than into `torch.empty`."""
    pool, size = _free_arrays.get(), prod(shape)
    if pool is None or size < _MIN_POOLED_SIZE:
        return torch.from_numpy(np.empty(shape, np.float32))
    array = pool[size].pop() if pool.get(size) else np.empty(size, np.float32)
    view = array.reshape(shape)
    weakref.finalize(view, _release_array, weakref.ref(pool), array)
    return torch.from_numpy(view)


def _release_array(pool: weakref.ref[_Pool], array: np.ndarray) -> None:
    if (free_arrays := pool()) is not None:
        free_arrays.setdefault(array.size, []).append(array)


def allocate_zeros(shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> Tensor:
    is_numpy = device.type == "cpu" and dtype == torch.float32
    return allocate_empty(*shape).zero_() if is_numpy else torch.zeros(tuple(shape), dtype=dtype, device=device)
