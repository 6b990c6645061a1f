# ---
# jupyter:
#   kernelspec:
#     display_name: Python 3
#     language: python
#     name: python3
# ---

# %% [markdown]
# # Gating with mutual information
#
# **Does a small mutual-information term help the descriptors to recover large rotations?**
#
# A descriptor depends only on pixels within a radius of two. Mutual information (MI) uses the joint histogram of the
# whole images, so it may have a larger capture range. Cards 4 and 10 add it with weight 0.1 on the two coarsest levels
# only (*gating*).

# %% tags=["parameters"]
profile = "quick"
seeds = None
weight = 0.1

# %% tags=["hide-input"]
from functools import partial

import numpy as np
import pandas as pd

from voxbook.book.plots import format_success_table, plot_curves
from voxbook.evaluation.fixtures import create_phantom_case
from voxbook.evaluation.gate import Criterion
from voxbook.evaluation.oracle import compute_mattes_information
from voxbook.evaluation.planted import Recipe
from voxbook.evaluation.study import compare_variants, ratio
from voxbook.variants import (
    Descriptors,
    Method,
    MutualInformation,
    mutual_information,
)
from voxbook.view.chapter import Chapter, check, display_items, quote

chapter = Chapter("information", profile, seeds)

# %% [markdown]
# ## A differentiable MI
#
# MI measures the statistical dependence between the fixed intensity $f$ and the moving intensity $m$:
#
# $$
# \text{MI} = \sum_{f, m} p(f, m) \ln \frac{p(f, m)}{p(f)\, p(m)} .
# $$
#
# For two aligned images of two equally frequent tissues, MI is $\ln 2$, whichever tissue is brighter in each. For
# independent images it is 0. An ordinary histogram $p$ is piecewise constant in the intensities. Mattes's formulation
# distributes each moving intensity over four bins with a cubic B-spline, which makes MI differentiable. We first check
# our PyTorch implementation against SimpleITK's.

# %%
cases = chapter.cases("shift", "bend", "bias + bend", seeds=chapter.seeds[:1])
mi_values = pd.DataFrame(
    {
        "case": name,
        "bins": bins,
        "ours": mutual_information(
            case.fixed.data, case.moving.data, bins=bins
        ).item(),
        "SimpleITK": compute_mattes_information(case.fixed, case.moving, bins),
    }
    for (name, _), case in cases.items()
    for bins in (16, 64)
)
mi_values["difference"] = (mi_values.ours - mi_values.SimpleITK).abs()
display_items(mi_values)

# %% [markdown]
# ## Success rate by rotation angle
#
# We rotate a phantom by increasing angles, and fit a rigid transform starting from the identity. By default voxbook
# searches over several initial angles; passing `initial` disables that search. A run succeeds if its error is below one
# pixel.

# %% tags=["remove-input"]
chapter.predict("gating", "information-rotation")

# %%
angles = [15, 30, 45, 55, 65, 80]


def make_rotation_cases(seeds):
    return {
        (f"{angle}°", seed): create_phantom_case(
            Recipe(seed, angle, shift=5, noise=0.02)
        )
        for angle in angles
        for seed in seeds
    }


def build_rigid_options(*measures):
    method = Method(measures=measures)
    return {"model": "rigid", "initial": np.eye(3), "method": method}


def build_gated_options(bins, weight=weight):
    coarse_mi = MutualInformation(bins=bins, weight=weight, on=(0, 1))
    return build_rigid_options(Descriptors(), coarse_mi)


def build_rigid_mi_options(bins):
    return build_rigid_options(MutualInformation(bins=bins))


bins = [8, 16, 32]
variants = {
    "descriptors": build_rigid_options(Descriptors()),
    "gated": chapter.tune(
        "gated", make_rotation_cases, build_gated_options, bins=bins
    ),
    "gated, tuned weight": chapter.tune(
        "any weight",
        make_rotation_cases,
        build_gated_options,
        bins=bins,
        weight=[0.3, 1, 3],
    ),
    "MI alone": chapter.tune(
        "MI alone, rigid",
        make_rotation_cases,
        build_rigid_mi_options,
        bins=bins,
    ),
    "with the search (default)": {"model": "rigid"},
}
runs = compare_variants(variants, make_rotation_cases(chapter.seeds))

# %% tags=["hide-input"]
runs["angle"] = runs.scenario.str.rstrip("°").astype(int)
runs["found"] = 100.0 * (runs.error < 1)
success_rates = runs.pivot_table("found", "angle", "variant", sort=False)
display_items(
    plot_curves(
        {"": dict(success_rates.items())}, "Rotation (°)", "Success rate (%)"
    )
)
display_items(format_success_table(runs))
runs = chapter.store_runs("rotation", runs, format_success_table)

