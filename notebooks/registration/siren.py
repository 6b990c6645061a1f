# ---
# jupyter:
#   kernelspec:
#     display_name: Python 3
#     language: python
#     name: python3
# ---

# %% [markdown]
# # SIREN-STF
#
# **Is a smooth neural field of edge orientations a better descriptor than MIND?**
#
# Card 1 represents each image by its *structure tensor field* (STF), and fits a small network to that field so that it
# can be evaluated between pixels. There is no pretraining: each network is fitted to one image and then discarded. As
# the card specifies, the images have 128 × 128 pixels.

# %% tags=["parameters"]
profile = "quick"
seeds = None
steps = 200

# %% tags=["hide-input"]
from functools import partial

from voxbook import Grid
from voxbook.book.figures import plot_image_rows
from voxbook.evaluation.gate import Criterion
from voxbook.evaluation.study import ratio, typical
from voxbook.geometry.separable import SeparableField
from voxbook.variants import (
    CoRotation,
    Method,
    Siren,
    StoredFields,
    StructureTensor,
)
from voxbook.view.chapter import Chapter, check, quote

chapter = Chapter("siren", profile, seeds)
make_small_cases = partial(chapter.cases, grid=Grid.of((128, 128), 1.75))
error_label = "Displacement RMSE (mm)"

# %% [markdown]
# ## The structure tensor
#
# The structure tensor is the local average of the outer product of the image gradient with itself:
#
# $$
# S = G_\sigma * \begin{pmatrix} I_x^2 & I_x I_y \\ I_x I_y & I_y^2 \end{pmatrix}.
# $$
#
# At a vertical edge only $I_x^2$ is non-zero, whatever the sign of the edge. In general, the eigenvalues
# $\lambda_1 \ge \lambda_2$ and the angle $\theta$ of the principal axis give four channels that are invariant to
# contrast inversion: the anisotropy $a = (\lambda_1 - \lambda_2) / (\lambda_1 + \lambda_2 + \varepsilon)$, the
# orientation as $a \cos 2\theta$ and $a \sin 2\theta$, and a normalised edge strength (*gate*) that is zero in uniform
# regions.
#
# A SIREN is a network with sine activations, $\sin(\omega_0 W x + b)$ in its first layer. Here it maps a position $x$
# to the four channels. We fit it with $\omega_0 = 30$ and 200 steps of Adam.

# %%
case = make_small_cases("bend", seeds=chapter.seeds[:1])[
    "bend", chapter.seeds[0]
]
field = StructureTensor()(case.fixed.data[None, None])[0]
pixel_positions = SeparableField.from_grid(
    Grid.of(field.shape[1:]), field.device
)
fitted_field = Siren(steps=steps, rate=3e-3)(field)(pixel_positions)

# %% tags=["hide-input"]
explained_variance = (
    1 - (fitted_field - field).square().mean() / field.var((1, 2)).mean()
)
quote(explained_variance=100 * explained_variance)
plot_image_rows(
    {
        name: [*((channels[:2] + 1) / 2).numpy(), *channels[2:].numpy()]
        for name, channels in {"Tensor": field, "SIREN": fitted_field}.items()
    },
    ["a cos 2θ", "a sin 2θ", "Anisotropy a", "Gate"],
)

# %% [markdown]
# The network explains {glue:text}`explained_variance:.0f`% of the field's variance, and smooths out the remaining
# detail.
#
# ## The channels must rotate with the image
#
# If the transform rotates by $\varphi$, an edge at angle $\theta$ in the moving image has angle $\theta - \varphi$ in
# the fixed image. Precomputed orientation channels must therefore be rotated too (*co-rotation*):
#
# $$
# \cos 2\theta + i \sin 2\theta \;\longmapsto\; e^{-2i\varphi} \, (\cos 2\theta + i \sin 2\theta).
# $$
#
# A sign error is easy to make here, so we compare the correct sign, no co-rotation, and the opposite sign.

# %% tags=["remove-input"]
chapter.predict("co-rotation")


# %%
def build_co_rotation_options(co_rotation):
    method = Method(measures=[StoredFields(turn=co_rotation)])
    return {"descriptor": StructureTensor(), "method": method, "model": "rigid"}


