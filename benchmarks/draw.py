"""Rewrite the tables and the plot of docs/benchmarks.md from the stored results."""

from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
from scipy.stats import gmean

from common import RESULTS
from peers import METHODS
from voxbook.book.figures import format_table
from voxbook.evaluation.stored import StoredTable

DOCS = Path(__file__).parent.parent / "docs"


def load_results(name):
    return StoredTable.load(RESULTS / f"{name}.json").rows


def format_markdown(frame):
    """A Markdown table with the index as its first column, and a dash for missing values."""
    cells = frame.astype(object).where(frame.notna(), "–")
    return format_table(["", *frame.columns], cells.itertuples()) + "\n"


def pivot_by_method(rows, values):
    methods = [method for method in [*METHODS, *rows.method] if method in set(rows.method)]
    table = rows.pivot(index="case", columns="method", values=values)
    return table.loc[rows.case.unique(), list(dict.fromkeys(methods))]


def pivot_columns(rows, *values):
    return pd.concat(
        [pivot_by_method(rows, value).add_prefix(f"{value[0].upper()}{value[1:]}: ") for value in values], axis=1
    )


def plot_error_against_time(heads):
    figure, axes = plt.subplots(figsize=(7.5, 4.2), layout="constrained")
    for method, marker in zip(METHODS[1:], "osD^v<>PX", strict=True):
        rows = heads[heads.method == method].dropna(subset="seconds")
        if len(rows):
            axes.loglog(rows.seconds, rows.error, marker, label=method, alpha=0.8)
    axes.set(xlabel="Seconds", ylabel="Displacement RMSE (mm)")
    for axis, ticks in (axes.xaxis, [1, 3, 10, 30, 100]), (axes.yaxis, [0.2, 0.5, 1, 2]):
        axis.set_ticks(ticks, map(str, ticks))
        axis.set_minor_formatter("")
    axes.grid(alpha=0.3)
    figure.legend(loc="outside right upper", frameon=False)
    figure.savefig(DOCS / "benchmarks" / "error-against-time.png", dpi=110)


def summarize_real_anatomy():
    """Each set's mean Dice in percent or landmark error. A method that lacks one of a set's pairs gets no mean."""
    rows = pd.concat([load_results("real_anatomy"), load_results("real_anatomy_peers")])
    rows["value"] = (100 * rows.dice.astype(float)).fillna(rows.tre_mm.astype(float))
    values, ours = pivot_by_method(rows, "value"), rows[rows.method == "voxbook"].set_index("case")
    sets, ours = (frame.groupby(lambda case: case.split("/")[0]) for frame in (values, ours))
    has_labels, means = ours.dice.count() > 0, sets.mean(skipna=False)
    table = means.apply(
        lambda column: [
            None if pd.isna(v) else f"{v:.{1 if is_dice else 2}f}"
            for v, is_dice in zip(column, has_labels, strict=True)
        ]
    )
    table.insert(0, "Measure", has_labels.map({True: "Dice", False: "Error"}))
    table.insert(0, "Pairs", sets.size())
    return table.assign(**{"voxbook's SD of ln J": ours.sd_log_jacobian.mean().round(2)})


def main():
    planted = load_results("planted")
    heads = planted[planted.group == "3D"]
    errors = pivot_by_method(heads, "error")
    same_run = heads[heads.run.isin(heads.run[heads.method == "voxbook"]) & (heads.method != "nothing")]
    seconds = pivot_by_method(same_run, "seconds")
    errors["ours over the best peer's"] = errors.voxbook / errors.drop(columns=["nothing", "voxbook"]).min(axis=1)
    errors.loc["Geometric mean"] = errors.apply(gmean)
    speedups = seconds.drop(columns="voxbook").div(seconds.voxbook, axis=0).round(1)
    speedups.loc["Geometric mean"] = np.exp(np.log(speedups).mean()).round(1)
    speedups.insert(0, "voxbook (s)", seconds.voxbook.round(2))
    small = planted[planted.group != "3D"]
    times = pivot_by_method(small, "seconds")
    others = pivot_columns(small, "error").assign(
        **{"voxbook (s)": times.voxbook, "Times faster": (times.elastix / times.voxbook).round(1)}
    )
    operations = pivot_by_method(load_results("operations"), "seconds")
    surfaces = load_results("surfaces")
    surfaces["score"] = surfaces.score.map("{:.4f}".format, na_action="ignore")
    failures = load_results("failures")
    failures.loc[len(failures)] = failures.sum(numeric_only=True).to_dict() | {"case": "All"}
    tables = {
        "real-anatomy": summarize_real_anatomy(),
        "real-anatomy-timing": load_results("real_anatomy_timing").set_index("case").drop(columns="method").round(1),
        "interfaces": pivot_by_method(load_results("interfaces"), "seconds").round(2),
        "errors": errors.round(2),
        "speed": speedups,
        "others": others,
        "loops": pivot_columns(load_results("loops"), "loop", "furthest leg").round(2),
        "anatomy": load_results("anatomy").sort_values(["case", "method"]).set_index("case"),
        "failures": failures.set_axis(failures.case).drop(columns=["case", "method"]).astype(int),
        "supervoxels": load_results("supervoxels").set_index("case"),
        "surfaces": surfaces.sort_values("case", kind="stable").set_index("case"),
        "costs": load_results("costs").set_index("case"),
        "operations": operations.assign(**{"Times faster": (operations.SimpleITK / operations.voxbook).round(1)}),
    }
    (DOCS / "benchmarks").mkdir(exist_ok=True)
    for name, frame in tables.items():
        (DOCS / "benchmarks" / f"{name}.txt").write_text(format_markdown(frame), encoding="utf-8")
    plot_error_against_time(same_run)


if __name__ == "__main__":
    main()
