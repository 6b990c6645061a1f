import numpy as np
import pytest
import torch

from voxbook import Grid, Image, register
from voxbook.evaluation.fixtures import create_phantom_case
from voxbook.evaluation.gradients import (
    compute_default_gradient_error,
    compute_finite_difference_errors,
    compute_probe_gradients,
)
from voxbook.evaluation.planted import Recipe
from voxbook.registration import api
from voxbook.registration.differentiation.implicit import implicit
from voxbook.variants import Method, Unrolled

GRIDS = {
    "2D": Grid.of((72, 64), (3.0, 3.2), (5, -9), [0.8, -0.6, 0.6, 0.8]),
    "3D": Grid.of((18, 26, 22), (8.0, 8.5, 9.5)),
}
MODELS = [("rigid", None), ("affine", None), ("bspline", None), ("bspline", 2.0)]


def create_small_case(name="2D", noise=0.02):
    return create_phantom_case(Recipe(seed=40, degrees=5, shift=3, bend=6, noise=noise), GRIDS[name])


@pytest.mark.parametrize(
    ("name", "model", "stiffness"),
    [*(("2D", *model) for model in MODELS), ("3D", "rigid", None), ("3D", "bspline", 2.0)],
)
def test_gradients_equal_central_differences(name, model, stiffness):
    case = create_small_case(name)
    initial = np.eye(4) if name == "3D" else None  # on so few voxels, each call would search every orientation
    assert max(compute_finite_difference_errors(case.fixed, case.moving, model, stiffness, initial=initial)) < 1e-4


def test_gradients_are_exact_on_flat_air_and_at_whole_voxels():
    case = create_small_case(noise=0)
    assert max(compute_finite_difference_errors(case.fixed, case.moving, "bspline")) < 1e-4
    assert max(compute_finite_difference_errors(case.fixed, case.fixed, "affine")) < 1e-4


def test_default_gradient_is_close_to_the_exact_one(cases):
    assert compute_default_gradient_error(cases["free-form"].fixed, cases["free-form"].moving, "bspline") < 0.01


def test_warped_image_is_differentiated_with_masks_and_a_stiffness_alone():
    case = create_small_case()
    fixed, moving = (Image(image.data.double(), image.grid) for image in (case.fixed, case.moving))
    masks = {"fixed_mask": case.head, "moving_mask": np.tri(72, 64, 40)}

    def compute_loss(stiffness):
        return register(fixed, moving, stiffness=stiffness, tol=1e-10, **masks).warped.data[case.head].square().mean()

    stiffness = torch.tensor(2.0, dtype=torch.float64, requires_grad=True)
    (gradient,) = torch.autograd.grad(compute_loss(stiffness), stiffness)
    assert gradient.item() == pytest.approx(
        (compute_loss(2.0 + 1e-5) - compute_loss(2.0 - 1e-5)).item() / 2e-5, rel=1e-4
    )


def test_memory_does_not_grow_with_the_iterations():
    case = create_small_case()

    def measure_saved_bytes(tol):
        sizes, moving = [], Image(case.moving.data.double().requires_grad_(), case.moving.grid)
        with torch.autograd.graph.saved_tensors_hooks(lambda t: sizes.append(t.nbytes) or t, lambda t: t):
            iterations = register(case.fixed, moving, stiffness=2.0, tol=tol).iterations
        return sum(sizes), iterations

    with pytest.MonkeyPatch.context() as patch:  # count only the graph that outlives the solve

        def solve_unrecorded(*arguments, solve=api.solve_pair):
            with torch.autograd.graph.saved_tensors_hooks(lambda t: t.detach(), lambda t: t):
                attempt = solve(*arguments)
            assert all(fit.solution.parameters.grad_fn is None for fit in attempt.fits)
            return attempt

        patch.setattr(api, "solve_pair", solve_unrecorded)
        (loose, loose_iterations), (tight, tight_iterations) = measure_saved_bytes(1e-4), measure_saved_bytes(1e-11)
    assert tight_iterations > 1.5 * loose_iterations
    assert 0 < tight <= loose


def create_degenerate_images(shape):
    ramp = torch.arange(shape[-1]).expand(shape).float()
    impulse, texture = torch.zeros(shape), torch.rand(shape, generator=torch.Generator().manual_seed(0))
    impulse[(5,) * len(shape)] = 1
    return {
        "zero": 0 * ramp,
        "constant": 0 * ramp + 7.1,
        "ramp": ramp,
        "step": (ramp > 7).float(),
        "impulse": impulse,
        "texture": texture,
    }


@pytest.mark.filterwarnings("ignore:the images barely determine")
@pytest.mark.parametrize("model", ["rigid", "affine", "bspline"])
@pytest.mark.parametrize("shape", [(48, 50), (12, 13, 14)])
@pytest.mark.parametrize(
    "names",
    [
        "zero zero",
        "constant constant",
        "constant texture",
        "texture constant",
        "ramp ramp",
        "step step",
        "impulse impulse",
        "step impulse",
    ],
)
@pytest.mark.filterwarnings("ignore::voxbook.InexactGradientWarning")
def test_flat_images_give_finite_results_and_gradients(names, shape, model):
    inputs = [create_degenerate_images(shape)[name].requires_grad_() for name in names.split()] + [
        torch.tensor(1.0, requires_grad=True)
    ]
    result = register(*inputs[:2], model, stiffness=inputs[2])
    outputs = result.displacement, result.warped.data
    assert all(
        tensor.isfinite().all() for tensor in (*outputs, *torch.autograd.grad(sum(map(torch.sum, outputs)), inputs))
    )
    if "constant" in names or "zero" in names:
        assert not result.converged
        assert result.displacement.abs().max() < 1e-5


def test_nan_voxel_leaves_warped_image_and_gradient_finite():
    case = create_small_case()
    moving = case.moving.data.clone()
    moving[30, 30], moving[40, 25] = torch.nan, torch.inf
    warped = register(case.fixed, Image(moving.requires_grad_(), case.moving.grid)).warped.data
    assert warped.isfinite().all()
    assert torch.autograd.grad(warped.square().mean(), moving)[0].isfinite().all()


def test_unrolled_gradient_tends_to_implicit_gradient():
    case = create_small_case()
    images, inputs = [case.fixed, case.moving], [case.fixed.data.double(), case.moving.data.double()]
    expected, *unrolled = (
        compute_probe_gradients(images, inputs, model="rigid", method=Method(adjoint=adjoint))[0]
        for adjoint in (implicit, Unrolled(2), Unrolled(20))
    )
    short_error, long_error = ((actual - expected).norm() for actual in unrolled)
    assert long_error < 0.2 * short_error
