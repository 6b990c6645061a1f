"""Accuracy on real deformations, against labels and landmarks that no method sees.

Each subdirectory of the sample data's `truth` has a `pairs.csv`. Its first rows were used for tuning, and only the
others are run here. A peer's stored result is reused; delete its row to run it again. `--timing` instead runs voxbook
and greedy back to back on one pair per set. These files are not in the download: see docs/measurements.md.
"""

import csv
import subprocess
import sys
import warnings
from pathlib import Path

import voxbook
from common import RESULTS, parse_subsets, record_result, require_samples, time_call
from peers import run_method
from voxbook.evaluation.stored import StoredTable

PEERS = ["greedy, NCC", "ANTs", "elastix, 10 voxels", "NiftyReg, default", "ConvexAdam", "ANTs, CC"]
_MAX_TUNING_PAIRS = 8


def read_held_out_pairs(directory: Path) -> dict[str, dict[str, Path]]:
    """All but the first half of the rows, or the first 8 of a large set, by id."""
    with (directory / "pairs.csv").open(newline="") as table:
        rows = list(csv.DictReader(table))
    held_out = rows[min(len(rows) // 2, _MAX_TUNING_PAIRS) :]
    return {row.pop("id"): {key: directory / name for key, name in row.items()} for row in held_out}


def run_pair(method: str, fixed: voxbook.Image, moving: voxbook.Image):
    """Return the transform and the seconds. Peers get stained sections inverted, as they expect a dark background."""
    if method == "voxbook":
        result, seconds = time_call(voxbook.register, fixed, moving)
        return result.transform, seconds
    images = [
        voxbook.Image(255 - one.merge_channels().data, one.grid) if one.has_channels else one for one in (fixed, moving)
    ]
    affine = voxbook.register(*images, "affine").transform.to_sitk() if method == "ConvexAdam" else None
    return run_method(method, *images, affine=affine)


def measure_accuracy(directories: list[Path], method: str) -> None:
    table_name = "real_anatomy_peers" if method in PEERS else "real_anatomy"
    stored = StoredTable.load(RESULTS / f"{table_name}.json") if method in PEERS else None
    finished = set() if stored is None else set(stored.rows.query("method == @method")["case"])
    for directory in directories:
        for name, paths in read_held_out_pairs(directory).items():
            case, fixed = f"{directory.name}/{name}", voxbook.load_image(paths.pop("fixed"))
            if case in finished or (method == "ConvexAdam" and fixed.grid.dim == 2):
                continue
            try:
                transform, _ = run_pair(method, fixed, voxbook.load_image(paths.pop("moving")))
            except subprocess.CalledProcessError:
                print(f"{case}, {method} failed", file=sys.stderr)
                continue
            metrics = voxbook.evaluate_transform(transform, like=fixed, frame="lps", **paths)
            del metrics["metrics_per_label"]
            record_result(table_name, {"case": case, "method": method} | metrics, "real_anatomy")


def measure_speedup(directory: Path) -> None:
    paths = next(iter(read_held_out_pairs(directory).values()))
    images = [voxbook.load_image(paths[role]) for role in ("fixed", "moving")]
    seconds, greedy_seconds = (run_pair(method, *images)[1] for method in ("voxbook", PEERS[0]))
    row = {"case": directory.name, "method": "voxbook", "seconds": seconds, "speedup": greedy_seconds / seconds}
    record_result("real_anatomy_timing", row, "real_anatomy")


def main() -> None:
    warnings.simplefilter("ignore", voxbook.RegistrationFailedWarning)
    root = require_samples() / "truth"
    sets = sorted(path.parent.name for path in root.glob("*/pairs.csv"))
    options = parse_subsets(__doc__, ["timing"], sets=sets, methods=["nothing", "voxbook", *PEERS])
    directories = [root / name for name in options.sets]
    if options.timing:
        for directory in directories[0], *directories:  # the first run loads the kernels, and is replaced
            measure_speedup(directory)
    else:
        for method in options.methods:
            measure_accuracy(directories, method)


if __name__ == "__main__":
    main()
