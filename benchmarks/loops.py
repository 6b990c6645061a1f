"""Loop closure error of T1 → T2 → FLAIR → T1 on clinical scans, with each pair registered independently.

Each moving header is first rotated by 10° and shifted by 10 mm. The error is measured over the T1's head, within all
three fields of view. `furthest leg` is the maximum distance from the published transform.
"""

from itertools import pairwise

import numpy as np
import torch

import voxbook
from common import parse_subsets, record_result, require_samples
from peers import run_method
from voxbook.evaluation.clinical import load_clinical_case
from voxbook.evaluation.metrics import compute_rms_norm
from voxbook.geometry.grid import map_points
from voxbook.io.transforms import as_transform

_MARGIN = 4.0  # mm inside each field of view; a peer's displacement field ends at its border


def measure_loop_closure(scans, method, model):
    t1 = voxbook.load_image(scans[0])
    foreground = t1.data.float() > 0.2 * np.percentile(t1.numpy(), 99)
    start = t1.grid.points()[foreground][::23]
    points, expected, inside, distances = start, start, torch.ones(len(start), dtype=torch.bool), []
    for seed, (fixed, moving) in enumerate(pairwise([*scans, scans[0]]), 500):
        case = load_clinical_case(fixed, moving, seed)
        grid = case.fixed.grid
        index = map_points(grid.to_index, expected)
        depth = torch.minimum(index, index.new_tensor(grid.size - 1) - index) * index.new_tensor(grid.spacing)
        inside &= (depth > _MARGIN).all(-1)
        transform = as_transform(run_method(method, case.fixed, case.moving, model)[0])
        to_original = voxbook.load_image(moving).grid.to_world @ case.moving.grid.to_index
        points, expected = map_points(to_original, transform(points)), map_points(to_original, case.reference(expected))
        distances.append(case.compute_distance(transform))
    return {"loop": compute_rms_norm((points - start)[inside]), "furthest leg": max(distances)}


def main():
    options = parse_subsets(__doc__, methods=["voxbook", "elastix"], models=["rigid", "bspline"])
    for t1 in sorted(require_samples().glob("ms/*/study?_T1W.nii.gz")):
        scans = [t1.with_name(t1.name.replace("T1W", contrast)) for contrast in ("T1W", "T2W", "FLAIR")]
        for model in options.models:
            for method in options.methods:
                name = f"{t1.parent.name} {t1.name.split('_')[0]}, {model}"
                record_result("loops", {"case": name, "method": method} | measure_loop_closure(scans, method, model))


if __name__ == "__main__":
    main()
