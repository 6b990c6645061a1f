# ---
# jupyter:
#   kernelspec:
#     display_name: Python 3
#     language: python
#     name: python3
# ---

# %% [markdown]
# # The solver
#
# **How is the cost minimised in a few dozen iterations, and which parts of the solver matter?**
#
# All the cards assume three techniques: inverse-compositional Lucas-Kanade, Levenberg-Marquardt damping, and mixed
# precision. We derive each, then measure the effect of disabling it. Every experiment in this book is a call of
# `voxbook.register` with one argument changed. In scenario names, *bend* means a smooth non-rigid deformation.

# %% tags=["parameters"]
profile = "quick"
seeds = None
scenarios = ["rotation", "bend", "noise + bend"]

# %% tags=["hide-input"]
from functools import partial

import pandas as pd
import torch

from voxbook import register
from voxbook.book.plots import plot_curves, plot_spread
from voxbook.evaluation.gate import Criterion
from voxbook.evaluation.study import ratio, typical
from voxbook.variants import (
    Descriptors,
    GaussNewton,
    Method,
    Solver,
    StoredFields,
)
from voxbook.view.chapter import Chapter, check, display_items, quote

chapter = Chapter("solver", profile, seeds)
make_cases = partial(chapter.cases, *scenarios)
cases = make_cases()

# %% [markdown]
# ## Lucas-Kanade
#
# In one dimension, let the moving signal be the fixed signal shifted by a small unknown $t$. The residual is then
# $r = M - F \approx -t F'$, and least squares gives the shift in closed form: $t = -\sum F' r \,/\, \sum F'^2$.
#
# The same linearisation applies to descriptors $d$ and a transform with many parameters $\theta$. Let
# $J = \partial r / \partial\theta$ be the Jacobian of the residuals $r = d[M \circ T_\theta] - d[F]$. The Gauss-Newton
# step solves
#
# $$
# H \, \Delta\theta = -g, \qquad H = J^\top J, \qquad g = J^\top r .
# $$
#
# Near the solution the warped image resembles the fixed image, so $J$ can be computed once, from the *fixed* image.
# This is the inverse-compositional method. voxbook always uses it for the approximate Hessian $H$. For the gradient $g$
# it can use the fixed image, the warped image (the *forward* method), or by default the mean of both.

# %% tags=["remove-input"]
chapter.predict("inverse-compositional")


# %%
def build_gradient_options(share):
    return {"method": Method(measures=[Descriptors(forward_share=share)])}


forward_fractions = {
    "both (default)": 0.5,
    "fixed only": 0.0,
    "warped only": 1.0,
}
variants = {
    name: chapter.tune(name, make_cases, partial(build_gradient_options, share))
    for name, share in forward_fractions.items()
}
runs = chapter.compare("gradient", variants, cases)
fixed_only_ratio = ratio(runs, "fixed only", "both (default)")
chapter.verdict("inverse-compositional", fixed_only_ratio)

# %% [markdown]
# Each dot is one phantom with a known transform, and the bar is the geometric mean. The three variants differ little.
# Each single-image gradient is best in one scenario and worst in another, so the default uses their mean.
#
# ## Levenberg-Marquardt
#
# The Gauss-Newton step relies on a linear model of the residuals, which is valid for displacements of about a pixel.
# Levenberg-Marquardt adds a damping parameter $\mu$, which shortens the step:
#
# $$
# (H + \mu I)\, \Delta\theta = -g .
# $$
#
# If a step lowers the cost, it is accepted and $\mu$ decreases. Otherwise it is rejected and $\mu$ increases. voxbook
# also applies L-BFGS, which corrects $H$ with the gradient differences of the last few steps. The figures and tables
# label L-BFGS *secants*.

# %% tags=["remove-input"]
chapter.predict("damping")


# %%
def build_gauss_newton_options(gain, guarded):
    solver = Solver(steps=partial(GaussNewton, gain), guarded=guarded)
    return {"method": Method(solver=solver)}


solvers = {
    name: chapter.tune(
        name,
        make_cases,
        partial(build_gauss_newton_options, guarded=guarded),
        gain=[0.25, 0.5, 1],
    )
    for name, guarded in {"Gauss-Newton": False, "damped": True}.items()
}
solvers["full steps, undamped"] = build_gauss_newton_options(1.0, guarded=False)
solvers["damped + secants (default)"] = variants["both (default)"]

# %% tags=["hide-input"]
case = cases[scenarios[1], chapter.seeds[0]]
costs = {
    name: register(case.fixed, case.moving, stiffness=2, tol=1e-3, **options)
    .history[-1]
    .costs
    for name, options in solvers.items()
}
min_cost = min(map(min, costs.values()))
cost_curves = {
    name: pd.Series(level_costs[:41]) - min_cost
    for name, level_costs in costs.items()
}
plot_curves(
    {"": cost_curves}, "Iteration on the finest level", "Cost − minimum cost"
)

