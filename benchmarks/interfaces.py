"""Seconds for each command and function that uses a registration, on one small and one large held-out pair."""

import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

import voxbook
from common import measure_warm_seconds, record_result, require_samples, time_call
from real_anatomy import read_held_out_pairs

SETS = {"A head slice": "head-slices", "A 1 mm brain": "brains"}


def list_commands(paths: dict[str, Path]) -> list[list]:
    fixed, moving, transform = paths["fixed"], paths["moving"], "out/transform.h5"
    labels = "--fixed-labels", paths["fixed_labels"], "--moving-labels", paths["moving_labels"]
    return [
        ["register", fixed, moving, "-o", "out"],
        ["apply", moving, "-t", transform, "--like", fixed, "-o", "warped.nii.gz"],
        ["evaluate", transform, *labels],
        ["jacobian", transform, "--like", fixed, "-o", "jacobian.nii.gz"],
        ["points", transform, "points.csv", "--from", "fixed", "--frame", "lps", "-o", "mapped.csv"],
        ["export", transform, "--to", "ants", "--fixed", fixed, "--moving", moving, "-o", "ants"],
    ]


def list_functions(paths: dict[str, Path], directory: Path) -> dict:
    fixed, moving = (voxbook.load_image(paths[role]) for role in ("fixed", "moving"))
    result, grid = voxbook.register(fixed, moving), fixed.grid
    transform, labels = result.transform, {name: paths[name] for name in ("fixed_labels", "moving_labels")}
    return {
        "register": lambda: voxbook.register(fixed, moving),
        "load_image": lambda: voxbook.load_image(paths["fixed"]),
        "save_image": lambda: voxbook.save_image(result.warped, directory / "image.nii.gz"),
        "save_transform": lambda: voxbook.save_transform(transform, directory / "transform.h5"),
        "load_transform": lambda: voxbook.load_transform(directory / "transform.h5"),
        "resample": lambda: voxbook.resample(moving, transform, grid),
        "resample, inverse": lambda: voxbook.resample(fixed, transform.inverse(), moving.grid),
        "Transform.displacement": lambda: transform.displacement(grid),
        "Transform.jacobian": lambda: transform.jacobian(grid),
        "evaluate_transform": lambda: voxbook.evaluate_transform(transform, **labels),
        "save_report": lambda: voxbook.save_report(result, directory / "report.html"),
    }


def main():
    for size, name in SETS.items():
        paths = next(iter(read_held_out_pairs(require_samples() / "truth" / name).values()))
        with tempfile.TemporaryDirectory() as directory:
            for case, call in list_functions(paths, Path(directory)).items():
                seconds = measure_warm_seconds(call, repeat_below=1)
                record_result("interfaces", {"case": f"`{case}`", "method": size, "seconds": seconds})
            grid = voxbook.load_image(paths["fixed"]).grid
            points, header = grid.lattice(10).points().view(-1, grid.dim), ",".join("xyz"[: grid.dim])
            np.savetxt(Path(directory, "points.csv"), points, delimiter=",", header=header, comments="")
            for arguments in list_commands(paths):
                command = [sys.executable, "-m", "voxbook", *arguments]
                seconds = time_call(subprocess.run, command, cwd=directory, check=True, capture_output=True)[1]
                record_result("interfaces", {"case": f"`voxbook {arguments[0]}`", "method": size, "seconds": seconds})


if __name__ == "__main__":
    main()
