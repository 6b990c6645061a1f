# ---
# jupyter:
#   kernelspec:
#     display_name: Python 3
#     language: python
#     name: python3
# ---

# %% [markdown]
# # Gradients
#
# **How do we differentiate through a solver, exactly and with little memory?**
#
# To train a model whose output is an input to registration, we need the derivative of the solution $\theta$ with
# respect to an input $I$. At the solution, the gradient $g$ of the cost is zero for any input. Differentiating
# $g(\theta, I) = 0$ gives
#
# $$
# \frac{d\theta}{dI} = -A^{-1} \frac{\partial g}{\partial I}, \qquad A = \frac{\partial g}{\partial \theta} .
# $$
#
# For example, the cost $(\theta - 2I)^2 / 2$ has $g = \theta - 2I$, so $d\theta / dI = 2$, whichever solver found the
# minimum.

# %% tags=["parameters"]
profile = "quick"
seeds = None
landmarks = 30

# %% tags=["hide-input"]
from functools import partial

import pandas as pd

from voxbook import Grid
from voxbook.book.adjoints import compute_adjoint_errors, learn_stiffness
from voxbook.book.plots import format_study_table, plot_curves, plot_spread
from voxbook.evaluation.gate import Criterion
from voxbook.evaluation.study import (
    compare_variants,
    measure_registration,
    ratio,
    typical,
)
from voxbook.variants import (
    Anderson,
    GaussNewton,
    Method,
    Solver,
    Unrolled,
    gauss_newton,
    implicit,
)
from voxbook.view.chapter import Chapter, check, display_items, quote

chapter = Chapter("gradients", profile, seeds)
slow_seeds = chapter.seeds[::2] if chapter.full else chapter.seeds[:1]
chapter.predict("implicit")

# %% [markdown]
# ## Three ways to apply $A^{-1}$
#
# - **Implicit:** solve the linear system with the exact $A$, using autograd for the matrix-vector products.
# - **Gauss-Newton:** replace $A$ with the solver's approximate Hessian $H$. It is already available, but it omits the
#   terms from changes in the descriptors and weights themselves. We test it with two scale factors.
# - **Unrolled:** record the solver's last steps $\theta \leftarrow \theta - \alpha H^{-1} g$, and backpropagate through
#   them.
#
# The reference is finite differences: we perturb every pixel of both images in a random direction, and repeat the
# registration in float64. Memory is the size of the tensors that autograd saves for the backward pass. The images have
# 80 × 72 pixels.

# %%
adjoints = {
    "implicit (default)": implicit,
    "Gauss-Newton": gauss_newton(),
    "Gauss-Newton × ½": gauss_newton(0.5),
    "5 unrolled": Unrolled(5),
    "20 unrolled": Unrolled(20),
}
small_cases = chapter.cases(
    "rotation + bend", grid=Grid.of((80, 72), 2.8), seeds=slow_seeds
)
runs = pd.concat(
    compute_adjoint_errors(adjoints, small_cases, model)
    for model in ("affine", "bspline")
)
display_items(
    plot_spread(runs, label="Relative error against finite differences")
)

# %% tags=["hide-input"]
summary = runs.groupby("variant", sort=False).agg(
    **{
        "max error": ("error", "max"),
        "memory (MB)": ("megabytes", "mean"),
        "seconds": ("seconds", "mean"),
    }
)
display_items(summary.reset_index())
implicit_summary, unrolled_summary = (
    summary.loc["implicit (default)"],
    summary.loc["20 unrolled"],
)
memory_ratio = implicit_summary["memory (MB)"] / unrolled_summary["memory (MB)"]
chapter.verdict(
    "implicit",
    f"{implicit_summary['max error']:.0e}, in {memory_ratio:.2f}× the memory of 20 steps",
    implicit_summary["max error"] <= 1e-4 and memory_ratio < 1,
)
gauss_newton_error = min(
    typical(runs, name) for name in adjoints if "Gauss" in name
)
quote(gauss_newton_error=100 * gauss_newton_error)

# %% [markdown]
# Even with the better scale factor, the Gauss-Newton approximation has a typical error of
# {glue:text}`gauss_newton_error:.0f`%, although its values are finite and look plausible. Unrolling converges to the
# exact gradient, but its memory grows with every step.
#
# ## Anderson acceleration
#
# The solver is a fixed-point iteration, so it can be accelerated as in deep equilibrium models. *Anderson acceleration*
# finds the linear combination of the last few iterates that minimises the combined gradient, and takes the next step
# from that point. voxbook's default, [L-BFGS](solver), uses the same history to correct the Hessian. The figures and
# tables label L-BFGS *secants*, and Gauss-Newton *plain steps*.

