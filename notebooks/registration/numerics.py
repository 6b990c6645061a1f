# ---
# jupyter:
#   kernelspec:
#     display_name: Python 3
#     language: python
#     name: python3
# ---

# %% [markdown]
# # ε and the numerics
#
# **Which numerical precautions does the descriptor need?**
#
# The descriptor divides by a local variance $V$, which is zero in uniform regions:
#
# $$
# d_k = \exp\left(-\frac{D_k + \varepsilon}{V + \varepsilon}\right).
# $$
#
# Cards 3 and 8 propose four precautions: an $\varepsilon$ that scales with the image intensities, clamping before the
# division, compensated summation, and fused kernels.

# %% tags=["parameters"]
profile = "quick"
seeds = None
scenarios = ["rotation", "bend", "noise + bend"]

# %% tags=["hide-input"]
from dataclasses import replace

import pandas as pd
import torch

from voxbook import SelfSimilarity
from voxbook.book.numerics import (
    ClampedDescriptor,
    compute_sum_errors,
    measure_nonfinite,
    time_kernels,
)
from voxbook.book.plots import plot_spread
from voxbook.evaluation.degenerate import create_degenerate_pairs
from voxbook.evaluation.gate import Criterion
from voxbook.evaluation.study import ratio, typical
from voxbook.view.chapter import Chapter, check, display_items, quote

chapter = Chapter("numerics", profile, seeds)
cases = chapter.cases(*scenarios)
ssc = SelfSimilarity.named("ssc", dim=2)

# %% [markdown]
# ## How large should ε be?
#
# The descriptor suppresses edges whose magnitude is much less than $\sqrt\varepsilon$. voxbook sets $\varepsilon$ to a
# fraction of the typical $V$, for each image and pyramid level. We vary that fraction over several orders of magnitude.

# %%
fractions = [1e-2, 1e-6, 1e-4, 1e-1, 1.0, 10.0]
epsilon_runs = chapter.sweep_parameter(
    "epsilon",
    {
        relative_epsilon: {
            "descriptor": replace(ssc, relative_epsilon=relative_epsilon)
        }
        for relative_epsilon in fractions
    },
    cases,
    "ε / typical V",
)

# %% [markdown]
# All fractions up to the default of 0.01 are equally accurate. Larger values begin to suppress anatomical edges.
#
# ## Constant or relative?
#
# MRI intensities have arbitrary units: one scanner writes values near 1, another near 1000, and a parameter map may
# have values near 0.001. We rescale the intensities of the same deformed pairs, and compare a relative $\varepsilon$
# with the constant $10^{-6}$.

# %% tags=["remove-input"]
chapter.predict("epsilon")

# %%
rescaled_cases = {
    (f"intensities × {scale:g}", seed): cases["bend", seed].scale_intensities(
        scale
    )
    for scale in (1e-4, 1e-3, 1, 1e3)
    for seed in chapter.seeds
}
epsilon_variants = {
    "constant": {"descriptor": replace(ssc, constant_epsilon=1e-6)},
    "relative (default)": {},
}
runs = chapter.compare("scale", epsilon_variants, rescaled_cases)
relative_ratio = ratio(
    runs, "relative (default)", "constant", ["intensities × 0.0001"]
)
chapter.verdict("epsilon", relative_ratio)

# %% [markdown]
# A constant $\varepsilon$ has no effect while the intensities are large, but causes large errors once $V$ is as small
# as $\varepsilon$. A relative $\varepsilon$ gives the same result at every scale.
#
# ## Clamp before or after the division?
#
# Without $\varepsilon$, a uniform region gives $0/0$. One can clamp $V$ to a positive minimum before dividing, or
# replace the invalid values afterwards. We test both on three images with large uniform regions, and count the NaN and
# infinite values.

# %% tags=["remove-input"]
chapter.predict("clamp")

# %%
guards = {
    "clamp after": ClampedDescriptor("after"),
    "clamp before": ClampedDescriptor("before"),
    "add ε (default)": ssc,
}
nonfinite_counts = pd.DataFrame(
    [
        (name, image, *measure_nonfinite(guard, pair[0].data))
        for name, guard in guards.items()
        for image, pair in create_degenerate_pairs().items()
    ],
    columns=[
        "guard",
        "image",
        "non-finite descriptor values",
        "non-finite gradient values",
    ],
)
display_items(nonfinite_counts)

# %% tags=["remove-input"]
nonfinite_gradient_counts = nonfinite_counts.groupby("guard")[
    "non-finite gradient values"
].sum()
chapter.verdict(
    "clamp",
    f"{nonfinite_gradient_counts['clamp after']:,} bad gradients against {nonfinite_gradient_counts['clamp before']}",
    nonfinite_gradient_counts["clamp after"]
    > 0
    == nonfinite_gradient_counts["clamp before"],
)

