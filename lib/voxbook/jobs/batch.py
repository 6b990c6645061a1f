"""Registering every pair of a table, resumably."""

from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from voxbook.base.atomic import AnyPath, lock_directory, refuse_to_overwrite
from voxbook.base.errors import InputError, InputWarning, collect_warnings
from voxbook.base.extras import require_extra
from voxbook.base.memory import PROCESS_BYTES, get_memory_limit
from voxbook.jobs import cluster
from voxbook.jobs.cohort import PAGE, SUMMARY, Row, migrate_directories, read_cohort
from voxbook.jobs.pair import Job, Record, Settings
from voxbook.jobs.summary import Outcome, refuse_foreign_summary, save_summary

with require_extra("batch"):
    from distributed import KilledWorker


def run_batch(
    table: AnyPath,
    folder: AnyPath,
    *,
    workers: int | None = None,
    threads: int | None = None,
    scheduler: Any = None,
    security: Any = None,
    allow_unencrypted: bool = False,
    progress: Callable[[str], None] | None = None,
    **settings: Any,
) -> list[Outcome]:
    """Register each pair of a table into its own subdirectory of `folder`, and write `summary.csv` and `index.html`.

    A pair is skipped if it has a complete result from the same voxels and settings.

    Args:
        workers, threads: Local processes, and threads for each pair. By default they fill the available CPUs. `workers`
            is capped so that the largest pair fits in memory once per worker.
        scheduler: The address of a Dask scheduler, or a cluster object, in place of local processes. Its workers need
            voxbook, and must see the files under the same paths.
        security: A `distributed.Security` for a `tls://` address.
        allow_unencrypted: Whether to accept a scheduler that has neither TLS nor a loopback address.
        progress: Called with a line of text as each pair ends.
        settings: `model`, `stiffness`, `knot_spacing`, `fill`, `matrix` and `report`, as the command has them.

    Returns:
        Each pair's outcome, in the table's order.
    """
    table, directory, report = Path(table), Path(folder), progress or (lambda _: None)
    cluster.check_cluster_options(workers, threads, scheduler)
    rows = read_cohort(table, directory, Settings(**settings))
    jobs, outcomes = [row.job for row in rows], dict[int, Outcome]()
    refuse_to_overwrite(
        [directory / SUMMARY, directory / PAGE, *(job.directory / name for job in jobs for name in job.output_names)],
        [table, *(path for job in jobs for path in job.paths.values())],
    )
    with lock_directory(directory):
        refuse_foreign_summary(directory)
        if scheduler is None:
            workers, threads = _allocate_workers(jobs, workers, threads)
            report(f"{len(rows)} pairs; workers: {workers}, threads each: {threads}")
            connection: Any = cluster.start_local_client(workers)
        else:
            connection = cluster.connect_remote_client(scheduler, security, allow_unencrypted)
            report(f"{len(rows)} pairs; workers at the scheduler so far: {len(connection.nthreads())}")
        with connection as client:
            migrate_directories(rows)
            for index, result in cluster.run_tasks(client, partial(_run_job, thread_count=threads or 1), jobs):
                outcomes[index] = _build_outcome(rows[index], result)
                report(f"[{len(outcomes)}/{len(rows)}] {outcomes[index]}")
        save_summary(ordered := [outcomes[index] for index in range(len(rows))], directory)
    return ordered


def _allocate_workers(jobs: list[Job], workers: int | None, threads: int | None) -> tuple[int, int]:
    allocation = cluster.allocate_cpus(len(jobs), workers, threads, PROCESS_BYTES)
    if allocation[0] == 1:  # no header need be read
        return allocation
    estimates = [size for size in map(Job.estimate_memory, jobs) if size <= get_memory_limit()]  # others are refused
    return cluster.allocate_cpus(len(jobs), workers, threads, max(estimates, default=PROCESS_BYTES))


def _run_job(job: Job, thread_count: int) -> tuple[Record, bool, tuple[str, ...]]:
    """The record, whether it was reused, and any warnings about the inputs."""
    cluster.set_thread_count(thread_count)
    for name in "fixed", "moving":
        if job.paths[name] is None:
            raise InputError(f"its {name} cell is empty")
    with collect_warnings() as collected:
        return *job.resume(), tuple(message for category, message in collected if category is InputWarning)


def _build_outcome(row: Row, result: Any) -> Outcome:
    if not isinstance(result, Exception):
        record, is_reused, messages = result
        return Outcome(row, record, is_reused, warnings=messages)
    with suppress(InputError, OSError):  # locked or read-only
        row.job.mark_outdated()
    if isinstance(result, KilledWorker):
        return Outcome(row, error="its worker died each time, perhaps for lack of memory")
    message = str(result) if isinstance(result, InputError | OSError) else repr(result)
    return Outcome(row, error=message)
