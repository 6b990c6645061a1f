"""Helpers shared by the benchmarks."""

import argparse
import re
import sys
import time
from collections.abc import Callable, Sequence
from pathlib import Path

import pandas as pd

from voxbook.evaluation.stored import StoredTable
from voxbook.io.samples import find_sample_directory

FIXTURES = Path(__file__).parent.parent / "fixtures"
RESULTS = Path(__file__).parent / "results"


def require_samples() -> Path:
    return find_sample_directory() or sys.exit("There is no sample data: see docs/measurements.md")


def time_call[T](function: Callable[..., T], *arguments, **options) -> tuple[T, float]:
    start_time = time.perf_counter()
    return function(*arguments, **options), time.perf_counter() - start_time


def measure_warm_seconds(call: Callable[[], object], repeat_below: float) -> float:
    """The minimum time of two calls after a warm-up, or the warm-up's own time if it takes `repeat_below` seconds."""
    seconds = time_call(call)[1]
    return min(time_call(call)[1] for _ in range(2)) if seconds < repeat_below else seconds


def parse_peak_gigabytes(status: str) -> float:
    """The peak resident memory in the text of Linux's `/proc/self/status`."""
    return int(re.findall(r"VmHWM:\s*(\d+)", status)[0]) / 1e6


def parse_subsets(description: str, flags: Sequence[str] = (), **choices: list[str]) -> argparse.Namespace:
    """Parse one option per keyword, which selects a subset of its values and defaults to all."""
    parser = argparse.ArgumentParser(description=description)
    for name in flags:
        parser.add_argument(f"--{name}", action="store_true")
    for name, values in choices.items():
        parser.add_argument(f"--{name}", nargs="+", choices=values, default=values)
    return parser.parse_args()


def record_result(name: str, row: dict, script: str | None = None) -> None:
    """Print `row` and store it, replacing any row with the same case and method."""
    print(
        ", ".join(f"{key} {value:.3g}" if isinstance(value, float) else str(value) for key, value in row.items()),
        flush=True,
    )
    path = RESULTS / f"{name}.json"
    stored = StoredTable.load(path)
    rows = [] if stored is None else stored.rows.to_dict("records")
    table = pd.DataFrame({(entry["case"], entry["method"]): entry for entry in [*rows, row]}.values())
    StoredTable(table, None, f"python benchmarks/{script or name}.py").save(path)
