"""voxbook and its peers on the same planted cases, files and threads: displacement RMSE in the head, and seconds."""

from datetime import datetime
from statistics import median

import torch

from cases import load_case_factories
from common import parse_subsets, record_result
from peers import METHODS, fit_true_affine, run_method

# Each group's recipes, model and methods.
GROUPS = {
    "3D": ("benchmark", "bspline", METHODS),
    "2D": ("brainweb-slice", "bspline", ["nothing", "voxbook", "elastix"]),
    "rigid": ("benchmark-rigid", "rigid", ["nothing", "voxbook", "elastix"]),
    "invented": ("benchmark-rigid", "bspline", ["voxbook"]),
}
_REPEATS = 2  # timed runs of voxbook after a warm-up; each peer runs once


def main():
    names = [name for recipes, *_ in GROUPS.values() for name in load_case_factories(recipes)]
    options = parse_subsets(__doc__, groups=list(GROUPS), methods=METHODS, cases=names)
    run_label = f"{datetime.now():%Y-%m-%d %H:%M}, {torch.get_num_threads()} threads"
    for group in options.groups:
        recipes, model, methods = GROUPS[group]
        for name, create_case in load_case_factories(recipes).items():
            if name not in options.cases:
                continue
            case = create_case()
            for method in (method for method in methods if method in options.methods):
                chosen_model = "auto" if (group, method) == ("3D", "voxbook") else model
                arguments = method, case.fixed, case.moving, chosen_model, fit_true_affine(case)
                transform, seconds = run_method(*arguments)
                if method == "voxbook":
                    seconds = median(run_method(*arguments)[1] for _ in range(_REPEATS))
                error = case.compute_displacement_error(transform)
                label = name + ", default model" * (group == "invented")
                row = {"group": group, "case": label, "method": method, "error": error, "seconds": seconds}
                record_result("planted", row | {"run": run_label})


if __name__ == "__main__":
    main()