# %% tags=["remove-input"]
chapter.predict("anderson")


# %%
def build_step_rule_options(rule):
    return {"method": Method(solver=Solver(steps=rule)), "tol": 1e-3}


rules = {
    "plain steps": build_step_rule_options(partial(GaussNewton, 0.5)),
    "Anderson, 3 steps": build_step_rule_options(partial(Anderson, 3)),
    "Anderson, 10 steps": build_step_rule_options(partial(Anderson, 10)),
    "secants (default)": {"tol": 1e-3},
}
acceleration_runs = compare_variants(rules, chapter.cases("rotation", "bend"))
phantom_runs = chapter.select_phantom_runs(acceleration_runs)
format_iteration_table = partial(format_study_table, column="iterations")
display_items(
    plot_spread(phantom_runs, "iterations", "Iterations to 0.001 px"),
    format_iteration_table(phantom_runs),
)
acceleration_runs = chapter.store_runs(
    "acceleration", acceleration_runs, format_iteration_table
)

# %% tags=["remove-input"]
compute_iteration_ratio = partial(ratio, acceleration_runs, column="iterations")
anderson_ratio = compute_iteration_ratio("Anderson, 10 steps", "plain steps")
lbfgs_ratio = compute_iteration_ratio("secants (default)", "Anderson, 10 steps")
chapter.verdict("anderson", anderson_ratio)
quote(lbfgs_ratio=lbfgs_ratio.value)

# %% [markdown]
# Both methods need several times fewer iterations than Gauss-Newton. L-BFGS takes {glue:text}`lbfgs_ratio:.2f` times as
# many as Anderson acceleration, but each Anderson iteration needs more linear solves, so Anderson acceleration saves no
# time.
#
# ## Application: learning the stiffness from landmarks
#
# Suppose that a few corresponding points are known in both scans. Their distance after registration is a differentiable
# function of the stiffness, so gradient descent can tune it. We start from a stiffness that is far too high, and use
# Rprop, which increases its step size until the gradient changes sign and then decreases it. The landmarks come from
# the ground-truth transform. The error over the whole head is recorded, but not used in the optimisation.

# %%
deformed_cases = chapter.cases("bend", seeds=slow_seeds)
histories = [
    learn_stiffness(
        deformed_cases["bend", seed], 64.0, steps=8, landmarks=landmarks
    )
    for seed in slow_seeds
]

# %% tags=["hide-input"]
history = pd.concat(histories)
display_items(
    plot_curves(
        {
            "Error (px)": {
                "At the landmarks": history.landmarks,
                "Whole head": history.error,
            },
            "Stiffness": {"": history.stiffness},
        },
        "Step",
        "",
        log="y",
    )
)
initial_error, final_error = (
    history.error[step].mean() for step in (0, history.index.max())
)
automatic_errors = [
    measure_registration(deformed_cases["bend", seed], {})["error"]
    for seed in slow_seeds
]
automatic_error = sum(automatic_errors) / len(automatic_errors)
quote(
    initial_error=initial_error,
    final_error=final_error,
    automatic_error=automatic_error,
)

# %% [markdown]
# The error over the whole head falls from {glue:text}`initial_error:.2f` to {glue:text}`final_error:.2f` px. voxbook's
# automatic stiffness, which uses no landmarks, gives {glue:text}`automatic_error:.2f` px. Gradients also propagate to
# the images and to a descriptor's parameters; see [training networks](../../docs/networks.md).
#
# ## Criteria

# %% tags=["remove-input"]
check(
    Criterion(
        "Max relative error of the implicit gradient",
        implicit_summary["max error"],
        1e-4,
    ),
    Criterion("Memory ratio, implicit / 20 unrolled steps", memory_ratio, 0.25),
    Criterion(
        "Error ratio, 20 / 5 unrolled steps",
        ratio(runs, "20 unrolled", "5 unrolled").value,
        0.7,
    ),
    Criterion.at_least(
        "Relative error of the Gauss-Newton gradient", gauss_newton_error, 0.05
    ),
    Criterion(
        "Iteration ratio, Anderson / Gauss-Newton", anderson_ratio.value, 0.9
    ),
    Criterion(
        "Error ratio, learned / initial stiffness",
        final_error / initial_error,
        0.7,
    ),
)
