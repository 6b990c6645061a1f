"""Connected components, neighbourhood offsets, and a thread pool for voxelwise work."""

from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from itertools import product
from typing import Any, Literal

import numba
import numpy as np

from voxbook.base.extras import require_extra

with require_extra("surfaces"):
    import cc3d

_MAX_THREAD_COUNT = 8  # each thread uses about 200 MB on a 320³ volume


def label_components(mask: np.ndarray, connectivity: Literal[6, 26]) -> tuple[np.ndarray, int]:
    """Return the component labels (from 1, and 0 outside `mask`) and the component count."""
    return cc3d.connected_components(np.ascontiguousarray(mask), connectivity=connectivity, return_N=True)


def list_cube_offsets(low: int, high: int) -> np.ndarray:
    """Return the `(n, 3)` integer offsets in `[low, high]³`, in raster order."""
    return np.array(list(product(range(low, high + 1), repeat=3)))


def map_in_threads(function: Callable[..., Any], *arguments: Iterable[Any]) -> list[Any]:
    with ThreadPoolExecutor(min(numba.config.NUMBA_NUM_THREADS, _MAX_THREAD_COUNT)) as pool:  # type: ignore[attr-defined]
        return list(pool.map(function, *arguments))
