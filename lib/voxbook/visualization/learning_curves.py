"""A training run's curves."""

from pathlib import Path
from typing import Any

from voxbook.base.atomic import stage_file
from voxbook.base.extras import require_extra

with require_extra("surfaces"):
    from matplotlib.figure import Figure
    from matplotlib.ticker import MaxNLocator

_CURVES = {"loss": "Training loss", "dice": "Validation Dice", "learning_rate": "Learning rate"}


def plot_learning_curves(history: list[dict[str, Any]]) -> Figure:
    figure = Figure(figsize=(8, 2.5), layout="constrained")
    for panel, (key, title) in zip(figure.subplots(1, 3, sharex=True), _CURVES.items(), strict=True):
        rows = [row for row in history if row[key] is not None]
        panel.plot([row["epoch"] for row in rows], [row[key] for row in rows], ".-")
        panel.set_title(title, fontsize=10)
        panel.set_xlabel("Epoch")
        panel.xaxis.set_major_locator(MaxNLocator(4, integer=True))
        panel.grid(alpha=0.3)
    return figure


def save_learning_curves(history: list[dict[str, Any]], path: Path) -> None:
    with stage_file(path) as scratch:
        plot_learning_curves(history).savefig(scratch, dpi=110)
