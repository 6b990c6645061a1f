# ---
# jupyter:
#   kernelspec:
#     display_name: Python 3
#     language: python
#     name: python3
# ---

# %% [markdown]
# # Robust weights
#
# **How should we treat pixels where the two contrasts disagree?**
#
# Some edges are visible in only one contrast. There the descriptors differ even at the true alignment, and these
# outliers dominate a least-squares fit. A *robust loss* $\rho$ of the residual norm $r$ limits their influence. With a
# width parameter $c$:
#
# $$
# \rho_\text{Huber} = \begin{cases} r^2 / 2 & r \le c \\ c\,r - c^2 / 2 & r > c \end{cases}
# \qquad\qquad
# \rho_\text{Cauchy} = \frac{c^2}{2} \ln\left(1 + \frac{r^2}{c^2}\right).
# $$

# %% tags=["parameters"]
profile = "quick"
seeds = None
scenarios = ["rotation", "bias + bend", "noise + bend"]

# %% tags=["hide-input"]
from functools import partial

import pandas as pd
import torch

from voxbook.book.plots import plot_curves
from voxbook.evaluation.battery import Battery
from voxbook.evaluation.fixtures import load_recipes
from voxbook.evaluation.gate import Criterion
from voxbook.evaluation.study import ratio
from voxbook.registration.objectives.robust_losses import Loss
from voxbook.variants import (
    Descriptors,
    InverseDescriptorVariance,
    Method,
    Robust,
    inverse_local_variance,
    uniform,
)
from voxbook.view.chapter import Chapter, check, display_items, quote

chapter = Chapter("robust", profile, seeds)
make_cases = partial(chapter.cases, *scenarios)
cases = make_cases()

residuals = torch.linspace(0, 4, 81)
loss_derivatives = {"Least squares": pd.Series(residuals, residuals.numpy())}
for name, is_huber in {"Huber": True, "Cauchy": False}.items():
    loss_derivatives[name] = pd.Series(
        residuals * Loss(is_huber, 1.0)(residuals**2)[1], residuals.numpy()
    )
plot_curves(
    {"": loss_derivatives}, "Residual r / c", "Loss derivative dρ/dr", marker=""
)

# %% [markdown]
# As the residual grows, the derivative of the Huber loss becomes constant, while that of the Cauchy loss tends to zero.
#
# ## Choosing the loss and its width
#
# The cards specify the width in *MADs*: the median absolute deviation of the residuals at the start of each level,
# scaled to equal the standard deviation for Gaussian noise. Card 2 also *anneals* the width, $c = c_0 \cdot 2^L$ at $L$
# levels above the finest, so that coarse levels downweight fewer residuals. voxbook's default is the Cauchy loss with a
# constant width, which is possible because descriptor values always lie between 0 and 1.

# %% tags=["remove-input"]
chapter.predict("huber", "cauchy", "cauchy-huber")


# %%
def build_loss_options(kind, width=1.0, in_mads=True, growth=1.0):
    robust = Robust(kind, width, in_mads, growth)
    return {"method": Method(measures=[Descriptors(robust=robust)])}


build_huber_options = partial(build_loss_options, "huber")
build_annealed_options = partial(build_loss_options, "cauchy", growth=2.0)
tune = partial(chapter.tune, cases=make_cases)
default_options = tune("constant Cauchy")
variants = {
    "least squares": tune(
        "squares", build=partial(build_loss_options, "squares")
    ),
    "Huber, 1.345 MAD": tune(
        "Huber 1.345", build=build_huber_options, width=[1.345]
    ),
    "Huber, tuned": tune(
        "Huber", build=build_huber_options, width=[0.3, 0.7, 1.345, 3]
    ),
    "Cauchy, annealed": tune(
        "annealed", build=build_annealed_options, width=[0.5, 1, 2, 4]
    ),
    "Cauchy, constant (default)": default_options,
}
runs = chapter.compare("losses", variants, cases)

# %% tags=["remove-input"]
chapter.verdict("huber", ratio(runs, "Huber, 1.345 MAD", "least squares"))
chapter.verdict(
    "cauchy", ratio(runs, "Cauchy, annealed", "least squares", ["bias + bend"])
)
chapter.verdict("cauchy-huber", ratio(runs, "Cauchy, annealed", "Huber, tuned"))
least_squares_ratio = ratio(runs, "Cauchy, constant (default)", "least squares")
deformation_scenarios = [name for name in scenarios if "bend" in name]
annealed_ratio = ratio(
    runs,
    "Cauchy, constant (default)",
    "Cauchy, annealed",
    deformation_scenarios,
)
quote(
    least_squares_ratio=least_squares_ratio.value,
    annealed_ratio=annealed_ratio.value,
)

