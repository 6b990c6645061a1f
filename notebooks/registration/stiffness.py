# ---
# jupyter:
#   kernelspec:
#     display_name: Python 3
#     language: python
#     name: python3
# ---

# %% [markdown]
# # Stiffness and bias
#
# **How stiff should the spline be, and can that be estimated from the images?**
#
# A free-form transform $T(x) = A(x + u(x))$ has hundreds of parameters, enough to overfit noise. The cost therefore
# includes a bending-energy penalty $R$, whose weight $\lambda$ we call the *stiffness*:
#
# $$
# C = C_\text{data} + \lambda \, R, \qquad
# R \propto \operatorname{mean} \sum_{i, j}
# \left\lVert \frac{\partial^2 u}{\partial x_i \, \partial x_j} \right\rVert^2 .
# $$

# %% tags=["parameters"]
profile = "quick"
seeds = None
scenarios = ["rotation", "bend", "noise + bend"]

# %% tags=["hide-input"]
from functools import partial
from math import inf

from voxbook import register
from voxbook.book.figures import plot_image_rows
from voxbook.book.plots import plot_l_curve, plot_spread
from voxbook.evaluation.gate import Criterion
from voxbook.evaluation.study import compare_variants, ratio, typical
from voxbook.variants import CorrectBias, LCurve, Method
from voxbook.view.chapter import Chapter, check, display_items, quote

chapter = Chapter("stiffness", profile, seeds)
make_cases = partial(chapter.cases, *scenarios)
cases = make_cases()

# %% [markdown]
# ## No fixed stiffness suits every pair

# %%
stiffnesses = [0.25, 1, 4, 16, 128, 1024, 16384]
sweep_runs = chapter.sweep_parameter(
    "fixed",
    {stiffness: {"stiffness": stiffness} for stiffness in stiffnesses},
    cases,
    "Stiffness λ",
)

# %% [markdown]
# A rigid pair is registered best with the highest stiffness, and a deformed pair with a low one. So the stiffness must
# be estimated from the data.
#
# ## L-curve against maximum marginal likelihood
#
# The *L-curve* method solves for many values of $\lambda$ and plots the bending energy against the data cost. Ideally
# the curve is L-shaped, and its corner marks where more deformation no longer improves the fit.
#
# voxbook instead uses *maximum marginal likelihood*. It models the true deformation as a Gaussian random field and the
# residuals as noise, and selects the $\lambda$ under which the data are most probable. If $s^2$ is the noise variance
# and $\gamma$ is the effective number of parameters that the images determine, then
#
# $$
# \lambda = \frac{s^2 \gamma}{2 R} .
# $$
#
# If noise alone explains the fitted bending energy $R$, then $\lambda$ grows without bound. The estimate needs no extra
# solves.

# %% tags=["remove-input"]
chapter.predict("l-curve")

# %% tags=["hide-input"]
traces = {}
for name in scenarios:
    case, traces[name] = cases[name, chapter.seeds[0]], []
    rule = LCurve(report=traces[name].append)
    register(case.fixed, case.moving, method=Method(stiffness_rule=rule))
plot_l_curve({name: levels[-1] for name, levels in traces.items()})

# %% [markdown]
# The circle marks the corner, defined as the point furthest from the line between the curve's endpoints. It depends on
# the range of stiffnesses, so we also tune the maximum of that range.


# %%
def build_l_curve_options(stiffest):
    return {"method": Method(stiffness_rule=LCurve(stiffest=stiffest))}


rules = {
    "likelihood (default)": {},
    "L-curve": chapter.tune(
        "L-curve", make_cases, build_l_curve_options, stiffest=[16, 64, 1024]
    ),
}
runs = chapter.compare("rules", rules, cases)
l_curve_ratio = ratio(runs, "L-curve", "likelihood (default)")
chapter.verdict("l-curve", l_curve_ratio)

# %% tags=["remove-cell"]
deformation_scenarios = [name for name in scenarios if "bend" in name]
best_fixed_error = min(
    typical(sweep_runs, stiffness, deformation_scenarios)
    for stiffness in stiffnesses
)
automatic_ratio = (
    typical(runs, "likelihood (default)", deformation_scenarios)
    / best_fixed_error
)
quote(automatic_ratio=automatic_ratio)

