"""Dask clients, the allocation of CPUs, and running tasks so that one that kills its worker fails alone."""

import logging
import os
import signal
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import CancelledError
from contextlib import ExitStack, contextmanager, suppress
from ipaddress import ip_address
from itertools import islice
from multiprocessing import resource_tracker
from typing import Any
from unittest.mock import patch
from urllib.parse import urlsplit

from voxbook.base.errors import InputError
from voxbook.base.extras import require_extra
from voxbook.base.memory import get_memory_limit

with require_extra("batch"):
    import dask
    from dask.system import cpu_count  # respects the affinity mask and the container's quota
    from distributed import Client, KilledWorker, LocalCluster, Security, as_completed, get_worker

_MAX_SUBMITTED_TASKS = 1000
_MAX_RESUBMISSIONS = 3  # of one task, after cancellations
_RESUME_ADVICE = "run the same command again to resume"
_LOCAL_CONFIG = {
    "distributed.worker.multiprocessing-method": "spawn",
    "distributed.scheduler.allowed-failures": 0,  # `run_tasks` retries
    "distributed.scheduler.http.routes": [],
    "distributed.worker.http.routes": [],
    "distributed.worker.profile.enabled": False,
    "distributed.nanny.pre-spawn-environ.MALLOC_TRIM_THRESHOLD_": None,  # it makes every large array fault in afresh
}


def check_cluster_options(workers: int | None, threads: int | None, scheduler: Any) -> None:
    for name, count in ("workers", workers), ("threads", threads):
        if count is not None and count < 1:
            raise InputError(f"{name} must be at least 1, got {count}")
    if scheduler is not None and workers is not None:
        raise InputError("a scheduler has its own workers: leave out one of the two")


def allocate_cpus(task_count: int, workers: int | None, threads: int | None, task_bytes: int) -> tuple[int, int]:
    """Workers, and threads for each, that fit the CPUs and the memory. Workers take priority over threads."""
    cpus = cpu_count()
    workers = max(1, min(workers or cpus // (threads or 1), task_count, cpus, get_memory_limit() // task_bytes))
    return workers, min(threads or cpus, cpus // workers)


@contextmanager
def start_local_client(workers: int) -> Iterator[Client]:
    """Processes of one task each. They listen on loopback only, with keys, since other users can reach loopback too."""
    with ExitStack() as stack:
        stack.enter_context(dask.config.set(_LOCAL_CONFIG))
        stack.enter_context(patch.dict(os.environ))  # Dask sets its workers' variables in this process
        with _defer_signals(), _block_interrupts(), require_extra("batch"):
            cluster = LocalCluster(
                n_workers=workers,
                threads_per_worker=1,
                host="127.0.0.1",
                dashboard_address=None,
                scheduler_kwargs={"dashboard_address": "127.0.0.1:0", "dashboard": False},
                security=Security.temporary(),
                memory_limit=0,  # Dask would pause or kill the worker of a large pair, though memory is free
                silence_logs=logging.CRITICAL,
            )
            client = stack.enter_context(Client(stack.enter_context(cluster), set_as_default=False))
        yield client


@contextmanager
def _defer_signals() -> Iterator[None]:
    """Handle SIGINT and SIGTERM only after the block, since a partly started cluster prints tracebacks at exit.

    A signal mask is not enough: any other thread can receive the signal, and Python then raises in the main thread.
    """
    received: list[int] = []
    try:
        with ExitStack() as stack:
            for number in signal.SIGINT, signal.SIGTERM:
                if threading.current_thread() is threading.main_thread() and callable(signal.getsignal(number)):
                    original_handler = signal.signal(number, lambda number, _: received.append(number))
                    stack.callback(signal.signal, number, original_handler)
            yield
    finally:
        if received:
            signal.raise_signal(received[0])


@contextmanager
def _block_interrupts() -> Iterator[None]:
    """Ctrl-C signals every process in the group. Those started in this block inherit a mask that hides it from them."""
    if not hasattr(signal, "pthread_sigmask"):  # Windows
        yield
        return
    resource_tracker.ensure_running()  # starting it would change the mask
    original_mask = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGINT})
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, original_mask)


