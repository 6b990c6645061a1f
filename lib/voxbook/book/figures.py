"""Matplotlib figures and Markdown tables for the book. Needs the `book` extra."""

from collections.abc import Iterable, Mapping, Sequence

import numpy as np

from voxbook.base.extras import require_extra
from voxbook.evaluation.gate import Criterion, Trial
from voxbook.evaluation.planted import Case, compute_displacement
from voxbook.registration.result import Result
from voxbook.visualization.overlays import draw_edges
from voxbook.visualization.planes import build_central_planes

with require_extra("book"):
    import matplotlib.pyplot as plt
    from matplotlib.figure import Figure

_PANEL_INCHES = 2.6  # inches


def plot_image_rows(
    rows: Mapping[str, Sequence[np.ndarray]],
    titles: Sequence[str],
    vmax: float = 1.0,
    cmap: str = "gray",
    colorbar_label: str = "",
) -> Figure:
    """Rows of grey or RGB images under column titles. Grey values span 0 to `vmax`."""
    heights = [images[0].shape[0] / images[0].shape[1] for images in rows.values()]
    size = (_PANEL_INCHES * len(titles) + 0.4 + bool(colorbar_label), _PANEL_INCHES * sum(heights) + 0.4)
    figure, axes = plt.subplots(
        len(rows), len(titles), figsize=size, height_ratios=heights, squeeze=False, layout="compressed"
    )
    for row, (name, images) in zip(axes, rows.items(), strict=True):
        row[0].set_ylabel(name)
        for panel, raster in zip(row, images, strict=True):
            artist = panel.imshow(raster, cmap=cmap, vmin=0, vmax=vmax)
            panel.set(xticks=[], yticks=[])
    for panel, title in zip(axes[0], titles, strict=True):
        panel.set_title(title, fontsize=11)
    if colorbar_label:
        figure.colorbar(artist, ax=axes, label=colorbar_label, extend="max")
    plt.close(figure)  # otherwise a notebook displays it twice
    return figure


def plot_before_and_after(result: Result) -> Figure:
    """The fixed image, and its edges on the moving image before and after, in three planes or a 2D image's one."""
    rows = {}
    for plane in build_central_planes(result.fixed.grid):
        fixed = plane.sample(result.fixed)
        moving = (plane.sample(result.moving, transform) for transform in (None, result.transform))
        rows[plane.name] = [fixed, *(draw_edges(raster, of=fixed) for raster in moving)]
    return plot_image_rows(rows, ["Fixed", "Moving, before", "Moving, after"])


def plot_cases(cases: Mapping[str, Case]) -> Figure:
    """Each 2D case's two images."""
    planes = [build_central_planes(case.fixed.grid)[0] for case in cases.values()]
    rows = {
        label: [plane.sample(getattr(case, role)) for plane, case in zip(planes, cases.values(), strict=True)]
        for label, role in (("Fixed: T1", "fixed"), ("Moving: T2", "moving"))
    }
    return plot_image_rows(rows, list(cases))


def plot_error_maps(cases: Mapping[str, Case], trials: Mapping[str, Trial]) -> Figure:
    """Maps of each method's displacement error within the head mask, for 2D cases."""
    rows: dict[str, list[np.ndarray]] = {"voxbook": [], "SimpleITK": []}
    for name, case in cases.items():
        for row, score in zip(rows.values(), (trials[name].ours, trials[name].oracle), strict=True):
            error = np.linalg.norm(compute_displacement(score.transform, case.fixed.grid) - case.truth, axis=-1)
            row.append(np.where(case.head, error, np.nan))
    return plot_image_rows(rows, list(cases), vmax=2.0, cmap="viridis", colorbar_label="Displacement error (px)")


def _format_number(value: float) -> str:
    return f"{value:.0f}" if 100 <= abs(value) < 1e7 else f"{value:.3g}"


def format_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    """A Markdown table. Floats have three significant digits, or no decimals from 100 to 1e7."""
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join(
        "| " + " | ".join(_format_number(cell) if isinstance(cell, float) else str(cell) for cell in line) + " |"
        for line in lines
    )


def format_trial_table(trials: Mapping[str, Trial]) -> str:
    header = ["Case", "Unregistered (px)", "voxbook (px)", "SimpleITK (px)", "voxbook (image)", "SimpleITK (image)"]
    rows = (
        (name, t.unregistered.displacement, t.ours.displacement, t.oracle.displacement, t.ours.image, t.oracle.image)
        for name, t in trials.items()
    )
    return format_table(header, rows)


def format_criteria_table(criteria: Iterable[Criterion]) -> str:
    rows = (
        (
            criterion.name,
            float(criterion.value),
            f"{'≥' if criterion.is_lower_bound else '≤'}\N{NO-BREAK SPACE}{criterion.limit:.3g}",
            "pass" if criterion.passed else "**FAIL**",
        )
        for criterion in criteria
    )
    return format_table(["Criterion", "Measured", "Limit", "Result"], rows)
