"""The relative error of the gradient at the default settings, on 100 small phantom pairs, of which half are rigid."""

import numpy as np

from common import record_result
from voxbook import Grid
from voxbook.evaluation.fixtures import create_phantom_case
from voxbook.evaluation.gradients import compute_default_gradient_error
from voxbook.evaluation.planted import Recipe

_GRID, _SEEDS = Grid.of((80, 72), 2.8), range(5000, 5100)


def main():
    errors = {"rigid": [], "deformed": []}
    for seed in _SEEDS:
        kind, bend = ("deformed", 6) if seed % 2 else ("rigid", 0)
        case = create_phantom_case(Recipe(seed=seed, degrees=8, shift=6, bend=bend, noise=0.02), _GRID)
        errors[kind].append(compute_default_gradient_error(case.fixed, case.moving, "bspline"))
    for kind, values in errors.items():
        row = {"case": kind, "method": "voxbook", "median": float(np.median(values)), "maximum": max(values)}
        record_result("gradients", row | {"over 1%": sum(value > 0.01 for value in values)})


if __name__ == "__main__":
    main()