# %% [markdown]
# Clamping afterwards only hides the problem: the descriptors are finite, but the backward pass still differentiates the
# division by zero. Adding $\varepsilon$ is as safe as clamping first, and is differentiable everywhere, so its gradient
# is exact.
#
# ## Summation in float32
#
# Float32 has about seven significant digits, so adding 1 to $10^8$ has no effect. In a long sum, this rounding discards
# the later terms. There are three remedies. *Kahan* summation tracks the rounding error in a compensation term.
# *Pairwise* summation adds the two halves recursively, so that the operands have similar magnitudes. Or the accumulator
# can be float64. We sum squared descriptor residuals, with as many terms as a patch, a slice and a volume have.

# %% tags=["remove-input"]
chapter.predict("kahan")

# %%
case = cases["bend", chapter.seeds[0]]
squared_residuals = (ssc(case.fixed.data) - ssc(case.moving.data)).square()
sum_runs = compute_sum_errors(
    squared_residuals.numpy().ravel(), [25, 65_536, 4_000_000], chapter.seeds
)
clipped_runs = sum_runs.assign(error=sum_runs.error.clip(lower=1e-16))
display_items(plot_spread(clipped_runs, label="Relative error of the sum"))

# %% tags=["remove-input"]
max_errors = sum_runs.groupby(["variant", "scenario"]).error.max()
patch_sum_error, volume_sum_error = max_errors["one by one"][
    ["25 terms", "4,000,000 terms"]
]
chapter.verdict(
    "kahan",
    f"a plain sum is off by {patch_sum_error:.0e}",
    patch_sum_error > 1e-6,
)
kahan_time_ratio = ratio(
    sum_runs, "Kahan", "float64", ["4,000,000 terms"], "seconds"
)
quote(
    volume_sum_error=volume_sum_error, kahan_time_ratio=kahan_time_ratio.value
)

# %% [markdown]
# A patch has too few terms for rounding to matter. For a volume, sequential summation has a relative error of
# {glue:text}`volume_sum_error:.0e`, which would exceed the change in cost of an iteration near convergence. A float64
# accumulator is the most accurate, and Kahan summation takes {glue:text}`kahan_time_ratio:.1f` times as long. So
# voxbook uses float32 for patch sums and float64 for whole-image sums.
#
# ## Five implementations of the descriptor
#
# The patch mean can be computed by one *dense* convolution, or by one *separable* pass per axis, either on the whole
# image or in *tiles* that fit the CPU cache. Pairs with the same relative offset can also use one *shared* distance
# map. A *fused* kernel combines these techniques in one compiled loop, with no full-size intermediate array. We time
# SSC-12 with a five-pixel patch, on one thread.

# %% tags=["remove-input"]
chapter.predict("separable", "tiles", "fusion")

# %%
torch.set_num_threads(1)
volume = torch.rand(96, 96, 96, generator=torch.Generator().manual_seed(0))
timings = pd.concat(
    time_kernels(
        replace(SelfSimilarity.named("ssc", image.ndim), patch=1.0),
        image,
        name,
        round_count,
    )
    for name, image, round_count in [
        ("256²", case.fixed.data, 9),
        ("96³", volume, 3),
    ]
)
timings["milliseconds"] = 1000 * timings.seconds
display_items(plot_spread(timings, "milliseconds", "Milliseconds"))

# %% tags=["remove-input"]
for key, variant, baseline, at_most in [
    ("separable", "separable", "dense", 0.9),
    ("tiles", "tiled, 32", "separable", 0.9),
    ("fusion", "fused", "dense", 1 / 2.5),
]:
    time_ratio = ratio(timings, variant, baseline, ["256²"], "seconds").value
    chapter.verdict(
        key, f"{time_ratio:.2f}× the time", time_ratio <= at_most, timed=True
    )

# %% [markdown]
# The number of multiplications is a poor predictor of these times, which are dominated by memory traffic and per-call
# overhead. Separable passes reduce the arithmetic but add memory traffic, and small tiles add calls. Tiling can pay off
# only for a volume, which does not fit in the cache. Fusion removes both overheads. The verdicts refer to the 2D case
# that the cards describe. Timings depend on the hardware, so no criterion uses them.
#
# ## Criteria

# %% tags=["remove-input"]
error_by_scale = (
    runs[runs.variant != "constant"].groupby("scenario").error.mean()
)
min_error = min(typical(epsilon_runs, fraction) for fraction in fractions)
check(
    Criterion(
        "Error ratio, default / best ε",
        typical(epsilon_runs, 1e-2) / min_error,
        1.15,
    ),
    Criterion(
        "Range of the default's error across intensity scales (px)",
        error_by_scale.max() - error_by_scale.min(),
        0.01,
    ),
    Criterion(
        "Error ratio at intensity scale 0.0001, relative / constant ε",
        relative_ratio.value,
        0.9,
    ),
    Criterion(
        "Non-finite gradient values with the default",
        nonfinite_gradient_counts["add ε (default)"],
        0,
    ),
    Criterion(
        "Relative error of a sequential float32 patch sum",
        patch_sum_error,
        1e-6,
    ),
    Criterion(
        "Max difference of any kernel from the float64 reference",
        timings.difference.max(),
        1e-5,
    ),
)
