"""How every numba kernel is compiled and launched."""

import os
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from functools import cache
from threading import Lock
from typing import Any

import numba

_FAST_MATH = {"nsz", "arcp", "contract", "afn", "reassoc"}  # all flags but those that rule out NaN and infinity
_MIN_VOXELS_PER_THREAD = 50_000  # below this, waking a thread costs more than it saves
_reserved_threads, _settings_lock = ContextVar("reserved_threads", default=0), Lock()


def kernel(function: Callable[..., Any]) -> Any:
    """Compile on first use. numba caches the code beside the source or, if that is read-only, in the user's cache."""
    compiled = numba.njit(function, nogil=True, fastmath=_FAST_MATH, error_model="numpy", no_cfunc_wrapper=True)
    with suppress(RuntimeError):  # neither directory is writable, so each process compiles
        compiled.enable_caching()
    return compiled


def choose_thread_count(voxel_count: int) -> int:
    """Return at most torch's thread count, so that one setting governs both torch and the kernels."""
    import torch  # it takes a second to load, and not every caller of a kernel needs it

    return max(1, min(_reserved_threads.get() or torch.get_num_threads(), voxel_count // _MIN_VOXELS_PER_THREAD))


@contextmanager
def reserve_threads() -> Iterator[None]:
    """Give torch's threads to the kernels, and run torch itself on the calling thread alone.

    After each parallel operation, torch's OpenMP threads spin for milliseconds on the cores that a kernel needs next.
    """
    import torch

    with _settings_lock:
        thread_count = torch.get_num_threads()
        torch.set_num_threads(1)
        # That call also set the default of future threads, which a call from another thread restores.
        _get_pool(os.getpid()).submit(torch.set_num_threads, thread_count).result()
    token = _reserved_threads.set(_reserved_threads.get() or thread_count)
    try:
        yield
    finally:
        _reserved_threads.reset(token)
        torch.set_num_threads(thread_count)


@cache
def _get_pool(process_id: int) -> ThreadPoolExecutor:
    """One per process, since a forked child has none of its parent's threads."""
    return ThreadPoolExecutor(thread_name_prefix="voxbook-kernel")


def launch_kernel(function: Callable[..., None], workers: int, *arguments: Any) -> None:
    """Call `function(worker, workers, *arguments)` once per thread. Each call selects its part of the work.

    Plain threads, unlike numba's `parallel=True`, are safe after a fork and under concurrent callers, and compile
    several times faster. A part that no thread has started in time runs on the calling thread.
    """
    others = [_get_pool(os.getpid()).submit(function, worker, workers, *arguments) for worker in range(1, workers)]
    function(0, workers, *arguments)
    for worker, other in enumerate(others, 1):
        if other.cancel():
            function(worker, workers, *arguments)
        else:
            other.result()