# %% tags=["remove-input"]
success_at_15 = success_rates.loc[15]
chapter.verdict(
    "gating",
    f"{success_at_15['descriptors']:.0f}% without, {success_at_15['gated']:.0f}% with",
    success_at_15["descriptors"] < 95 < success_at_15["gated"],
)
failure_rate = 100 - success_at_15["MI alone"]
chapter.verdict(
    "information-rotation", f"{failure_rate:.0f}% fail", failure_rate >= 20
)

# %% [markdown]
# At 15° the descriptors alone already succeed, because their capture range on the coarsest level is much larger. At the
# largest angles, MI does succeed more often than the descriptors. But the search over initial angles covers the whole
# range, so voxbook uses the search and no MI term.
#
# ## MI alone, and as a fallback
#
# We now test deformations. MI can replace the descriptors with the same solver, B-spline and stiffness estimation. Card
# 2 proposes MI as a fallback when both bias and deformation are present, so one variant uses MI on the finest level and
# is tuned for that scenario alone. The last variant, which no card proposes, adds MI to the descriptors on every level.

# %% tags=["remove-input"]
chapter.predict("versus-information", "fallback")


# %%
def build_mi_options(bins):
    return {"method": Method(measures=[MutualInformation(bins=bins)])}


def build_fallback_options(bins):
    finest_level_mi = MutualInformation(bins=bins, on=(-1,))
    return {
        "method": Method(
            measures=[Descriptors(on=(-2, -3, -4)), finest_level_mi]
        )
    }


def build_combined_options(weight):
    combined_measures = [Descriptors(), MutualInformation(weight=weight)]
    return {"method": Method(measures=combined_measures)}


make_cases = partial(chapter.cases, "bend", "noise + bend", "bias + bend")
make_biased_cases = partial(chapter.cases, "bias + bend")
bins = [16, 32, 64]
variants = {
    "descriptors (default)": chapter.tune("descriptors", make_cases),
    "MI alone": chapter.tune(
        "MI alone", make_cases, build_mi_options, bins=bins
    ),
    "MI as fallback": chapter.tune(
        "fallback", make_biased_cases, build_fallback_options, bins=bins
    ),
    "both throughout": chapter.tune(
        "both", make_cases, build_combined_options, weight=[0.3, 1, 3]
    ),
}
deformation_runs = chapter.compare("bends", variants, make_cases())

# %% tags=["remove-input"]
default_name = "descriptors (default)"
fallback_ratio = ratio(
    deformation_runs, "MI as fallback", default_name, ["bias + bend"]
)
chapter.verdict(
    "versus-information", ratio(deformation_runs, default_name, "MI alone")
)
chapter.verdict("fallback", fallback_ratio)
quote(
    unbiased_ratio=ratio(
        deformation_runs, "MI alone", default_name, ["bend"]
    ).value,
    biased_ratio=ratio(
        deformation_runs, "MI alone", default_name, ["bias + bend"]
    ).value,
    combined_ratio=ratio(
        deformation_runs, "both throughout", default_name
    ).value,
    combined_time_ratio=ratio(
        deformation_runs, "both throughout", default_name, column="seconds"
    ).value,
)

# %% [markdown]
# Without bias, MI is competitive, with {glue:text}`unbiased_ratio:.1f` times the error of the descriptors. With bias it
# has {glue:text}`biased_ratio:.1f` times their error, because the intensity of a tissue then varies across the image.
# The fallback would therefore apply exactly where MI is least accurate. Combining both on every level gives
# {glue:text}`combined_ratio:.2f` times the error and takes {glue:text}`combined_time_ratio:.1f` times as long.
#
# ## Criteria

# %% tags=["remove-input"]
success_with_search = success_rates["with the search (default)"]
check(
    Criterion(
        "Difference from SimpleITK's MI (nats)",
        mi_values.difference.max(),
        1e-4,
    ),
    Criterion.at_least(
        "Success rate at 30° without search or MI (%)",
        success_rates["descriptors"][30],
        95,
    ),
    Criterion.at_least(
        "Success rate at 30° with MI alone (%)",
        success_rates["MI alone"][30],
        80,
    ),
    Criterion.at_least(
        "Min success rate with the search (%)", success_with_search.min(), 95
    ),
    Criterion.at_least(
        "Error ratio, MI fallback / default", fallback_ratio.value, 1
    ),
)
