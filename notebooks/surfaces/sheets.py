# ---
# jupyter:
#   kernelspec:
#     display_name: Python 3
#     language: python
#     name: python3
# ---

# %% [markdown]
# # Segmenting the sheets
#
# **How much of the score comes from the network, and how much from post-processing?**
#
# All volumes here are **synthetic**, so the results do not predict scores on real scrolls or the leaderboard. The
# sheets are wound and crumpled, and touch each other. Each has two plies, which separate in some regions, and patches
# of very low contrast. The label marks only the inner face of a sheet. We made the outer ply denser, so that the label
# cannot be found from intensity alone.

# %% tags=["parameters"]
profile = "quick"
seeds = None

# %% tags=["hide-input"]
from dataclasses import replace

import numpy as np
import pandas as pd
from joblib import Parallel, delayed

from voxbook.book.figures import plot_image_rows
from voxbook.book.sheet_experiments import (
    POSTPROCESSORS,
    score_masks,
    train_network,
)
from voxbook.book.sheet_figures import (
    COLOUR_LEGEND,
    compare_with_label,
    format_score_table,
)
from voxbook.book.sheet_filters import (
    Filter,
    compute_brightness,
    compute_ridge_strength,
)
from voxbook.evaluation.gate import Criterion
from voxbook.evaluation.scrolls import generate_scroll
from voxbook.evaluation.study import ratio
from voxbook.surfaces import PLANS, Predictor, clean, score
from voxbook.surfaces.recipe import apply_writeup_recipe
from voxbook.view.chapter import Chapter, check, display_items, quote
from voxbook.visualization.learning_curves import plot_learning_curves

chapter = Chapter("sheets", profile, seeds or (60 if profile == "full" else 3))
scrolls = [generate_scroll(seed) for seed in chapter.seeds]
plot_image_rows(
    {
        "Scan": [scroll.scan[48] / 255 for scroll in scrolls[:3]],
        "Label": [
            compare_with_label(scroll.sheets, scroll.label)[48]
            for scroll in scrolls[:3]
        ],
    },
    [f"Seed {seed}" for seed in chapter.seeds[:3]],
)

# %% [markdown]
# The figure shows one slice from each of three 96³ volumes. Grey marks the ignored part of the label.
#
# ## A small network
#
# This network has every block type of the full one, in four stages with few channels. It is trained on eight other
# volumes, and four validation volumes select the best epoch. A quick build trains for half as many epochs.

# %%
plan = PLANS["small"]
if not chapter.full:
    plan = replace(plan, epochs=10, validate_every=5)
network, history = train_network(plan)
predictor = Predictor(network, side=32)
plot_learning_curves(history)

# %% [markdown]
# ## Comparison with filters
#
# The two baselines threshold either the intensity of the blurred scan or its ridge response, the negative second
# derivative across a sheet. Each uses the blur and threshold that score best on training volumes.

# %% tags=["hide-input"]
training_scrolls = [
    generate_scroll(seed) for seed in range(6 if chapter.full else 1)
]
filters = {
    name: Filter.fit_parameters(response, training_scrolls)
    for name, response in {
        "threshold": compute_brightness,
        "ridge": compute_ridge_strength,
    }.items()
}
display_items(
    pd.DataFrame(
        {
            "filter": name,
            "blur (voxels)": fitted.sigma,
            "foreground fraction": fitted.share,
        }
        for name, fitted in filters.items()
    )
)


def compute_masks(scroll):
    probabilities = predictor(scroll.scan)
    scroll_masks = {
        name: fitted(scroll.scan) for name, fitted in filters.items()
    }
    scroll_masks |= {
        f"{name}, safe": clean(mask) for name, mask in scroll_masks.items()
    }
    return scroll_masks | {
        name: postprocess(probabilities)
        for name, postprocess in POSTPROCESSORS.items()
    }


masks = Parallel(-1 if chapter.full else 1)(
    map(delayed(compute_masks), scrolls)
)
shown_variants = "threshold", "ridge", "network", "network, safe"
slices = {
    f"Seed {seed}": [
        compare_with_label(scroll_masks[variant], scroll.label)[48]
        for variant in shown_variants
    ]
    for seed, scroll, scroll_masks in zip(
        chapter.seeds[:2], scrolls, masks, strict=False
    )
}
display_items(plot_image_rows(slices, shown_variants), COLOUR_LEGEND)

