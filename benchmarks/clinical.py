"""`voxbook register` on every ordered pair of each patient's clinical scans, with a perturbed moving header.

Prints each pair's distance from the published alignment. Needs VOXBOOK_DATA. The reports stay in the output directory.
"""

import argparse
import contextlib
import io
from pathlib import Path

import numpy as np

import voxbook
from common import require_samples, time_call
from voxbook.cli.main import main as run_command
from voxbook.evaluation.clinical import list_clinical_pairs, load_clinical_case


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("output", type=Path)
    output_directory, distances = parser.parse_args().output, []
    for seed, (fixed, moving) in enumerate(list_clinical_pairs(require_samples())):
        name = "-".join([fixed.parent.name, *(path.name.removesuffix(".nii.gz") for path in (fixed, moving))])
        case, perturbed_path = load_clinical_case(fixed, moving, seed), output_directory / name / "moved.nii"
        voxbook.save_image(case.moving, perturbed_path)
        with contextlib.redirect_stderr(io.StringIO()), contextlib.redirect_stdout(io.StringIO()):
            status, seconds = time_call(
                run_command,
                ["register", str(fixed), str(perturbed_path), "-o", str(perturbed_path.parent), "--model", "bspline"],
            )
        distances.append(case.compute_distance(voxbook.load_transform(perturbed_path.parent / "transform.h5")))
        print(f"{name}: {distances[-1]:.2f} mm, {seconds:.1f} s, exit status {status}", flush=True)
    print(f"{len(distances)} pairs: median {np.median(distances):.2f} mm, worst {max(distances):.2f} mm")


if __name__ == "__main__":
    main()
