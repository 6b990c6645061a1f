# ---
# jupyter:
#   kernelspec:
#     display_name: Python 3
#     language: python
#     name: python3
# ---

# %% [markdown]
# # MIND against MIND-SSC
#
# **Does it matter which pixels a descriptor compares?**
#
# MIND compares the centre pixel with each of its neighbours, so noise in the centre affects every channel. The
# *self-similarity context* (SSC) excludes the centre, and compares the neighbours with each other. Both use the same
# formula, and differ only in the list of offset pairs $(a_k, b_k)$:
#
# $$
# D_k(x) = \operatorname*{mean}_{\text{patch}} \big(I(x + a_k) - I(x + b_k)\big)^2, \qquad
# d_k = \exp\left(-\frac{D_k + \varepsilon}{\operatorname{mean}_j D_j + \varepsilon}\right).
# $$

# %% tags=["parameters"]
profile = "quick"
seeds = None
scenarios = ["bend", "bias + bend", "noise + bend"]

# %% tags=["hide-input"]
from dataclasses import replace
from functools import partial
from itertools import product

from voxbook import Grid, SelfSimilarity
from voxbook.book.plots import plot_offset_pairs
from voxbook.evaluation.gate import Criterion
from voxbook.evaluation.study import ratio, typical
from voxbook.view.chapter import Chapter, check, quote

chapter = Chapter("descriptors", profile, seeds)
make_cases = partial(chapter.cases, *scenarios)
cases = make_cases()
chapter.predict("ssc-2d", "ssc-3d")

# %% [markdown]
# ## In 2D
#
# In 3D, twelve pairs of a voxel's six neighbours are $\sqrt 2$ apart. In 2D only four pairs are. To obtain twelve
# channels in 2D, we add the eight adjacent pairs of the pixel's 8-neighbourhood; this extension is our own. We also
# test MIND with eight neighbours, to control for the number of channels.

# %%
ssc = SelfSimilarity.named("ssc", dim=2)
neighbour_offsets = [
    offset for offset in product((-1, 0, 1), repeat=2) if any(offset)
]
descriptors = {
    "MIND-4": SelfSimilarity.named("mind", dim=2),
    "MIND-8": SelfSimilarity(
        tuple(((0, 0), offset) for offset in neighbour_offsets)
    ),
    "SSC-4": SelfSimilarity(ssc.pairs[:4]),
    "SSC-12": ssc,
}
plot_offset_pairs(descriptors)

# %% [markdown]
# Each line is one channel. Before the comparison, each descriptor's patch size and stiffness are tuned on other seeds.


# %%
def build_patch_options(descriptor, patch):
    return {"descriptor": replace(descriptor, patch=patch)}


variants = {
    name: chapter.tune(
        name,
        make_cases,
        partial(build_patch_options, candidate),
        patch=[0.3, 0.5, 0.7],
    )
    for name, candidate in descriptors.items()
}
runs = chapter.compare("2d", variants, cases)
ratio_2d = ratio(runs, "SSC-12", "MIND-4")
chapter.verdict("ssc-2d", ratio_2d)
quote(mind_8_ratio=ratio(runs, "MIND-8", "SSC-12").value)

# %% [markdown]
# SSC-12 is slightly more accurate than MIND-4. The gain is close to the card's threshold, so the verdict depends on the
# seeds. MIND-8 gains as much: its error is {glue:text}`mind_8_ratio:.2f` times that of SSC-12. The improvement
# therefore comes from the additional directions, not from excluding the centre.
#
# ## In 3D
#
# Here both descriptors use their published offset pairs. The phantoms have 2.4 mm voxels, to limit the run time.

# %%
make_3d_cases = partial(
    chapter.cases, "bend", "noise + bend", grid=Grid.of((68, 92, 76), 2.4)
)
variants = {
    label: chapter.tune(
        f"{label} in 3D",
        make_3d_cases,
        partial(build_patch_options, SelfSimilarity.named(name, dim=3)),
        patch=[0.3, 0.5, 0.7],
    )
    for label, name in {"MIND-6": "mind", "SSC-12": "ssc"}.items()
}
cases_3d = make_3d_cases(seeds=chapter.seeds[::2])
runs_3d = chapter.compare("3d", variants, cases_3d, "Displacement RMSE (mm)")
ratio_3d = ratio(runs_3d, "SSC-12", "MIND-6")
chapter.verdict("ssc-3d", ratio_3d)

# %% [markdown]
# With the published offset pairs, SSC has no advantage in 3D. Each B-spline control point averages over so many voxels
# that noise in the centre voxel has little effect.
#
# ## Patch size and dilation
#
# A wider patch suppresses more noise, and longer offsets (*dilation*) capture larger structures. Both also mix adjacent
# edges, whose relative magnitudes differ between the contrasts. We vary each parameter for SSC-12.

# %%
patch_sizes = [0.5, 0.0, 0.3, 0.7, 1.0, 1.5]
patch_runs = chapter.sweep_parameter(
    "patch",
    {size: build_patch_options(ssc, size) for size in patch_sizes},
    cases,
    "Patch standard deviation (px)",
    log="y",
)

# %% [markdown]
# Wide patches increase the error: at 1.5 px it is {glue:text}`wide_patch_ratio:.1f` times that of the default. On the
# phantom, a patch narrower than the default ½ px is at least as accurate, but it needs more iterations, and it is less
# accurate on BrainWeb in the full run.

# %%
dilation_runs = chapter.sweep_parameter(
    "dilation",
    {
        dilation: {"descriptor": SelfSimilarity.named("ssc", 2, dilation)}
        for dilation in (1, 2, 3)
    },
    cases,
    "Dilation (px)",
    log="y",
)

# %% tags=["remove-cell"]
wide_patch_ratio, dilation_ratio = (
    ratio(patch_runs, 1.5, 0.5),
    ratio(dilation_runs, 3, 1),
)
quote(
    wide_patch_ratio=wide_patch_ratio.value, dilation_ratio=dilation_ratio.value
)

# %% [markdown]
# A dilation of 3 gives {glue:text}`dilation_ratio:.1f` times the error. The pyramid already provides the capture range,
# so the finest level should use the shortest offsets.
#
# ## Criteria

# %% tags=["remove-input"]
min_patch_error = min(typical(patch_runs, size) for size in patch_sizes)
check(
    Criterion("Error ratio in 2D, SSC-12 / MIND", ratio_2d.value, 1.05),
    Criterion("Error ratio in 3D, SSC-12 / MIND", ratio_3d.value, 1.1),
    Criterion("Error of SSC-12 in 2D (px)", typical(runs, "SSC-12"), 0.5),
    Criterion(
        "Error ratio, default / best patch size",
        typical(patch_runs, 0.5) / min_patch_error,
        1.15,
    ),
    Criterion.at_least(
        "Error ratio, dilation 3 / dilation 1", dilation_ratio.value, 1
    ),
)