# %% [markdown]
# The L-curve method always selects a corner, even for a rigid pair, which needs no deformation. On deformations,
# maximum marginal likelihood gives {glue:text}`automatic_ratio:.2f` times the error of the best fixed stiffness,
# selected using the ground truth.
#
# ## The guard against folding
#
# Where the Jacobian determinant $\det \nabla T$ is zero or negative, the transform *folds* and is not invertible.
# voxbook checks the determinant after each level. If it is below 0.1, the level is solved again with four times the
# stiffness. To cause folding, we set a stiffness that is far too low.

# %% tags=["remove-input"]
chapter.predict("folding")

# %%
low_stiffness_options = {"stiffness": 0.002}
guard_variants = {
    "unguarded": low_stiffness_options
    | {"method": Method(least_jacobian=-inf)},
    "guarded (default)": low_stiffness_options,
}
folding_runs = compare_variants(
    guard_variants, chapter.cases("bend", "noise + bend")
)
folding_runs = chapter.select_phantom_runs(folding_runs)
display_items(
    plot_spread(folding_runs, "jacobian", "Min Jacobian determinant", log=False)
)

# %% tags=["remove-input"]
folded_counts = (folding_runs.jacobian <= 0).groupby(folding_runs.variant).sum()
chapter.verdict(
    "folding",
    f"{folded_counts['unguarded']} of {len(folding_runs) // 2} fold; guarded, {folded_counts['guarded (default)']}",
    folded_counts["unguarded"] > 0 == folded_counts["guarded (default)"],
)
quote(min_jacobian=runs[runs.variant != "L-curve"].jacobian.min())

# %% [markdown]
# With the automatic stiffness, these cases do not trigger the guard: the minimum determinant was
# {glue:text}`min_jacobian:.2f`.
#
# ## Bias correction before registration
#
# The sensitivity of a scanner's coils varies across the image, which multiplies the intensities by a smooth *bias
# field*. Card 4 removes it before registration, modelled as the exponential of a cubic polynomial with ten
# coefficients. We fit the coefficients that make the peaks of the intensity histogram sharpest.

# %% tags=["remove-input"]
chapter.predict("bias-correction")

# %% tags=["hide-input"]
make_cases = partial(chapter.cases, "bias + bend", "strong bias + bend")
cases = make_cases()
case = cases["strong bias + bend", chapter.seeds[0]]
corrected, _ = CorrectBias()(case.moving)
images = [case.clean_moving, case.moving, corrected]
plot_image_rows(
    {"": [image.numpy() for image in images]},
    ["Without bias", "Biased", "Corrected"],
)

# %% [markdown]
# The correction removes much of the bias, but not all. This bias field is smoothed noise, which a cubic polynomial
# cannot represent exactly.


# %%
def build_bias_correction_options(degree):
    return {"method": Method(prepare=CorrectBias(degree))}


variants = {
    "as they are (default)": chapter.tune("uncorrected", make_cases),
    "corrected": chapter.tune(
        "corrected", make_cases, build_bias_correction_options, degree=[2, 3, 5]
    ),
}
bias_runs = chapter.compare("bias", variants, cases)
compute_correction_ratio = partial(ratio, bias_runs, *reversed(variants))
chapter.verdict("bias-correction", compute_correction_ratio())

# %% [markdown]
# At 40% bias, correction has no benefit, because the descriptor already normalises the local intensity scale. At 80%,
# the darkest regions approach the noise level and correction can help, most clearly on BrainWeb in the full run. It
# takes longer than the registration itself, so it is disabled by default.
#
# ## Criteria

# %% tags=["remove-input"]
check(
    Criterion(
        "Error ratio on deformations, automatic / best fixed stiffness",
        automatic_ratio,
        1.35,
    ),
    Criterion(
        "Error of the automatic stiffness on rigid pairs (px)",
        typical(runs, "likelihood (default)", ["rotation"]),
        0.05,
    ),
    Criterion.at_least(
        "Error ratio, L-curve / default", l_curve_ratio.value, 1
    ),
    Criterion.at_least(
        "Runs with folding, without the guard", folded_counts["unguarded"], 1
    ),
    Criterion(
        "Runs with folding, with the guard",
        folded_counts["guarded (default)"],
        0,
    ),
    Criterion.at_least(
        "Error ratio at 40% bias, corrected / uncorrected",
        compute_correction_ratio(["bias + bend"]).value,
        0.85,
    ),
)