def connect_remote_client(scheduler: Any, security: Any = None, allow_unencrypted: bool = False) -> Client:
    """To an address or a cluster object. Tasks carry paths and run as code, so a network needs TLS by default."""
    address = getattr(scheduler, "scheduler_address", scheduler)
    if security is not None and isinstance(scheduler, str) and "://" not in scheduler:
        scheduler = address = f"tls://{scheduler}"
    if not (allow_unencrypted or is_confidential(str(address))):
        raise InputError(
            f"the scheduler at {address} is neither encrypted nor on loopback: use tls:// with --tls-ca-file, "
            "--tls-cert and --tls-key, or give --allow-unencrypted (in Python, security= or allow_unencrypted=True)"
        )
    try:
        return Client(scheduler, set_as_default=False, security=security)
    except (OSError, ValueError, TypeError, RuntimeError) as error:
        raise InputError(f"cannot reach the scheduler at {address}: {str(error).splitlines()[0]}") from None


def is_confidential(address: str) -> bool:
    """Whether a Dask address is encrypted, or never leaves this machine."""
    with suppress(ValueError):  # a malformed address, or a host name
        parts = urlsplit(address if "://" in address else f"tcp://{address}")
        if parts.scheme in ("tls", "wss", "inproc") or parts.hostname == "localhost":
            return True
        return ip_address(parts.hostname or "").is_loopback
    return False


def run_tasks(client: Client, function: Callable[..., Any], items: Sequence[Any]) -> Iterator[tuple[int, Any]]:
    """Yield the index of each item with `function(item)`, or with the exception that it raised, as tasks end.

    Dask blames a worker's death on every task that was assigned to it. So each of those is retried alone, and
    `KilledWorker` is the result only of an item that kills its worker then too.
    """
    # Adaptive clusters grow with the backlog. A local one needs none, and then a worker's death affects few tasks.
    is_local = isinstance(client.cluster, LocalCluster)
    backlog, killed_indices = max(1, 2 * len(client.cluster.workers)) if is_local else _MAX_SUBMITTED_TASKS, []
    for index, result in _run_with_backlog(client, function, enumerate(items), backlog):
        if isinstance(result, KilledWorker):
            killed_indices.append(index)
        else:
            yield index, result
    yield from _run_with_backlog(client, function, ((index, items[index]) for index in killed_indices), 1)


def _run_with_backlog(
    client: Client, function: Callable[..., Any], indexed_items: Iterator[tuple[int, Any]], backlog: int
) -> Iterator[tuple[int, Any]]:
    """Keep at most `backlog` tasks submitted. Dask cancels them all when it reconnects, so they are resubmitted."""
    tasks: dict[Any, tuple[int, Any]] = {}
    completed, cancellation_counts = as_completed(loop=client.loop), Counter[int]()

    def submit_tasks(pending: Iterable[tuple[int, Any]]) -> None:
        for index, item in pending:
            _wait_for_connection(client)
            tasks[future := client.submit(function, item, pure=False)] = index, item
            completed.add(future)

    submit_tasks(islice(indexed_items, backlog))
    for future in completed:
        index, item = tasks.pop(future)
        try:
            result = future.result()
        except CancelledError as error:
            cancellation_counts[index] += 1
            if cancellation_counts[index] > _MAX_RESUBMISSIONS:
                reason = getattr(error, "reason", "unknown")
                raise InputError(f"Dask cancelled a task repeatedly (reason: {reason}): {_RESUME_ADVICE}") from None
            submit_tasks([(index, item)])
            continue
        except Exception as error:
            _wait_for_connection(client)  # a lost scheduler is not the task's error
            result = error
        submit_tasks(islice(indexed_items, 1))
        yield index, result


def _wait_for_connection(client: Client) -> None:
    """Dask tries to reconnect for `distributed.comm.timeouts.connect`, and then closes the client."""
    while client.status == "connecting":
        time.sleep(0.05)
    if client.status != "running":
        raise InputError(f"the scheduler was lost: {_RESUME_ADVICE}")


def set_thread_count(thread_count: int | None) -> None:
    """In a task: use this task's fraction of its host's CPUs, or `thread_count` threads if that is fewer."""
    import torch

    if thread_count != 1:
        worker = get_worker()
        workers = worker.client.scheduler_info(n_workers=-1)["workers"].values()
        host_task_count = sum(other["nthreads"] for other in workers if other["host"] == worker.ip)
        fair_count = max(1, cpu_count() // max(host_task_count, worker.state.nthreads))
        thread_count = min(thread_count or fair_count, fair_count)
    torch.set_num_threads(thread_count)
