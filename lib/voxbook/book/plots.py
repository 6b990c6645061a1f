"""Plots and tables of studies: one row per variant, scenario and seed. Needs the `book` extra."""

from collections.abc import Mapping, Sequence

import numpy as np
from scipy.stats import gmean

from voxbook.base.extras import require_extra
from voxbook.book.figures import format_table
from voxbook.book.landscapes import locate_minimum
from voxbook.evaluation.study import ratio
from voxbook.registration.descriptors.self_similarity import SelfSimilarity

with require_extra("book"):
    import matplotlib.pyplot as plt
    import pandas as pd
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure
    from matplotlib.ticker import FuncFormatter, LogLocator, MaxNLocator, NullFormatter

_FIGURE_WIDTH = 8.0  # inches: the book's column
_LOG_TICKS = {3.5: (1, 1.5, 2, 3, 5, 7), 12: (1, 2, 5), 60: (1, 3)}  # per decade, by the axis's maximum / minimum
ERROR_LABEL = "Displacement RMSE (px)"


def _create_panels(count: int, height: float, **options: bool) -> tuple[Figure, Sequence[Axes]]:
    width = _FIGURE_WIDTH if count > 1 else 0.8 * _FIGURE_WIDTH
    figure, axes = plt.subplots(1, count, figsize=(width, height), layout="constrained", squeeze=False, **options)  # type: ignore[call-overload]
    plt.close(figure)  # otherwise a notebook displays it twice
    for panel in axes[0]:
        panel.spines[["top", "right"]].set_visible(False)
    return figure, axes[0]


def _set_log_scale(panel: Axes, axis: str) -> None:
    """Make `axis` logarithmic, with decimal labels and a tick density that suits its range."""
    panel.set(**{f"{axis}scale": "log"})
    axis_artist = getattr(panel, f"{axis}axis")
    low, high = axis_artist.get_view_interval()
    steps = next((steps for max_ratio, steps in _LOG_TICKS.items() if high < max_ratio * low), (1,))
    locator = LogLocator(subs=steps, numticks=4 if len(steps) == 1 else 20)
    axis_artist.set_major_locator(MaxNLocator(3) if high < 2.5 * low else locator)
    axis_artist.set_major_formatter(FuncFormatter(lambda value, _: f"{value:g}"))
    axis_artist.set_minor_formatter(NullFormatter())


def plot_spread(runs: pd.DataFrame, column: str = "error", label: str = ERROR_LABEL, log: bool = True) -> Figure:
    """A panel per scenario and a row per variant, with a dot per seed and a bar at their mean."""
    variants = list(runs.variant.unique())
    figure, axes = _create_panels(runs.scenario.nunique(), 1.1 + 0.32 * len(variants), sharey=True)
    for panel, (scenario, rows) in zip(axes, runs.groupby("scenario", sort=False), strict=True):
        for row, variant in enumerate(variants):
            values = rows[rows.variant == variant][column]
            panel.plot(values, row + np.linspace(-0.15, 0.15, len(values)), "o", color="C0", alpha=0.6, markersize=4)
            panel.plot(gmean(values) if log else values.mean(), row, "|", color="black", markersize=15, mew=1.5)
        panel.set_title(str(scenario), fontsize=10)
        panel.grid(axis="x", alpha=0.3)
        if log:
            _set_log_scale(panel, "x")
    axes[0].set_yticks(range(len(variants)), variants)
    axes[0].set_ylim(len(variants) - 0.5, -0.5)
    figure.supxlabel(label, fontsize=10)
    return figure


def plot_curves(
    panels: Mapping[str, Mapping[str, pd.Series]], x_label: str, y_label: str, log: str = "", marker: str = "."
) -> Figure:
    """Named lines in titled panels. Where a series repeats an index, the line is the mean and a band spans the range.

    `log` holds the letters of the logarithmic axes, and the mean on a logarithmic y axis is geometric.
    """
    figure, axes = _create_panels(len(panels), 3.3)
    for panel, (title, lines) in zip(axes, panels.items(), strict=True):
        for name, values in lines.items():
            grouped = values.groupby(level=0)
            mean = grouped.agg(gmean if "y" in log else "mean")
            (line,) = panel.plot(mean, marker=marker, label=name)
            panel.fill_between(
                mean.index, grouped.min(), grouped.max(), color=line.get_color(), alpha=0.15, linewidth=0
            )
        panel.set_title(title, fontsize=10)
        panel.set_xlabel(x_label)
        panel.grid(alpha=0.3)
        for axis in log:
            _set_log_scale(panel, axis)
    axes[0].set_ylabel(y_label)
    handles, names = axes[0].get_legend_handles_labels()
    if len(names) > 1:
        figure.legend(handles, names, loc="outside upper center", ncols=min(len(names), 4), frameon=False, fontsize=9)
    return figure


def plot_sweep(
    runs: pd.DataFrame, x_label: str, column: str = "error", y_label: str = ERROR_LABEL, log: str = "xy"
) -> Figure:
    """A line per scenario, for variants that are numbers."""
    lines = {str(name): rows.set_index("variant")[column] for name, rows in runs.groupby("scenario", sort=False)}
    return plot_curves({"": lines}, x_label, y_label, log)