co_rotation_variants = {
    "not turned": build_co_rotation_options(None),
    "turned": build_co_rotation_options(CoRotation()),
    "turned the wrong way": build_co_rotation_options(CoRotation(sign=-1)),
}
co_rotation_runs = chapter.compare(
    "sign", co_rotation_variants, make_small_cases("rotation"), error_label
)
co_rotation_ratio = ratio(co_rotation_runs, "turned", "not turned")
chapter.verdict("co-rotation", co_rotation_ratio)

# %% [markdown]
# Co-rotation is essential, and the opposite sign gives a larger error than no co-rotation.
#
# ## Comparison with the structure tensor and MIND
#
# The SIREN is used on the finest level. To isolate its effect, we add two baselines. One *interpolates* the same
# precomputed field. The other *recomputes* the tensor from the warped image at each iteration, as voxbook does with its
# own descriptors.

# %% tags=["remove-input"]
chapter.predict("siren-mind", "siren-plain")


# %%
def build_recomputed_options(sigma, epsilon):
    return {"descriptor": StructureTensor(sigma, epsilon)}


def build_interpolated_options(sigma, epsilon):
    co_rotated_fields = StoredFields(turn=CoRotation())
    return build_recomputed_options(sigma, epsilon) | {
        "method": Method(measures=[co_rotated_fields])
    }


def build_siren_options(omega, rate):
    co_rotated_fields = partial(StoredFields, turn=CoRotation())
    network = Siren(omega=omega, rate=rate, steps=steps)
    measures = [
        co_rotated_fields(on=(-2, -3)),
        co_rotated_fields(on=(-1,), reader=network),
    ]
    return {
        "descriptor": interpolated_options["descriptor"],
        "method": Method(measures=measures),
    }


make_cases = partial(make_small_cases, "bend", "rotation + bend")
tune = partial(chapter.tune, cases=make_cases)
tensor_grid = {"sigma": [0.4, 0.7, 1.0], "epsilon": [0.01, 0.1]}
interpolated_options = tune(
    "interpolated", build=build_interpolated_options, **tensor_grid
)
variants = {
    "MIND": tune("MIND", build=lambda: {"descriptor": "mind"}),
    "SSC (default)": tune("SSC"),
    "tensor, recomputed": tune(
        "recomputed", build=build_recomputed_options, **tensor_grid
    ),
    "tensor, interpolated": interpolated_options,
    "tensor, SIREN": tune(
        "SIREN", build=build_siren_options, omega=[30, 60], rate=[1e-3, 3e-3]
    ),
}
runs = chapter.compare(
    "fields", variants, make_cases(seeds=chapter.seeds[::2]), error_label
)

# %% tags=["remove-input"]
mind_ratio = ratio(runs, "tensor, SIREN", "MIND")
interpolated_ratio = ratio(runs, "tensor, SIREN", "tensor, interpolated")
chapter.verdict("siren-mind", mind_ratio)
chapter.verdict("siren-plain", interpolated_ratio)
quote(
    siren_time_ratio=ratio(
        runs, "tensor, SIREN", "MIND", column="seconds"
    ).value,
    recomputed_ratio=ratio(runs, "tensor, recomputed", "MIND").value,
)

# %% [markdown]
# The network is at best slightly more accurate than interpolating the field that it was fitted to, and registration
# takes {glue:text}`siren_time_ratio:.0f` times as long as with MIND. The tensor itself is a good descriptor: recomputed
# after each warp, it has {glue:text}`recomputed_ratio:.2f` times the error of MIND. Precomputing it causes the loss of
# accuracy, because a deformation also shears and stretches edges, which co-rotation cannot correct.
#
# ## Criteria

# %% tags=["remove-input"]
check(
    Criterion.at_least(
        "Fraction of the variance explained by the SIREN",
        explained_variance,
        0.7,
    ),
    Criterion(
        "Error with co-rotated channels (mm)",
        typical(co_rotation_runs, "turned"),
        0.3,
    ),
    Criterion(
        "Error ratio, correct / opposite co-rotation sign",
        ratio(co_rotation_runs, "turned", "turned the wrong way").value,
        0.5,
    ),
    Criterion(
        "Error of the SIREN on deformations (mm)",
        typical(runs, "tensor, SIREN"),
        1.2,
    ),
    Criterion.at_least("Error ratio, SIREN / MIND", mind_ratio.value, 0.9),
)
