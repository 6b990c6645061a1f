"""Register every pair of a table. Run it again to resume, or to rerun modified pairs."""

import argparse
from collections import Counter
from pathlib import Path

import voxbook
from voxbook.cli.console import Progress, report_failure
from voxbook.cli.options import add_scheduler_arguments, add_settings_arguments, get_scheduler_options, get_settings


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "table",
        type=Path,
        metavar="PAIRS.csv",
        help="columns: fixed, moving; optional: id, model, fixed_mask, moving_mask, initial. Paths are relative to it",
    )
    parser.add_argument("-o", "--output", type=Path, required=True, metavar="DIR", help="gets a directory per pair")
    parser.add_argument("--workers", type=int, metavar="N", help="local processes; default: one per CPU")
    parser.add_argument("--threads", type=int, metavar="N", help="for each pair; default: the remaining CPUs")
    add_scheduler_arguments(parser)
    add_settings_arguments(parser)


def run(options: argparse.Namespace) -> int:
    from voxbook.jobs.cohort import PAGE

    cluster = {"workers": options.workers, "threads": options.threads, **get_scheduler_options(options)}
    outcomes = voxbook.run_batch(options.table, options.output, progress=Progress(), **cluster, **get_settings(options))
    print(options.output / PAGE)
    counts = Counter(outcome.status for outcome in outcomes)
    return 0 if set(counts) == {"ok"} else report_failure(", ".join(f"{n} {status}" for status, n in counts.items()))