# %% [markdown]
# The filters detect the papyrus, but not its inner face. In the table, *safe* is voxbook's default post-processing,
# which removes low-probability bridges and small connected components, and fills holes. *Write-up* is slice-wise
# closing, hole filling and opening, where each step is reverted if it reduces the number of components.

# %% tags=["hide-input"]
runs = pd.DataFrame(
    row | {"seed": seed, "scenario": "scrolls"}
    for seed, scroll, scroll_masks in zip(
        chapter.seeds, scrolls, masks, strict=True
    )
    for row in score_masks(scroll_masks, scroll.label)
)
full_runs = chapter.select_full_runs("scores", runs, format_score_table)
mean_scores = full_runs.groupby("variant").score.mean()
quote(
    network_gain=mean_scores["network"] - mean_scores[list(filters)].max(),
    postprocessing_gain=mean_scores["network, safe"] - mean_scores["network"],
)

# %% [markdown]
# The network scores {glue:text}`network_gain:.3f` higher than the better filter, and safe post-processing adds
# {glue:text}`postprocessing_gain:.3f`. Post-processing gains less on a binary mask than on probabilities, because a
# mask does not show where the network is uncertain.
#
# ## The write-up's post-processing
#
# The ratios below compare the error, 1 − score, so lower is better. The write-up does not specify how it applies the
# Frangi filter. Here the filter response scales each probability by 0.7 to 1, which lowers the mean probability by
# about as much as the write-up reports.

# %% tags=["hide-input"]
chapter.predict("slicewise", "recipe", "frangi", "threshold", "gentle")

# %% tags=["hide-input"]
for key, candidate, baseline in (
    ("slicewise", "network, write-up", "network, write-up in 3D"),
    ("recipe", "network, write-up", "network"),
    ("frangi", "network, safe", "network, Frangi, safe"),
    ("threshold", "network, safe", "network at 0.3, safe"),
):
    chapter.verdict(key, ratio(full_runs, candidate, baseline))

# %% [markdown]
# These sheets are about three voxels thick, and thinner sheets are a harder test. The mask below has three flat sheets
# perpendicular to the slices, 1, 2 and 3 voxels thick. A slab connects them, so that deleting one does not change the
# number of components.

# %% tags=["hide-input"]
thin_sheets = np.zeros((24, 24, 32), bool)
thin_sheets[:, :, [6, 14, 15, 23, 24, 25]] = True
thin_sheets[:, 20:] = True  # the connecting slab
results = {
    "safe": clean(thin_sheets),
    "write-up": apply_writeup_recipe(thin_sheets),
    "write-up in 3D": apply_writeup_recipe(thin_sheets, slicewise=False),
}
slices = [
    compare_with_label(mask, thin_sheets)[12] for mask in results.values()
]
display_items(plot_image_rows({"": slices}, list(results)))
retained_fraction = (
    results["write-up"][:, :20, :20].sum() / thin_sheets[:, :20, :20].sum()
)
chapter.verdict(
    "gentle",
    f"{retained_fraction:.0%} of them is kept",
    retained_fraction > 0.9,
)

# %% [markdown]
# An opening removes any structure less than three voxels wide along an axis of its structuring element. A slice-wise
# opening therefore preserves thin sheets only if they are parallel to the slices.
#
# ## Criteria
#
# A quick build has few volumes, and a one-voxel hole can change a volume's score by 0.1. Its thresholds on the score
# gains are therefore lower than the full run's 0.10, 0.03 and 0.03.

# %% tags=["remove-input"]
current_scores = runs.groupby("variant").score.mean()
limits = (0.10, 0.03, 0.03) if chapter.full else (0.08, 0.005, 0.02)
min_ground_truth_score = min(
    score(clean(scroll.sheets), scroll.label).score for scroll in scrolls
)
check(
    Criterion.at_least(
        "Score difference, network − best filter",
        current_scores["network"] - current_scores[list(filters)].max(),
        limits[0],
    ),
    Criterion.at_least(
        "Score difference, safe − no post-processing",
        current_scores["network, safe"] - current_scores["network"],
        limits[1],
    ),
    Criterion.at_least(
        "Score difference, safe − write-up post-processing",
        current_scores["network, safe"] - current_scores["network, write-up"],
        limits[2],
    ),
    Criterion.at_least(
        "Min score of a post-processed ground-truth mask",
        min_ground_truth_score,
        1,
    ),
)
