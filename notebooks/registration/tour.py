# ---
# jupyter:
#   kernelspec:
#     display_name: Python 3
#     language: python
#     name: python3
# ---

# %% [markdown]
# # A tour: registering a brain
#
# **Can two scans be aligned when the same tissue is dark in one and bright in the other?**
#
# T1-weighted and T2-weighted MRI scans of one head show the same anatomy with different intensities, so their
# difference image does not measure alignment. This chapter registers such a pair with one call, and compares the result
# with a known ground-truth transform.
#
# The book uses three conventions:
#
# - The *moving* image is resampled onto the grid of the *fixed* image, which does not change.
# - A transform $T$ maps fixed points to moving points, so $\text{warped}(x) = \text{moving}(T(x))$.
# - Distances are in millimetres. Arrays are indexed `[z, y, x]`, and vectors are `(x, y, z)`.

# %% tags=["hide-input"]
import SimpleITK as sitk
import torch

import voxbook
from voxbook.book.controls import build_controls, plot_planted_registration
from voxbook.book.figures import plot_before_and_after, plot_image_rows
from voxbook.evaluation.fixtures import (
    create_demo_case,
    create_phantom_case,
    load_brainweb,
)
from voxbook.evaluation.gate import Criterion, require_criteria
from voxbook.evaluation.planted import Recipe, plant_deformation
from voxbook.io.samples import find_sample_directory
from voxbook.view.chapter import quote

# %% [markdown]
# ## What the two contrasts have in common
#
# Consider one slice of the *phantom*, a synthetic head. Fluid is dark in T1 and bright in T2, while fat is fairly
# bright in both. The *edges*, however, have the same positions and orientations.
#
# A self-similarity descriptor encodes this edge structure and discards the intensities. Each channel $k$ measures the
# distance between two patches, at offsets $a_k$ and $b_k$ from a pixel, relative to the mean over all channels:
#
# $$
# D_k(x) = \operatorname*{mean}_{\text{patch}} \big(I(x + a_k) - I(x + b_k)\big)^2
# $$
#
# $$
# V = \operatorname*{mean}_k D_k, \qquad
# d_k = \exp\left(-\frac{D_k + \varepsilon}{V + \varepsilon}\right).
# $$
#
# Squaring removes the sign of an edge, and dividing by $V$ removes its magnitude. The small constant $\varepsilon$
# prevents division by zero in uniform regions.

# %%
aligned = create_phantom_case(Recipe(seed=0))
mind_descriptor = voxbook.SelfSimilarity.named("mind", dim=2)
images = {"T1": aligned.fixed.data, "T2": aligned.moving.data}
plot_image_rows(
    {
        name: [image.numpy(), *mind_descriptor(image)[:2].numpy()]
        for name, image in images.items()
    },
    ["Image", "Similarity to pixel above", "Similarity to left pixel"],
)

# %% [markdown]
# The images differ, but their descriptors are nearly equal, so the descriptor difference does measure alignment.
#
# ## A 3D example
#
# To obtain a ground truth, we start from an aligned pair and rotate, translate and deform the T1. Each image then gets
# its own noise and *bias field*, a smooth variation in brightness.

# %%
sample_directory = find_sample_directory()
if sample_directory:
    case = plant_deformation(
        *load_brainweb(sample_directory),
        Recipe(seed=7, degrees=12, shift=8, bend=5, bias=0.3, noise=0.02),
    )
    print("Using BrainWeb, a simulated head from McGill University.")
else:
    case = create_demo_case()
    print(
        "Using the synthetic phantom. Set VOXBOOK_DATA to use BrainWeb instead."
    )

# %% [markdown]
# We register the pair with the default settings and no mask. The solver searches for a rigid initialisation, fits an
# affine transform, and then fits a smooth free-form deformation, from coarse to fine resolution.

# %%
result = voxbook.register(case.fixed, case.moving, progress=print)

# %%
plot_before_and_after(result)

# %% [markdown]
# The fixed image's edges are drawn in orange. They match the anatomy in the moving image only after registration.
# [Real scans](scans) has an interactive viewer for a whole volume.
#
# ## Error against the ground truth
#
# Visual inspection can miss errors, so we compare the estimated transform with the ground truth at every voxel in the
# head. SimpleITK evaluates the transform, which also shows that it can read voxbook's transforms.

# %%
error_before = case.compute_displacement_error(sitk.Transform())
error_after = case.compute_displacement_error(result.transform.to_sitk())
require_criteria(
    [
        Criterion(
            "Displacement RMSE in mm", error_after, 0.5 * case.fixed.grid.voxel
        ),
        Criterion.at_least(
            "Min Jacobian determinant", result.min_jacobian, 0.1
        ),
    ]
)

# %% tags=["remove-cell"]
quote(
    error_before=error_before,
    error_after=error_after,
    min_jacobian=result.min_jacobian,
)

# %% [markdown]
# The root-mean-square error falls from {glue:text}`error_before:.1f` mm to {glue:text}`error_after:.2f` mm. The minimum
# Jacobian determinant is {glue:text}`min_jacobian:.2f`. It is positive, so the transform has no folding.
#
# ## The result is differentiable
#
# If the input tensors require gradients, autograd can backpropagate through `register`. Here we differentiate the
# horizontal displacement of one point, next to a ventricle, with respect to every pixel of the moving image.

# %%
deformed_case = create_phantom_case(Recipe(seed=0, bend=4, noise=0.01))
moving = deformed_case.moving.data.clone().requires_grad_()
row, column = 110, 140
displacement = voxbook.register(deformed_case.fixed, moving).displacement
(gradient,) = torch.autograd.grad(displacement[row, column, 0], moving)

# %% tags=["hide-input"]
sensitivity = (gradient.abs() / gradient.abs().max()).sqrt()
figure = plot_image_rows(
    {"": [deformed_case.moving.numpy(), sensitivity.numpy()]},
    ["Moving image", "Gradient magnitude"],
)
for panel in figure.axes:
    panel.plot(column, row, "+", color="orange", markersize=12)
figure

# %% [markdown]
# The displacement depends on the edges near the point, and very little on distant ones.
#
# ## A harder case
#
# This call applies a known transform to a phantom slice, and registers the pair.

# %%
plot_planted_registration(degrees=40, bend=6, noise=0.05, bias=0.5)

# %% [markdown]
# Registration succeeds with rotation, deformation, noise and bias combined. If you
# [run this chapter in JupyterLab](../../docs/developing.md#running-a-chapter), the next cell shows a slider for each.
# Moving a slider generates and registers a new pair.

# %% tags=["skip-execution"]
build_controls()  # the build skips this cell, because an output widget can deadlock a headless kernel client

# %% [markdown]
# The next chapters show [why intensity differences fail](../registration/intensity), [how the solver works](solver),
# and how it [compares with an established method](gate). To register your own scans, see
# [the commands](../../docs/commands.md) or [the Python interface](../../docs/python.md).