# %% [markdown]
# Full undamped steps overshoot and do not converge. Damped steps lower the cost monotonically, and L-BFGS converges
# fastest.

# %%
runs = chapter.compare("damping", solvers, cases)
damping_ratio = ratio(runs, "damped", "Gauss-Newton")
undamped_ratio = ratio(runs, "full steps, undamped", "damped")
lbfgs_iteration_ratio = ratio(
    runs, "damped + secants (default)", "damped", column="iterations"
)
chapter.verdict("damping", damping_ratio)
quote(
    undamped_ratio=undamped_ratio.value,
    lbfgs_iteration_ratio=lbfgs_iteration_ratio.value,
)

# %% [markdown]
# Damping lowers the error, even against Gauss-Newton with a tuned step length. Full undamped steps give
# {glue:text}`undamped_ratio:.1f` times the error of damped steps. L-BFGS reaches the same solution in
# {glue:text}`lbfgs_iteration_ratio:.2f` times as many iterations.
#
# ## Mixed precision
#
# Per-pixel computations use float32, for speed. Forming $J^\top J$ squares the condition number, so the usual advice is
# to solve the small linear system for $\Delta\theta$ in float64. We set a very tight tolerance, and measure the
# distance of each configuration's result from the all-float64 solution.

# %% tags=["remove-input"]
chapter.predict("mixed-precision")

# %%
single_precision = torch.float32
precisions = {
    "all float32": Method(
        voxel_dtype=single_precision, solver=Solver(dtype=single_precision)
    ),
    "mixed": Method(
        voxel_dtype=single_precision, solver=Solver(dtype=torch.float64)
    ),
}
rows = []
for seed in chapter.seeds:
    case = cases[scenarios[0], seed]
    register_affine = partial(
        register, case.fixed, case.moving, "affine", tol=1e-6
    )
    expected = register_affine().transform.displacement(case.fixed.grid)
    for name, method in precisions.items():
        actual = register_affine(method=method).transform.displacement(
            case.fixed.grid
        )
        difference = (actual - expected)[case.head]
        rows.append(
            (name, "affine", seed, difference.norm(dim=-1).mean().item())
        )
runs = pd.DataFrame(rows, columns=["variant", "scenario", "seed", "error"])
display_items(
    plot_spread(runs, label="Distance from the float64 solution (px)")
)

# %% tags=["remove-input"]
precision_ratio = ratio(runs, "mixed", "all float32")
max_distance = runs.error.max()
chapter.verdict("mixed-precision", precision_ratio)
quote(max_distance=max_distance)

# %% [markdown]
# Both are within {glue:text}`max_distance:.0e` px of it. Each iteration corrects the error of the previous step, so
# accuracy is limited only by the precision of $g$, which is computed from float32 pixels. voxbook also scales the
# parameters so that each causes the same displacement, which keeps $H$ well conditioned. voxbook solves a rigid or
# affine system in float64, which costs nothing, and a B-spline's larger one in float32, which is twice as fast.
#
# ## Computing descriptors before or after warping
#
# One could compute the moving image's descriptors once and warp them: $d[M] \circ T$ instead of $d[M \circ T]$. But the
# descriptor's offsets are defined along the image axes. After a rotation, the same channel compares different
# anatomical directions in the two images.

# %% tags=["remove-input"]
chapter.predict("stored-descriptors")


# %%
def build_stored_field_options(share):
    return {"method": Method(measures=[StoredFields(forward_share=share)])}


make_cases = partial(chapter.cases, "shift", "rotation", "bend")
order_variants = {
    "describe the warp (default)": variants["both (default)"],
    "warp the descriptors": chapter.tune(
        "stored", make_cases, build_stored_field_options, share=[0, 0.5, 1]
    ),
}
runs = chapter.compare("order", order_variants, make_cases())
compute_stored_ratio = partial(ratio, runs, *reversed(order_variants))
chapter.verdict("stored-descriptors", compute_stored_ratio())
quote(stored_rotation_error=typical(runs, "warp the descriptors", ["rotation"]))

# %% [markdown]
# Under a pure translation the two orders nearly agree. Under a rotation of 15°, precomputed descriptors give an error
# of {glue:text}`stored_rotation_error:.2f` px, and a deformation also rotates edges locally. So voxbook recomputes the
# descriptors from the warped image at every iteration.
#
# ## Criteria

# %% tags=["remove-input"]
check(
    Criterion(
        "Error ratio, fixed-image gradient / default",
        fixed_only_ratio.value,
        1.5,
    ),
    Criterion(
        "Iteration ratio, L-BFGS / damped Gauss-Newton",
        lbfgs_iteration_ratio.value,
        0.9,
    ),
    Criterion(
        "Max distance of float32 from the float64 solution (px)",
        max_distance,
        1e-3,
    ),
    Criterion.at_least(
        "Error ratio under rotation, precomputed descriptors / default",
        compute_stored_ratio(["rotation"]).value,
        5,
    ),
)
