# ---
# jupyter:
#   kernelspec:
#     display_name: Python 3
#     language: python
#     name: python3
# ---

# %% [markdown]
# # Extensions that the paper suggests
#
# **Do coarse-to-fine partitions, multimodal matching and initialising dense registration work?**
#
# Each extension is one change to the guided method, tested on the pairs of [the previous chapter](matching). The
# *error* is the RMS distance in mm between the fitted transform and the ground truth, over the part of the body within
# both fields of view.

# %% tags=["parameters"]
profile = "quick"
seeds = None

# %% tags=["hide-input"]
import pandas as pd
from joblib import Parallel, delayed

from voxbook.book.matching import score_paper_suggestions
from voxbook.book.plots import format_data_frame
from voxbook.evaluation.abdomen import (
    create_planted_pair,
    describe_provenance,
    load_abdomen,
)
from voxbook.evaluation.gate import Criterion
from voxbook.io.samples import find_sample_directory
from voxbook.view.chapter import Chapter, check, display_items

chapter, sample_directory = (
    Chapter("beyond", profile, seeds or (10 if profile == "full" else 1)),
    find_sample_directory(),
)
display_items(describe_provenance(sample_directory))

# %% [markdown]
# - **Coarse to fine.** Partitions of 125, 500 and 2,000 supervoxels are matched in turn. Each level searches near the
#   transform fitted at the previous level.
# - **Two modalities.** The moving scan's intensities are remapped so that fat is bright, and bone and air are dark.
#   This is only a rough **simulation** of MRI. The neighbourhoods are then compared by their MIND descriptors.
# - **Initialising `register`.** The transform fitted to the mutually consistent matches is passed as `initial`.

# %% tags=["hide-input"]
chapter.predict("coarse", "modalities", "start")


def score_extensions(seed):
    pairs = (
        create_planted_pair(
            *load_abdomen(sample_directory), seed, is_multimodal
        )
        for is_multimodal in (False, True)
    )
    return pd.DataFrame(score_paper_suggestions(*pairs)).assign(
        seed=seed, scenario="abdomen"
    )


def format_summary(runs):
    means = runs.groupby(["question", "method"], sort=False)[
        ["Dice", "error"]
    ].mean()
    return format_data_frame(
        means.round(1).astype(object).fillna("–").reset_index()
    )


runs = pd.concat(
    Parallel(-1 if chapter.full else 1)(
        map(delayed(score_extensions), chapter.seeds)
    ),
    ignore_index=True,
)
means = (
    chapter.select_full_runs("questions", runs, format_summary)
    .groupby("method")[["Dice", "error"]]
    .mean()
)

# %% tags=["hide-input"]
for key, variant, baseline in (
    ("coarse", "three levels", "one level"),
    ("start", "from the matches", "its own search"),
):
    errors = means.error[variant], means.error[baseline]
    chapter.verdict(
        key,
        "{:.1f} against {:.1f} mm".format(*errors),
        errors[0] <= 0.95 * errors[1],
    )
dice = means.Dice
chapter.verdict(
    "modalities",
    f"Dice {dice['MIND']:.1f} with MIND, {dice['intensity']:.1f} without",
    dice["MIND"] >= 90,
)

# %% [markdown]
# The verdicts use all ten pairs. Matching across modalities works only with MIND. The other two extensions have no
# effect here, because a single level of supervoxels and `register`'s own initial search already recover these
# transforms.
#
# ## Criteria

# %% tags=["remove-input"]
current_dice = runs.groupby("method").Dice.mean()
check(
    Criterion.at_least(
        "Dice across modalities, with MIND", current_dice["MIND"], 85
    ),
    Criterion.at_least(
        "Dice of register, initialised from the matches",
        current_dice["from the matches"],
        90,
    ),
)
