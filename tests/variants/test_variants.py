"""The parts that the chapters compare must each be correct for the comparisons to be valid."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import ndimage, special

from voxbook import Grid, Image, InputError, SelfSimilarity, register
from voxbook import variants as v
from voxbook.book.numerics import SUMMATION_METHODS, build_descriptor_kernels
from voxbook.evaluation.fixtures import create_phantom_case
from voxbook.evaluation.gradients import compute_finite_difference_errors
from voxbook.evaluation.oracle import compute_mattes_information
from voxbook.evaluation.planted import Recipe
from voxbook.registration.objectives.robust_losses import Loss
from voxbook.variants.bias_correction import estimate_log_bias

seeds = st.integers(0, 1000)
MEASURES = {
    "Huber": [v.Descriptors(robust=v.Robust("huber", 1.345, in_mads=True))],
    "annealed": [v.Descriptors(robust=v.Robust("cauchy", 2, in_mads=True, growth=2))],
    "multi-scale": v.multi_scale([0.1, 0.2, 0.3, 0.4]),
    "MI": [v.MutualInformation(bins=16)],
    "gated": [v.Descriptors(), v.MutualInformation(weight=0.1, on=(0, 1))],
    "stored": [v.StoredFields()],
    "pooled": [v.StoredFields(pooled=True)],
}
METHODS = {name: v.Method(measures=measures) for name, measures in MEASURES.items()} | {
    "Anderson": v.Method(solver=v.Solver(steps=v.Anderson)),
    "L-curve": v.Method(stiffness_rule=v.LCurve()),
    "corrected": v.Method(prepare=v.CorrectBias()),
    "distrusted": v.Method(prepare=v.DistrustBias()),
    "variance": v.Method(weighting=v.InverseDescriptorVariance()),
}


@pytest.fixture(
    scope="module", params=[Grid.of((104, 96), (2.2, 2.3)), Grid.of((40, 52, 48), (4.2, 4.4, 4.5))], ids=["2D", "3D"]
)
def case(request):
    return create_phantom_case(Recipe(70, 2, shift=8, bend=5, bend_scale=28, noise=0.02), request.param)


@pytest.mark.parametrize("name", METHODS)
def test_every_variant_registers_and_differs_from_the_default(case, name):
    result = register(case.fixed, case.moving, method=METHODS[name])
    assert case.compute_displacement_error(result.transform.to_sitk()) < 0.6 * case.fixed.grid.voxel
    assert not result.displacement.equal(register(case.fixed, case.moving).displacement)


@pytest.mark.parametrize("name", ["annealed", "multi-scale", "MI", "stored", "corrected"])
def test_variants_keep_exact_gradients(name):
    case = create_phantom_case(Recipe(71, 2, shift=3, noise=0.02), Grid.of((64, 56), 3.6))
    assert (
        max(compute_finite_difference_errors(case.fixed, case.moving, "affine", directions=1, method=METHODS[name]))
        < 1e-4
    )


@given(seeds, st.floats(0.05, 3))
def test_losses_match_scipy_and_weights_match_derivatives(seed, width):
    residual = torch.from_numpy(np.random.default_rng(seed).exponential(width, 50)).requires_grad_()
    np.testing.assert_allclose(
        Loss(True, width)(residual**2)[0].detach(), special.huber(width, residual.detach().numpy())
    )
    for huber in False, True:
        cost, weight = Loss(huber, width)(residual**2)
        torch.testing.assert_close(torch.autograd.grad(cost.sum(), residual)[0], weight * residual)


def test_width_in_mads_is_in_standard_deviations_and_is_annealed(rng):
    residuals = torch.from_numpy(rng.normal(0, 0.125, 20_000))
    loss = v.Robust("huber", 1.345, in_mads=True, growth=2).build_loss(4, 1.0, 3, lambda: residuals)
    assert loss.width == pytest.approx(1.345 * 0.125 * 2**3 * 4**0.5)


@given(seeds, st.integers(8, 64), st.sampled_from([2, 3]))
def test_mutual_information_is_simpleitks(seed, bins, dim):
    rng = np.random.default_rng(seed)
    fixed = rng.normal(size=rng.integers(6, 16, dim))
    images = [Image(data, Grid.of(fixed.shape)) for data in (fixed, fixed**2 + rng.normal(0, 0.3, fixed.shape))]
    actual = v.mutual_information(images[0].data, images[1].data, bins=bins)
    assert actual.item() == pytest.approx(compute_mattes_information(*images, bins), abs=1e-6)


def test_mutual_information_has_a_true_gradient_and_survives_a_constant_image(rng):
    fixed, moving = torch.from_numpy(rng.random((2, 6, 6)))
    assert torch.autograd.gradcheck(lambda image: v.mutual_information(fixed, image, bins=10), moving.requires_grad_())
    flat = torch.ones(6, 6, requires_grad=True)
    assert torch.autograd.grad(v.mutual_information(fixed, flat), flat)[0].isfinite().all()


@given(st.floats(-3, 3), st.floats(-3, 3), st.booleans())
def test_rotated_channels_match_rotated_image(heading, angle, mirrored):
    """For `moving(y) = k · y` and `T(x) = Q x`, the fixed image is `(Qᵀ k) · x`."""
    points, gradient = Grid.of((9, 9)).points(), torch.tensor([np.cos(heading), np.sin(heading)])
    rotation = torch.tensor([[np.cos(angle), -np.sin(angle)], [np.sin(angle), np.cos(angle)]]) * torch.tensor(
        [1, 1 - 2 * mirrored]
    )
    moving, fixed = (
        v.StructureTensor()((points @ k)[None, None])[0, :, 4, 4] for k in (gradient, rotation.T @ gradient)
    )
    torch.testing.assert_close(v.CoRotation()(moving, rotation), fixed, atol=0.02, rtol=0)
    if abs(np.sin(2 * angle)) > 0.1:
        assert (v.CoRotation(sign=-1)(moving, rotation) - fixed).norm() > 0.1


def test_siren_refuses_input_that_requires_gradients():
    with pytest.raises(InputError, match="not differentiable"):
        v.Siren()(torch.zeros(4, 8, 8, requires_grad=True))


def test_planted_polynomial_bias_is_found():
    case = create_phantom_case(Recipe(72, noise=0.01))
    x, y = ((case.fixed.grid.points() - 128) / 128).float().unbind(-1)
    planted = 0.3 * x - 0.25 * y * y + 0.3 * x * y * y
    brain = ndimage.binary_erosion(case.head, iterations=12)
    assert (estimate_log_bias(case.fixed.data * planted.exp()) - planted)[brain].std() < 0.2 * planted[brain].std()


def test_default_smoothing_lowers_error_on_noisy_scans():
    cases = [create_phantom_case(Recipe(seed, bend=6, noise=0.09)) for seed in (73, 74, 75)]
    default, unblurred = (
        np.mean(
            [
                c.compute_displacement_error(register(c.fixed, c.moving, method=method).transform.to_sitk())
                for c in cases
            ]
        )
        for method in (v.Method(), v.Method(smoothing=0))
    )
    assert default < 0.95 * unblurred


@given(seeds, st.sampled_from([2, 3]), st.sampled_from([0.5, 1.0]))
def test_every_descriptor_kernel_matches_definition(seed, dim, patch):
    rng = np.random.default_rng(seed)
    image, descriptor = (
        torch.from_numpy(rng.random(rng.integers(2, 40, dim))),
        replace(SelfSimilarity.named("ssc", dim), patch=patch),
    )
    for kernel in build_descriptor_kernels(descriptor, 1e-3).values():
        torch.testing.assert_close(kernel(image.float()).double(), descriptor(image, 1e-3), atol=1e-5, rtol=0)


def test_only_the_plain_sum_loses_small_terms():
    values = np.array([1e8] + [1] * 8000, np.float32)
    assert {name: abs(add(values) - 100_008_000) < 64 for name, add in SUMMATION_METHODS.items()} == {
        name: name != "one by one" for name in SUMMATION_METHODS
    }


def test_level_without_a_measure_is_named(case):
    with pytest.raises(InputError, match="level 0"):
        register(case.fixed, case.moving, method=v.Method(measures=[v.Descriptors(on=(-1,))]))
