"""Tune the SimpleITK oracle by coordinate descent, on seeds and slices that the gate does not use.

The score is the geometric mean of the displacement RMSE. Needs VOXBOOK_DATA.
"""

from dataclasses import replace

import numpy as np
from scipy.stats import gmean

from common import require_samples
from voxbook.evaluation.fixtures import create_phantom_case, load_brainweb
from voxbook.evaluation.oracle import DEFAULT_SETTINGS, run_oracle
from voxbook.evaluation.planted import Recipe, plant_deformation

SEARCH_SPACE = {
    "knot_spacing": (16.0, 21.0, 32.0, 42.0),
    "mesh_scales": ((1, 1, 1), (1, 2, 2), (1, 2, 4)),
    "iterations": (10, 30, 80),
    "bins": (24, 32, 64),
    "smoothing": (0.0, 0.6, 1.0),
    "first_step": (1.0, 3.0),
    "sampling": (0.1, 0.25, 0.5),
}
SCENARIOS = ({"degrees": 15, "shift": 5}, {"bend": 6}, {"bend": 6, "bias": 0.4})


def main() -> None:
    cases = [create_phantom_case(Recipe(200 + i, noise=0.02, **scenario)) for i, scenario in enumerate(SCENARIOS)]
    cases += [
        plant_deformation(*load_brainweb(require_samples(), 75 + 12 * i), Recipe(210 + i, noise=0.02, **scenario))
        for i, scenario in enumerate(SCENARIOS)
    ]
    scores, best = {}, DEFAULT_SETTINGS
    for name, values in SEARCH_SPACE.items():
        for settings in (replace(best, **{name: value}) for value in values):
            if settings not in scores:
                errors = [
                    case.compute_displacement_error(run_oracle(case.fixed, case.moving, settings)) for case in cases
                ]
                scores[settings] = gmean(errors)
                print(f"{scores[settings]:.3f}", np.round(errors, 2), settings, flush=True)
        best = min(scores, key=scores.get)
    print("best:", best)


if __name__ == "__main__":
    main()