def plot_heat_map(values: pd.DataFrame, label: str) -> Figure:
    """A signed table, blue below zero and red above."""
    figure, (panel,) = _create_panels(1, 1 + 0.5 * len(values))
    limit = float(values.abs().max(axis=None))
    figure.colorbar(panel.imshow(values, cmap="RdBu_r", vmin=-limit, vmax=limit, aspect="auto"), label=label)
    panel.set_xticks(range(values.shape[1]), values.columns)
    panel.set_yticks(range(len(values)), values.index)
    for (row, column), value in np.ndenumerate(values):
        colour = "white" if abs(value) > 0.6 * limit else "black"
        panel.text(column, row, f"{value:+.2f}", ha="center", va="center", color=colour)
    return figure


def plot_landscapes(rows: Mapping[str, Mapping[str, np.ndarray]]) -> Figure:
    """Costs over shifts, dark where low, with a cross at the truth and a circle at the minimum."""
    shape = len(rows), len(next(iter(rows.values())))
    figure, axes = plt.subplots(
        *shape, figsize=(_FIGURE_WIDTH, 2 * shape[0] + 0.5), layout="constrained", sharex=True, sharey=True
    )
    plt.close(figure)
    for panels, (name, costs) in zip(axes, rows.items(), strict=True):
        panels[0].set_ylabel(f"{name}\nshift in y (px)")
        for panel, (title, cost) in zip(panels, costs.items(), strict=True):
            half = len(cost) / 2
            panel.imshow(cost, extent=(-half, half, half, -half))
            row, column = locate_minimum(cost)
            panel.plot(0, 0, "+", color="white")
            panel.plot(column, row, "o", color="orangered", fillstyle="none", markersize=10, mew=2, clip_on=False)
            panel.set_title(title, fontsize=10)
    figure.supxlabel("Shift in x (px)", fontsize=10)
    return figure


def plot_offset_pairs(descriptors: Mapping[str, SelfSimilarity]) -> Figure:
    """The offset pairs of 2D descriptors, drawn on a pixel's neighbourhood."""
    figure, axes = _create_panels(len(descriptors), 2.0)
    for panel, (name, descriptor) in zip(axes, descriptors.items(), strict=True):
        for pair in descriptor.pairs:
            panel.plot(*np.transpose(pair)[::-1], color="C0", linewidth=2)
        panel.plot(*(np.indices((3, 3)).reshape(2, -1) - 1), "o", color="grey", markersize=9)
        panel.set(title=name, aspect="equal", xlim=(-1.4, 1.4), ylim=(1.3, -1.3))
        panel.axis("off")
    return figure


def plot_l_curve(traces: Mapping[str, tuple[np.ndarray, int]]) -> Figure:
    """The traces of `LCurve`, with the endpoints and the corner labelled by their stiffness."""
    figure, axes = _create_panels(len(traces), 3.0)
    for panel, (name, (rows, corner)) in zip(axes, traces.items(), strict=True):
        points = np.column_stack([100 * (rows[:, 1] / rows[:, 1].min() - 1), rows[:, 2]])
        panel.plot(*points.T, ".-")
        panel.plot(*points[corner], "o", color="orangered", fillstyle="none", markersize=11, mew=2)
        for row in {0, corner, len(rows) - 1}:
            panel.annotate(f"λ = {rows[row, 0]:g}", points[row], (7, 6), textcoords="offset points", fontsize=9)
        panel.set_title(name, fontsize=10)
        panel.margins(0.2)
        _set_log_scale(panel, "y")
    axes[0].set_ylabel("Bending energy R")
    figure.supxlabel("Data cost above its minimum (%)", fontsize=10)
    return figure


def format_success_table(runs: pd.DataFrame) -> str:
    """The fraction of runs, in percent, that end within a pixel of the truth."""
    outcomes = runs.assign(success=100.0 * (runs.error < 1))
    return format_data_frame(outcomes.pivot_table("success", "variant", "scenario", sort=False).round().reset_index())


def format_data_frame(frame: pd.DataFrame) -> str:
    """A data frame as Markdown, without its index."""
    return format_table(
        [str(name)[:1].upper() + str(name)[1:] for name in frame.columns], frame.itertuples(index=False)
    )


def format_study_table(runs: pd.DataFrame, column: str = "error") -> str:
    """Geometric means per scenario, the ratio to the first variant over all of them, and the mean cost of a run."""
    means = runs.pivot_table(index="variant", columns="scenario", values=column, aggfunc=gmean, sort=False)
    first, *others = means.index
    means["ratio (95% interval)"] = ["1", *(str(ratio(runs, name, first, column=column)) for name in others)]
    for cost, digits in ("iterations", 0), ("seconds", 2):
        if cost in runs and cost != column:
            means[cost] = runs.groupby("variant")[cost].mean().round(digits)
    return format_data_frame(means.reset_index())
