# ---
# jupyter:
#   kernelspec:
#     display_name: Python 3
#     language: python
#     name: python3
# ---

# %% [markdown]
# # Comparing the matching methods
#
# **Does the paper's ranking of methods hold on other scans?**
#
# The paper's scans are not public, so we can test its ranking but not its values. Without the prior, it reports a liver
# Dice of 86.3 for sm-SC, 83.3 for sm-S and 81.8 for uvm-C.
#
# We generate pairs from one abdominal CT, with simulated breathing motion, a random deformation, a translation, a
# rotation, a shorter field of view and independent noise. In every second pair the contrast of the organs also changes.
# Both scans keep the texture of the original, which favours methods that use texture.

# %% tags=["parameters"]
profile = "quick"
seeds = None

# %% tags=["hide-input"]
import pandas as pd
from joblib import Parallel, delayed

from voxbook.book.matching import (
    DEFAULT_METHOD,
    LUNG_WINDOW,
    score_paper_methods,
)
from voxbook.book.plots import format_data_frame
from voxbook.evaluation.abdomen import (
    create_planted_pair,
    describe_provenance,
    load_abdomen,
    load_lung_pair,
)
from voxbook.evaluation.gate import Criterion
from voxbook.io.samples import find_sample_directory
from voxbook.view.chapter import Chapter, check, display_items

chapter, sample_directory = (
    Chapter("matching", profile, seeds or (10 if profile == "full" else 1)),
    find_sample_directory(),
)
display_items(describe_provenance(sample_directory))

# %% [markdown]
# | Method | Matches by |
# |---|---|
# | nearest centroid | Position alone, standardised within each scan |
# | sm-I, sm-S | A 30-bin intensity histogram (sm-I), or the 17 modes (sm-S) |
# | sm-IC, sm-SC | Context features of the mean intensity (sm-IC), or of the modes (sm-SC) |
# | spm-I | SuperPatchMatch: histograms of a supervoxel's neighbours, and a randomised search |
# | uvm-C | Voting over voxels classified by a random forest. It is slow, so only the full profile runs it. |
# | guided | Our method, with one label per supervoxel like the others |
# | guided, voxel by voxel | The same, with labels resampled through the fitted transform: `voxbook match` |
#
# *Dice* is the liver overlap in percent, within both fields of view. *Inconsistency* is the distance in mm between a
# supervoxel and the result of matching it forward and then backward. To limit the run time, our forest has 12 trees and
# 8 training voxels per supervoxel, and splits on their centroids. A larger forest may be more accurate.

# %% tags=["hide-input"]
chapter.predict("context", "spectrum", "forest", "position")


def score_methods(seed, prior):
    rows = score_paper_methods(
        create_planted_pair(*load_abdomen(sample_directory), seed),
        prior=prior,
        forest=chapter.full,
    )
    return pd.DataFrame(rows).assign(
        seed=seed, scenario="with the prior" if prior else "no prior"
    )


def format_summary(runs):
    means = runs.groupby(["scenario", "method"], sort=False)[
        ["Dice", "inconsistency"]
    ].mean()
    scenario_tables = [
        means.loc[name].add_suffix(f", {name}")
        for name in runs.scenario.unique()
    ]
    return format_data_frame(
        pd.concat(scenario_tables, axis=1)
        .round(1)
        .astype(object)
        .fillna("–")
        .reset_index()
    )


jobs = (
    delayed(score_methods)(seed, prior)
    for seed in chapter.seeds
    for prior in (False, True)
)
runs = pd.concat(Parallel(-1 if chapter.full else 1)(jobs), ignore_index=True)
full_runs = chapter.select_full_runs("abdomen", runs, format_summary)

# %% tags=["hide-input"]
means = (
    full_runs[full_runs.scenario == "no prior"]
    .groupby("method")[["Dice", "inconsistency"]]
    .mean()
)
dice, inconsistency = means.Dice, means.inconsistency


def format_dice(*names):
    return "Dice " + ", ".join(f"{dice[name]:.1f} for {name}" for name in names)


chapter.verdict(
    "context",
    format_dice("sm-SC", "sm-S"),
    dice["sm-SC"] > dice["sm-S"]
    and inconsistency["sm-SC"] < inconsistency["sm-S"],
)
chapter.verdict(
    "spectrum", format_dice("sm-SC", "sm-IC"), dice["sm-SC"] > dice["sm-IC"]
)
chapter.verdict(
    "forest",
    format_dice("sm-S", "sm-SC", "uvm-C"),
    min(dice["sm-S"], dice["sm-SC"]) > dice["uvm-C"],
)
chapter.verdict(
    "position",
    format_dice("sm-SC", "nearest centroid"),
    dice["sm-SC"] > dice["nearest centroid"],
)

# %% [markdown]
# The verdicts use all ten pairs, without the prior. **The paper's ranking does not hold here.** The scans in each pair
# have different fields of view, and the modes depend on the field of view, so matching by position alone is more
# accurate. The histograms and the forest use absolute intensities, and fail when the contrast changes.
#
# Without the prior, no method that assigns one label per supervoxel can exceed the partition's upper bound (*ceiling*).
# Resampling the labels through the fitted transform does exceed it, and dense registration is more accurate still.
#
# ## A real pair
#
# These are baseline and follow-up scans of one lung, from elastix's test data (Apache-2.0), partitioned between −1100
# and −400 HU. That window contains almost only lung, so any matching gives a high Dice. Inconsistency is the more
# informative measure here.

# %% tags=["hide-input"]
if sample_directory and (sample_directory / "lung").exists():
    lung_runs = pd.DataFrame(
        score_paper_methods(
            load_lung_pair(sample_directory), LUNG_WINDOW, forest=chapter.full
        )
    )
    chapter.select_full_runs(
        "lung", lung_runs.assign(seed=0, scenario="lung"), format_summary
    )
else:
    display_items(
        "**Skipped:** this build had no lung pair in its [sample data](../../docs/measurements.md#sample-data)."
    )

# %% [markdown]
# ## Criteria

# %% tags=["remove-input"]
current_means = (
    runs[runs.scenario == "no prior"]
    .groupby("method")[["Dice", "inconsistency"]]
    .mean()
)
check(
    Criterion("Dice without registration", current_means.Dice["nothing"], 75),
    Criterion.at_least(
        "Dice of the default", current_means.Dice[DEFAULT_METHOD], 90
    ),
    Criterion(
        "Inconsistency ratio on ten pairs, default / sm-SC",
        inconsistency[DEFAULT_METHOD] / inconsistency["sm-SC"],
        0.5,
    ),
)
