# ---
# jupyter:
#   kernelspec:
#     display_name: Python 3
#     language: python
#     name: python3
# ---

# %% [markdown]
# # Multi-scale MIND
#
# **Is it better to optimise four scales jointly than sequentially?**
#
# voxbook uses an image *pyramid*: it solves at pixel sizes of 8, 4, 2 and 1 mm in turn, and each level's cost uses only
# that level's images. Card 6 combines all levels in one weighted cost:
#
# $$
# C = \sum_{\sigma \in \{8, 4, 2, 1\}} w_\sigma
# \operatorname{mean} \rho\big(d[G_\sigma * M \circ T] - d[G_\sigma * F]\big),
# \qquad w = 0.4,\ 0.3,\ 0.2,\ 0.1 .
# $$
#
# Here $G_\sigma$ is a Gaussian blur of $\sigma$ pixels followed by downsampling by $\sigma$, and $\rho$ is the robust
# loss.

# %% tags=["parameters"]
profile = "quick"
seeds = None
scenarios = ["rotation", "bend", "bias + bend"]

# %% tags=["hide-input"]
from functools import partial

from voxbook.evaluation.gate import Criterion
from voxbook.evaluation.study import ratio, typical
from voxbook.variants import (
    Descriptors,
    DistrustBias,
    Method,
    StoredFields,
    multi_scale,
)
from voxbook.view.chapter import Chapter, check, quote

chapter = Chapter("multiscale", profile, seeds)
make_cases = partial(chapter.cases, *scenarios)
chapter.predict("multi-scale", "multi-scale-iterations")

# %% [markdown]
# ## Four scales in one cost
#
# We test the weights in the card's order and in reverse. voxbook's pyramid uses less blur than the card specifies, so
# the first variant adds blur to reach $\sigma = 1, 2, 4, 8$. For the other two, the added blur is tuned.


# %%
def build_multiscale_options(weights, blur):
    return {"method": Method(measures=multi_scale(weights), smoothing=blur)}


build_coarse_weighted_options = partial(
    build_multiscale_options, [0.4, 0.3, 0.2, 0.1]
)
build_fine_weighted_options = partial(
    build_multiscale_options, [0.1, 0.2, 0.3, 0.4]
)
blur_sigmas = [0, 0.4, 0.8]
default_options = chapter.tune("one scale", make_cases)
variants = {
    "one scale (default)": default_options,
    "as on the card": chapter.tune(
        "card", make_cases, build_coarse_weighted_options, blur=[0.8]
    ),
    "coarse counts most": chapter.tune(
        "coarse", make_cases, build_coarse_weighted_options, blur=blur_sigmas
    ),
    "fine counts most": chapter.tune(
        "fine", make_cases, build_fine_weighted_options, blur=blur_sigmas
    ),
}
runs = chapter.compare("sum", variants, make_cases())

# %% tags=["remove-input"]
deformation_scenarios = [name for name in scenarios if "bend" in name]
compute_ratio_to_default = partial(ratio, runs, baseline="one scale (default)")
coarse_weighted_ratio = compute_ratio_to_default(
    "coarse counts most", scenarios=deformation_scenarios
)
fine_weighted_ratio = compute_ratio_to_default(
    "fine counts most", scenarios=deformation_scenarios
)
chapter.verdict("multi-scale", coarse_weighted_ratio)
chapter.verdict(
    "multi-scale-iterations",
    compute_ratio_to_default("coarse counts most", column="iterations"),
)
quote(
    fine_weighted_ratio=fine_weighted_ratio.value,
    fine_weighted_time_ratio=compute_ratio_to_default(
        "fine counts most", column="seconds"
    ).value,
)

# %% [markdown]
# The card's weights increase the error. Blurring merges the thin layers of the scalp differently in T1 and T2, which
# moves the optimum of the coarse levels away from the true alignment. These levels are useful for initialisation, but
# should not be part of the final cost. With the weights reversed, the error on deformations is
# {glue:text}`fine_weighted_ratio:.2f` times that of the default, and the run takes
# {glue:text}`fine_weighted_time_ratio:.1f` times as long. On BrainWeb in the full run, that variant is less accurate
# than the default.
#
# ## Pooling or recomputing descriptors at coarse levels
#
# Coarse descriptors can be computed from the downsampled image (*afresh*), or by downsampling the full-resolution
# descriptors (*pooled*). Pooled descriptors must be stored and warped, which [causes its own error](solver). To control
# for that, we add a variant that stores and warps the recomputed descriptors, and we exclude rotations. To measure the
# coarse levels alone, we stop at 2 mm.

# %% tags=["remove-input"]
chapter.predict("recompute")


# %%
def build_coarse_level_options(measure):
    return {"method": Method(measures=[measure], dropped_levels=(0, 1))}


make_cases = partial(chapter.cases, "shift", "bend", "noise + bend")
measures = {
    "pooled, stored": StoredFields(pooled=True),
    "afresh, stored": StoredFields(),
    "afresh (default)": Descriptors(),
}
variants = {
    name: chapter.tune(
        name, make_cases, partial(build_coarse_level_options, measure)
    )
    for name, measure in measures.items()
}
pooling_runs = chapter.compare("pooling", variants, make_cases())
recomputed_ratio = ratio(pooling_runs, "afresh (default)", "pooled, stored")
chapter.verdict("recompute", recomputed_ratio)
quote(
    stored_ratio=ratio(pooling_runs, "afresh, stored", "pooled, stored").value
)

# %% [markdown]
# Recomputing is more accurate, as the card predicts, but for a different reason. When both are stored, recomputed
# descriptors have {glue:text}`stored_ratio:.1f` times the error of pooled ones, because pooling is less affected by
# merged layers. Recomputing is better overall only because it can be done after warping, at every iteration.
#
# ## Downweighting biased voxels
#
# The card's *mask-aware* variant estimates the log bias field $b$ and gives each pixel's cost the weight
# $w = \exp(-(b / \text{tolerance})^2)$. The remaining weight, $1 - w$, goes to the mean cost of the surrounding pixels.

# %% tags=["remove-input"]
chapter.predict("mask-aware")


# %%
def build_mask_aware_options(tolerance):
    return {"method": Method(prepare=DistrustBias(tolerance))}


make_cases = partial(chapter.cases, "bias + bend")
variants = {
    "default": chapter.tune("unmasked", make_cases),
    "mask-aware": chapter.tune(
        "mask-aware",
        make_cases,
        build_mask_aware_options,
        tolerance=[0.1, 0.2, 0.4],
    ),
}
mask_aware_ratio = ratio(
    chapter.compare("masking", variants, make_cases()), *reversed(variants)
)
chapter.verdict("mask-aware", mask_aware_ratio)

# %% [markdown]
# The weighting brings no benefit. A smooth bias field scales $D_k$ and $V$ by the same factor, so the descriptor is
# already nearly invariant to it.
#
# ## Criteria

# %% tags=["remove-input"]
check(
    Criterion.at_least(
        "Error ratio on deformations, card's weights / default",
        coarse_weighted_ratio.value,
        1,
    ),
    Criterion(
        "Error of the default on deformations (px)",
        typical(runs, "one scale (default)", deformation_scenarios),
        0.4,
    ),
    Criterion(
        "Error at 2 mm with pooled descriptors (px)",
        typical(pooling_runs, "pooled, stored"),
        1,
    ),
    Criterion.at_least(
        "Error ratio, mask-aware / default", mask_aware_ratio.value, 0.9
    ),
)
