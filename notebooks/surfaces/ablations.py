# ---
# jupyter:
#   kernelspec:
#     display_name: Python 3
#     language: python
#     name: python3
# ---

# %% [markdown]
# # Network ablations
#
# **Which of the write-up's design choices affect the score?**
#
# Each experiment trains [the small network](sheets) with one setting changed. The experiments take about half an hour,
# so only the full profile runs them. The first two checks need no training.

# %% tags=["parameters"]
profile = "quick"
seeds = None

# %% tags=["hide-input"]
from dataclasses import replace

import pandas as pd
import torch
from joblib import Parallel, delayed

from voxbook.book.plots import plot_spread
from voxbook.book.sheet_experiments import create_two_sheets, run_ablation
from voxbook.book.sheet_figures import format_score_table
from voxbook.evaluation.gate import Criterion
from voxbook.evaluation.study import ratio
from voxbook.surfaces import PLANS, losses
from voxbook.view.chapter import Chapter, check, display_items

chapter = Chapter("ablations", profile, seeds or 3)

# %% [markdown]
# ## Are the losses sensitive to topology?
#
# clDice compares each mask's soft skeleton $S$ with the other mask. The Laplacian loss compares second differences:
#
# $$L_\text{cl} = 1 - \text{harmonic mean}\left(\frac{\sum S(p)\,t}{\sum S(p)}, \frac{\sum S(t)\,p}{\sum S(t)}\right),$$
#
# $$L_\Delta = \text{mean}_w\,|\Delta p - \Delta t|, \quad w = e^{|\Delta t|}.$$
#
# We change a few voxels of the [two flat sheets](../surfaces/score). A *dent* removes two voxels from the face of a
# sheet, and a *bump* adds five. These edits have the same sizes as the hole and the bridge, but preserve the topology.

# %% tags=["hide-input"]
label, predictions = create_two_sheets()
dent, bump = label.copy(), label.copy()
dent[4, 8, 8:10], bump[6, 8, 8:13] = 0, 1
edits = {"a hole": predictions["a hole"], "a dent": dent}
edits |= {"a bridge": predictions["a bridge"], "a bump": bump}
target = torch.from_numpy(label)[None, None].double()
loss_increases = {}
for name, mask in edits.items():
    prediction, valid_mask = (
        torch.from_numpy(mask)[None, None].double(),
        torch.ones_like(target),
    )
    loss_increases[name] = {
        "Dice": losses.dice_loss(prediction, target),
        "clDice": losses.centreline_dice_loss(prediction, target),
        "surface": losses.surface_loss(prediction, target, valid_mask),
        "Laplacian": losses.laplacian_loss(prediction, target, valid_mask),
    }
loss_increases = 1e4 * pd.DataFrame(loss_increases).T.map(float)
display_items(loss_increases.reset_index(names="loss × 10⁴"))

# %% [markdown]
# A hole or a bridge increases every loss, but a topology-preserving error of the same size increases it about as much.
# The losses count voxels, whereas the score counts topological features. A sheet this thin equals its own skeleton, so
# clDice reduces to Dice.
#
# ## Sampling grids in bfloat16
#
# The write-up runs augmentation in bfloat16, which has 8 bits of precision. A bfloat16 sampling grid cannot address
# every plane of a 192³ patch, and a skipped plane can contain a whole sheet. voxbook builds its grids in float32.

# %%
centres, sampled_plane_counts = (2 * torch.arange(192) + 1) / 192 - 1, {}
for dtype in torch.float32, torch.bfloat16:
    plane_coordinates = ((centres.to(dtype) + 1) * 192 - 1) / 2
    sampled_plane_counts[dtype] = len(plane_coordinates.round().unique())
sampled_plane_counts

# %% [markdown]
# ## One change at a time
#
# Each variant is trained with three seeds, and scored on six held-out synthetic volumes without post-processing. The
# anisotropic volumes have three times the slice spacing. Heavy augmentation uses elastic displacements with a standard
# deviation of 6 voxels instead of 2, and scales by up to 30% instead of 10%.

# %% tags=["hide-input"]
claims = {
    "topology-losses": ("as written", "no topology losses"),
    "hybrid": ("as written", "plain convolutions"),
    "hybrid-anisotropic": ("anisotropic", "anisotropic, plain convolutions"),
    "refinement": ("as written", "no refinement"),
    "oversampling": ("as written", "no oversampling"),
    "bfloat16": ("as written", "float32"),
    "mild": ("as written", "heavy augmentation"),
}
chapter.predict(*claims)

# %%
plan = replace(PLANS["small"], precision="bfloat16")


def replace_plan_section(section, **values):
    return replace(plan, **{section: replace(getattr(plan, section), **values)})


standard_convolution_plan = replace_plan_section("architecture", hybrid=False)
variants = {  # name: (plan, slice spacing)
    "as written": (plan, 1),
    "no topology losses": (
        replace_plan_section("loss", centreline=0, laplacian=0),
        1,
    ),
    "plain convolutions": (standard_convolution_plan, 1),
    "no refinement": (
        replace_plan_section("architecture", refinement=False),
        1,
    ),
    "no oversampling": (replace(plan, foreground=0), 1),
    "float32": (replace(plan, precision="float32"), 1),
    "heavy augmentation": (
        replace_plan_section("augmentation", elastic=6, scaling=0.3),
        1,
    ),
    "anisotropic": (plan, 3),
    "anisotropic, plain convolutions": (standard_convolution_plan, 3),
}


def run_variant(name, seed):
    plan, spacing = variants[name]
    row = {"variant": name, "seed": seed, "scenario": "synthetic scrolls"}
    return row | run_ablation(plan, seed, spacing, volumes=range(400, 406))


def run_all_variants():
    jobs = (
        delayed(run_variant)(variant_name, seed)
        for seed in chapter.seeds
        for variant_name in variants
    )
    return pd.DataFrame(Parallel(-1)(jobs))


runs = chapter.run_or_load_full("trainings", run_all_variants)

# %% tags=["hide-input"]
display_items(
    plot_spread(runs, "score", "Score", log=False), format_score_table(runs)
)
for key, (variant, baseline) in claims.items():
    chapter.verdict(key, ratio(runs, variant, baseline))

# %% [markdown]
# Only heavy augmentation clearly changes the score, and it lowers it. The other effects are no larger than the
# variation between seeds, and much smaller than [the effect of post-processing](sheets). However, this is a small
# network, trained briefly on 32³ patches. At that size the same displacement curves a sheet more sharply than at 192³,
# and nearly every patch contains a sheet even without oversampling. A gain of 0.01 could go undetected, and results may
# differ for the full network on real scrolls.
#
# ## Criteria

# %% tags=["remove-input"]
min_increase = loss_increases.loc[["a hole", "a bridge"]].min(axis=None)
check(
    Criterion.at_least(
        "Min loss increase for a hole or bridge, × 10⁴", min_increase, 0.05
    ),
    Criterion.at_least(
        "Planes sampled by a float32 grid",
        sampled_plane_counts[torch.float32],
        192,
    ),
)
