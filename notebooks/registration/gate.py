# ---
# jupyter:
#   kernelspec:
#     display_name: Python 3
#     language: python
#     name: python3
# ---

# %% [markdown]
# # The gate: against SimpleITK
#
# **Is registration by self-similarity at least as accurate as the standard method, and are its gradients correct?**
#
# The standard way to align different contrasts is to maximise mutual information. Our reference method, the *oracle*,
# is SimpleITK's implementation: Mattes mutual information, with an affine and then a B-spline transform, at three
# resolutions. Its settings were tuned on other seeds and then fixed. voxbook runs with its defaults. If any criterion
# below fails, the book's build fails.

# %% tags=["parameters"]
descriptor = "ssc"  # or "module:name" for a custom descriptor

# %% tags=["hide-input"]
from pathlib import Path

from IPython.display import Markdown, display

from voxbook import Grid
from voxbook.book.figures import (
    format_criteria_table,
    format_table,
    format_trial_table,
    plot_cases,
    plot_error_maps,
)
from voxbook.evaluation.fixtures import (
    create_brainweb_slice_cases,
    create_phantom_case,
    load_gate_cases,
)
from voxbook.evaluation.gate import (
    Criterion,
    build_criteria,
    require_criteria,
    run_trial,
)
from voxbook.evaluation.gradients import (
    compute_default_gradient_error,
    compute_finite_difference_errors,
)
from voxbook.evaluation.planted import Recipe
from voxbook.io.samples import find_sample_directory
from voxbook.view.chapter import resolve_descriptor

fixtures, descriptor = Path("../../fixtures"), resolve_descriptor(descriptor)

# %% [markdown]
# ## Five cases with a ground truth
#
# Each case is a 256 × 256 phantom with 1 mm pixels and 2% noise. The transforms applied to the T1 are the identity, a
# translation of 8 pixels, a rotation of 15°, a smooth deformation (*bend*) of up to about 6 pixels, and such a
# deformation with a bias field of up to 40% in both images. The deformation is a smoothed random field, so neither
# method's B-spline can represent it exactly.

# %%
cases = load_gate_cases(fixtures)
plot_cases(cases)

# %% [markdown]
# The displacements look small, while the contrasts differ strongly.
#
# ## Accuracy
#
# We compute two root-mean-square errors (RMSE) inside the head. $T^*$ is the ground-truth transform, and $M^*$ is the
# moving image without noise or bias, scaled to $[0, 1]$:
#
# $$
# e_\text{displacement} = \operatorname{rms} \big\lVert T(x) - T^*(x) \big\rVert
# $$
#
# $$
# e_\text{image} = \operatorname{rms} \big( M(T(x)) - M^*(T^*(x)) \big).
# $$

# %%
trials = {
    name: run_trial(case, descriptor=descriptor) for name, case in cases.items()
}
Markdown(format_trial_table(trials))

# %% [markdown]
# Neither method is told which cases are rigid. voxbook estimates its stiffness from the data, so it adds almost no
# deformation in the first three. The image error has a lower bound for any method, because $M$ contains noise and bias.

# %%
plot_error_maps(cases, trials)

# %% [markdown]
# voxbook's errors are concentrated in the white matter, which has no edges, and along the scalp, where all edges are
# parallel.
#
# ## The criteria
#
# For each error measure, voxbook's maximum over the cases may exceed the oracle's by at most 15%:
#
# $$
# \max_\text{cases} e_\text{ours} \le 1.15 \max_\text{cases} e_\text{oracle} + 0.001.
# $$
#
# The maximum can hide a poor result on an easy case, so each case must also satisfy
# $e_\text{ours} \le 1.15\, e_\text{oracle} + 0.05$ pixels. Bias dominates the image error, so we repeat that comparison
# with $M^*$ instead of $M$ (*clean image*). Finally, `torch.autograd.grad` must return finite, non-zero gradients for
# both images.

# %%
criteria = build_criteria(trials)
display(Markdown(format_criteria_table(criteria)))
require_criteria(criteria)

# %% [markdown]
# ## The same gate on BrainWeb
#
# Our own phantom might favour our method. BrainWeb is a simulated head from McGill University, built from a real
# person's anatomy. This section runs if the [sample data](../../docs/measurements.md#sample-data) is available.

# %%
sample_directory = find_sample_directory()
if sample_directory:
    slice_cases = create_brainweb_slice_cases(fixtures, sample_directory)
    slice_trials = {
        name: run_trial(case, descriptor=descriptor)
        for name, case in slice_cases.items()
    }
    criteria = build_criteria(slice_trials)
    display(
        Markdown(format_trial_table(slice_trials)),
        plot_error_maps(slice_cases, slice_trials),
        Markdown(format_criteria_table(criteria)),
    )
    require_criteria(criteria)
else:
    display(Markdown("**Skipped:** this build had no sample data."))

# %% [markdown]
# ## Gradient check
#
# A finite gradient can still be incorrect. At the solution $\theta$, the derivative $F$ of the cost is zero for any
# images $I$. Differentiating $F(\theta, I) = 0$ gives the gradient of the solution, without backpropagating through the
# iterations:
#
# $$
# \frac{d\theta}{dI} = -\left(\frac{\partial F}{\partial \theta}\right)^{-1} \frac{\partial F}{\partial I}.
# $$
#
# To test it, we perturb every pixel of both images in a random direction, and also the stiffness if it is specified. We
# then repeat the whole registration, in float64 with `tol=1e-10`, and compare the finite difference with the predicted
# change. The table gives the maximum relative error over two directions. Its last column is the relative difference
# between the full gradient at the *default* settings and this exact gradient.

# %%
recipe = Recipe(seed=11, degrees=5, shift=3, bend=6, noise=0.02)
small_cases = {
    "2D": create_phantom_case(recipe, Grid.of((80, 72), 2.8)),
    "3D": create_phantom_case(recipe, Grid.of((22, 28, 24), 8.0)),
}
rows = []
for name, case in small_cases.items():
    for model, stiffness in (
        ("rigid", None),
        ("affine", None),
        ("bspline", None),
        ("bspline", 2.0),
    ):
        arguments = case.fixed, case.moving, model, stiffness
        label = f"{name} {model}" + (", given stiffness" if stiffness else "")
        rows.append(
            (
                label,
                max(compute_finite_difference_errors(*arguments, directions=2)),
                compute_default_gradient_error(*arguments),
            )
        )
display(
    Markdown(
        format_table(
            [
                "Model",
                "Against finite differences",
                "Default settings against exact",
            ],
            rows,
        )
    )
)
require_criteria(
    Criterion(f"Gradient error, {label}", error, 1e-4)
    for label, error, _ in rows
)

# %% [markdown]
# With a tight tolerance, the gradient errors are far below the limit of $10^{-4}$. At the default settings, float32 and
# the looser tolerance cost a few digits of accuracy, which is negligible for gradient-based training.