# %% [markdown]
# Every robust loss is clearly more accurate than least squares; the default has {glue:text}`least_squares_ratio:.2f`
# times its error. The differences between the robust losses are small. Annealed Cauchy is the most accurate on rigid
# phantom pairs, where all errors are hundredths of a pixel. On deformations the default has
# {glue:text}`annealed_ratio:.2f` times its error, and on BrainWeb in the full run the two are equally accurate. A
# constant width needs no extra pass over the images, so it remains the default.
#
# ## Inverse-variance weighting
#
# Card 2 also divides each squared residual by a variance, which has two interpretations with opposite effects. The
# image's *local variance* $V$ is large at edges, so dividing by it emphasises uniform regions. The *descriptor's*
# variance under noise is proportional to $1/V$, so dividing by that emphasises edges. voxbook's default approximates
# the second with a threshold: it excludes pixels whose $V$ is at or below the noise level.

# %% tags=["remove-input"]
chapter.predict("variance-weights")


# %%
def build_weighting_options(weighting):
    return {"method": Method(weighting=weighting)}


def build_descriptor_variance_options(knee):
    return build_weighting_options(InverseDescriptorVariance(knee))


variants = {
    "equal": tune("equal", build=partial(build_weighting_options, uniform)),
    "1 / local variance": tune(
        "local", build=partial(build_weighting_options, inverse_local_variance)
    ),
    "1 / descriptor's variance": tune(
        "descriptor's",
        build=build_descriptor_variance_options,
        knee=[0.5, 2, 8],
    ),
    "above noise (default)": default_options,
}
runs = chapter.compare("weights", variants, cases)
chapter.verdict("variance-weights", ratio(runs, "1 / local variance", "equal"))
above_noise_ratio = ratio(runs, "above noise (default)", "equal")
quote(
    descriptor_variance_ratio=ratio(
        runs, "1 / descriptor's variance", "equal"
    ).value,
    above_noise_ratio=above_noise_ratio.value,
)

# %% [markdown]
# Dividing by the local variance, as the card literally says, increases the error. Dividing by the descriptor's variance
# gives {glue:text}`descriptor_variance_ratio:.2f` times the error of equal weights, and the default threshold gives
# {glue:text}`above_noise_ratio:.2f` times.
#
# ## Choosing the width by the worst case
#
# Card 9 selects $c_0$ from 0.5, 1 and 2 MADs. It minimises the maximum, over the [battery's](battery) 60 cases, of the
# ratio between voxbook's error and the SimpleITK oracle's error on the same case. A quick build uses 16 of the cases.

# %% tags=["remove-input"]
chapter.predict("worst-case-width")

# %%
width_variants = {
    f"annealed, c₀ = {base_width}": build_annealed_options(base_width)
    for base_width in (0.5, 1, 2)
}
groups = list(load_recipes(chapter.fixtures, "battery"))
battery = Battery.of(chapter.fixtures, groups if chapter.full else groups[1::4])
table = battery.compare_variants(
    width_variants | {"default": {"model": "bspline"}}
)
display_items(table)

# %% tags=["remove-input"]
table = table.set_index("variant")
max_oracle_ratios = table["worst ratio to the oracle"]
best_variant = max_oracle_ratios[list(width_variants)].idxmin()
chapter.verdict(
    "worst-case-width",
    f"{max_oracle_ratios[best_variant]:.2f}× with {best_variant}",
    max_oracle_ratios[best_variant] <= 1.1,
)

# %% [markdown]
# Within this range the width has little effect. The selection rule is also unreliable: a single case determines the
# result, and the ratio is largest where the oracle's error happens to be very small, not where voxbook's error is
# large.
#
# ## Criteria

# %% tags=["remove-input"]
mean_errors = table["mean error (px)"]
check(
    Criterion(
        "Error ratio, default / least squares", least_squares_ratio.value, 0.95
    ),
    Criterion(
        "Error ratio on deformations, default / annealed Cauchy",
        annealed_ratio.value,
        1.15,
    ),
    Criterion(
        "Error ratio, default / equal weights", above_noise_ratio.value, 0.95
    ),
    Criterion(
        "Ratio of mean errors on the battery, default / selected c₀",
        mean_errors["default"] / mean_errors[best_variant],
        1.1,
    ),
)
