"""Four costs of an aligned 2D pair as functions of a translation."""

from itertools import product

import numpy as np
import torch
from torch import Tensor

from voxbook.base.extras import require_extra
from voxbook.evaluation.planted import Case
from voxbook.nn import mind
from voxbook.variants.information_metric import mutual_information

with require_extra("book"):
    import pandas as pd


def compute_cost_landscapes(case: Case, region: np.ndarray, reach: int) -> dict[str, np.ndarray]:
    """Each cost `[y, x]` over the mask `region`, for integer shifts up to ±`reach` pixels. Lower is better."""
    rows, columns = torch.from_numpy(region).nonzero().T
    images = torch.stack([case.fixed.data, case.moving.data])[:, None]
    fixed, moving = torch.cat([images, mind(images, descriptor="mind")], 1)
    reference = fixed[:, rows, columns]

    def compute_costs(shifted: Tensor) -> list[float]:
        return [
            float((reference[0] - shifted[0]).square().mean()),
            -float(torch.corrcoef(torch.stack([reference[0], shifted[0]]))[0, 1]),
            -float(mutual_information(reference[0], shifted[0])),
            float((reference[1:] - shifted[1:]).square().mean()),
        ]

    shifts = range(-reach, reach + 1)
    table = np.array([compute_costs(moving[:, rows + y, columns + x]) for y, x in product(shifts, repeat=2)])
    return dict(zip(("SSD", "NCC", "MI", "MIND"), table.T.reshape(4, len(shifts), -1), strict=True))


def locate_minimum(cost: np.ndarray) -> np.ndarray:
    """The `(y, x)` offset in pixels of a square landscape's minimum from its centre."""
    return np.subtract(divmod(cost.argmin(), len(cost)), len(cost) // 2)


def compute_minimum_offsets(landscapes: dict[tuple[str, int], dict[str, np.ndarray]]) -> pd.DataFrame:
    """The distance in pixels from each landscape's minimum to the true alignment at its centre."""
    return pd.DataFrame(
        {
            "variant": name,
            "scenario": scenario,
            "seed": seed,
            "error": float(np.linalg.norm(locate_minimum(cost))),
        }
        for (scenario, seed), costs in landscapes.items()
        for name, cost in costs.items()
    )
