"""Images and tables of segmented sheets. Needs the `book` extra."""

import numpy as np

from voxbook.base.extras import require_extra
from voxbook.book.plots import format_data_frame
from voxbook.surfaces.volumes import IGNORE, SHEET

with require_extra("book"):
    import pandas as pd

COLOUR_LEGEND = "White is right, orange is extra, and blue is missing."
METRIC_LABELS = {"surface_dice": "surface Dice", "voi_score": "VOI score"}
_PALETTE = np.array([(0, 0, 0), (0.95, 0.55, 0.1), (0.2, 0.5, 0.95), (1, 1, 1), (0.35, 0.35, 0.35)])


def compare_with_label(mask: np.ndarray, label: np.ndarray) -> np.ndarray:
    """An RGB error map: true positives white, false positives orange, false negatives blue, ignored voxels grey."""
    return _PALETTE[np.where(label == IGNORE, 4, (mask != 0) + 2 * (label == SHEET))]


def format_score_table(runs: pd.DataFrame) -> str:
    """Each variant's mean metrics."""
    means = runs.drop(columns=["seed", "scenario", "error"]).groupby("variant", sort=False).mean()
    return format_data_frame(means.map("{:.3f}".format).rename(columns=METRIC_LABELS).reset_index())
