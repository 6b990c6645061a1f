"""The dense model, its metric and regularizer, and the automatic choice of a model."""

from dataclasses import replace
from unittest.mock import patch

import numpy as np
import pytest
import SimpleITK as sitk
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import ndimage
from scipy.stats import ortho_group

import voxbook
from voxbook import AffineTransform, Grid, Image, SelfSimilarity, register
from voxbook.base.dispatch import disable_kernels
from voxbook.evaluation.fixtures import create_phantom_case
from voxbook.evaluation.phantom import create_head_phantom
from voxbook.evaluation.planted import Recipe, compute_displacement, plant_deformation
from voxbook.geometry.fields import (
    compose_step,
    compute_min_determinants,
    design_gaussian_filters,
    filter_axes,
    warp_linear,
)
from voxbook.geometry.freeform import FreeFormTransform, invert_points
from voxbook.registration.initialization.static_regions import restore_static_regions
from voxbook.registration.model_selection.evidence import Evidence, find_reason_for_rigid
from voxbook.registration.objectives.local_correlation import LocalCorrelationTerm
from voxbook.registration.pyramid.fixed import FixedPyramid
from voxbook.registration.pyramid.levels import PairPyramid
from voxbook.registration.pyramid.preprocessing import Scan
from voxbook.registration.transform_models.diffeomorphic import DiffeomorphicModel
from voxbook.registration.transform_models.elastic import ElasticEnergy

seeds, dims = st.integers(0, 1000), st.sampled_from([2, 3])
GRIDS = {2: Grid.of((150, 130), (1.0, 1.2), (7, -3), [0.8, -0.6, 0.6, 0.8]), 3: Grid.of((24, 52, 48), (1.0, 1.0, 2.0))}


def create_random_field(seed, dim, amplitude=0.4):
    rng = np.random.default_rng(seed)
    grid = Grid.of(
        rng.integers(2, 14, dim), rng.uniform(1, 3, dim), rng.normal(size=dim), ortho_group.rvs(dim, random_state=rng)
    )
    return torch.from_numpy(rng.normal(0, amplitude, (dim, *grid.shape))).float(), grid


def create_texture_pair(dim, seed=90):
    """One texture before and after a deformation that is too fine for the B-spline, and that deformation in mm."""
    rng, grid = np.random.default_rng(seed), GRIDS[dim]

    def create_noise(sigma):
        values = ndimage.gaussian_filter(rng.normal(size=grid.shape), sigma / grid.spacing[::-1])
        return values / values.std()

    texture, truth = create_noise(1.5) + create_noise(5), np.stack([0.7 * create_noise(4) for _ in range(dim)], -1)
    index = np.indices(grid.shape) + np.moveaxis(truth @ grid.to_index[:-1, :-1].T, -1, 0)[::-1]
    images = (
        one + rng.normal(0, 0.03, grid.shape)
        for one in (ndimage.map_coordinates(texture, index, mode="nearest"), texture)
    )
    return *(Image(one.astype(np.float32), grid) for one in images), torch.from_numpy(truth)


@pytest.fixture(scope="module", params=GRIDS)
def registered_texture(request):
    fixed, moving, truth = create_texture_pair(request.param)
    return register(fixed, moving), truth


@given(seeds, dims)
def test_field_kernels_match_definitions(seed, dim):
    field, grid = create_random_field(seed, dim)

    def compute():
        energy = ElasticEnergy(grid, 0.3, 0.2).evaluate(field)
        composed = compose_step(field, field.flip(0), 4.0, grid)
        warped = warp_linear(field, grid.to_index, grid, 4 * field)
        smoothed = filter_axes(field, design_gaussian_filters(grid, 2.0))
        return energy.cost, energy.gradient, compute_min_determinants(field, grid), composed, smoothed, *warped

    with disable_kernels():
        expected = compute()
    for first, second in zip(compute(), expected, strict=True):
        torch.testing.assert_close(first, second, atol=2e-5 * float(second.abs().max()), rtol=0)


def test_elastic_gradient_does_not_depend_on_thread_count(rng):
    grid, thread_count = Grid.of((60, 70, 80)), torch.get_num_threads()
    field, results = torch.from_numpy(rng.normal(0, 0.2, (3, *grid.shape))).float(), []
    try:
        for count in 1, 3:
            torch.set_num_threads(count)
            results.append(vars(ElasticEnergy(grid, 0.3, 0.2).evaluate(field)))
    finally:
        torch.set_num_threads(thread_count)
    torch.testing.assert_close(*results)


@given(seeds, dims)
def test_inversion_kernel_solves_a_field_without_the_definition(seed, dim):
    field, grid = create_random_field(seed, dim, amplitude=0.1)
    transform, points = FreeFormTransform(field, grid, degree=1), grid.window(-1, 0.7, grid.size + 6).points()
    with patch("voxbook.geometry.freeform._invert_points_iteratively", side_effect=AssertionError):
        solved = invert_points(transform, points.view(-1, dim))
    torch.testing.assert_close(transform.map_extended(solved), points.view(-1, dim), atol=1e-5, rtol=0)


@given(seeds, dims)
def test_filter_matches_scipy(seed, dim):
    field, grid = create_random_field(seed, dim)
    filters, expected = design_gaussian_filters(grid, 2.0), field.numpy()
    for axis, taps in enumerate(filters, 1):
        expected = ndimage.correlate1d(expected, taps, axis, mode="reflect")
    np.testing.assert_allclose(filter_axes(field, filters), expected, atol=1e-6)


@given(seeds, dims)
def test_remove_folding_gives_positive_jacobian(seed, dim):
    field, grid = create_random_field(seed, dim, amplitude=2)
    model = DiffeomorphicModel(grid, AffineTransform(np.eye(dim + 1)))
    assert model.to_transform(model.remove_folding(field, 0.1)).jacobian(grid).min() > 0.099
    assert model.remove_folding(field / 100, 0.1).equal(field / 100)


@pytest.mark.parametrize("mask", [None, torch.arange(130).expand(150, 130) % 30 < 20])
def test_local_correlation_gradient_matches_finite_differences(mask):
    fixed, moving, truth = create_texture_pair(2)
    scans = [Scan.build(fixed, mask, torch.float32), Scan.build(moving, None, torch.float32)]
    level = PairPyramid(FixedPyramid(scans[0], SelfSimilarity.named("ssc", 2)), scans[1]).get_level(((0, 0), (0, 0)))
    model = DiffeomorphicModel(level.grid, AffineTransform(np.eye(3)))
    term, step = LocalCorrelationTerm(level, model), truth.movedim(-1, 0).float().contiguous() / level.grid.voxels**0.5
    step[:, :2] = step[:, -2:] = step[..., :2] = step[..., -2:] = 0  # the overlap at the border is held constant
    start = torch.zeros_like(step)
    higher, lower = (term.evaluate(model.update_parameters(start, size * step)).cost for size in (0.01, -0.01))
    assert float((term.evaluate(start).gradient * step).sum()) == pytest.approx(float(higher - lower) / 0.02, rel=0.02)


def test_auto_recovers_fine_deformation_better_than_bspline(registered_texture):
    result, truth = registered_texture
    spline = register(result.fixed, result.moving, "bspline")
    actual, baseline = ((one.displacement - truth).norm(dim=-1).mean() for one in (result, spline))
    assert result.model == "diffeomorphic" and "dense field" in result.selection_reason
    assert result.converged and not result.failed
    assert actual < min(0.8 * baseline, 0.4 * truth.norm(dim=-1).mean())


def test_dense_transform_is_invertible_and_itk_applies_it(registered_texture, tmp_path):
    result, _ = registered_texture
    grid = result.fixed.grid
    assert result.transform.jacobian(grid).min() >= result.min_jacobian > 0
    assert result.transform.inverse_residual(grid) < 1e-3
    voxbook.save_transform(result.transform, tmp_path / "transform.h5")
    expected = compute_displacement(sitk.ReadTransform(tmp_path / "transform.h5"), grid)
    np.testing.assert_allclose(result.displacement, expected, atol=1e-4)


def test_dense_model_aligns_inverted_contrast_and_ignores_masked_region():
    fixed, moving, truth = create_texture_pair(2)
    mask = torch.arange(150)[:, None].expand(150, 130) < 110
    corrupted = Image(torch.where(mask, -fixed.data, fixed.data.roll(9, 1)), fixed.grid)
    errors = (register(corrupted, moving, "diffeomorphic", fixed_mask=mask).displacement - truth).norm(dim=-1)
    assert errors[mask].mean() < 0.4 * truth.norm(dim=-1).mean() and errors[~mask].mean() < 2


@pytest.mark.parametrize(("bend", "expected"), [(0, "rigid"), (2, "bspline"), (6, "bspline")])
def test_auto_keeps_simple_models_across_contrasts(bend, expected):
    case = create_phantom_case(Recipe(seed=91, degrees=7, shift=5, bend=bend, noise=0.02))
    actual = register(case.fixed, case.moving)
    assert actual.model == expected and actual.selection_reason
    assert (actual.displacement - register(case.fixed, case.moving, expected).displacement).abs().max() < 0.1


def test_auto_adds_no_deformation_to_noisy_rigid_pair_of_one_contrast(rng):
    image = create_phantom_case(Recipe(seed=93), Grid.of((128, 128), 2.0)).moving.data
    fixed, moving = (
        one + torch.from_numpy(rng.normal(0, 0.02, one.shape)).float() for one in (image, image.roll(3, 1))
    )
    assert (register(fixed, moving).displacement - torch.tensor([3, 0])).abs().max() < 0.1


def test_auto_measures_small_local_volume_loss(rng):
    grid, center = Grid.of((72, 72, 72)), np.array([30, 40, 34])[:, None, None, None]
    texture = ndimage.gaussian_filter(rng.normal(size=grid.shape), 1.5)
    offsets = np.indices(grid.shape) - center
    radius = np.linalg.norm(offsets, axis=0)
    strain = (0.95 ** (1 / 3) - 1) * np.exp(-((np.maximum(radius - 10, 0) / 4) ** 2))
    shrunk = ndimage.map_coordinates(texture, center + offsets * (1 + strain), mode="nearest")
    fixed, moving, repeat = (
        one / texture.std() + rng.normal(0, 0.15, grid.shape) for one in (shrunk, texture, texture)
    )
    result = register(fixed, moving)
    change = result.transform.jacobian(grid).numpy() - 1
    assert result.model == "bspline" and "local change" in result.selection_reason
    assert -0.06 < change[radius < 10].mean() < -0.04 and change[radius > 22].std() < 0.005
    assert register(repeat, moving).model == "rigid"


def test_auto_keeps_very_noisy_copies_of_one_volume_rigid(rng):
    texture = ndimage.gaussian_filter(rng.normal(size=(48, 48, 48)), 1.5)
    assert register(*(texture / texture.std() + rng.normal(0, 0.3, texture.shape) for _ in range(2))).model == "rigid"


def test_rigid_is_preferred_to_a_bspline_that_stretches_a_slab():
    rigid, spline = Evidence(-0.34, 0.48, 0.688, 0.38, 0.188), Evidence(-0.23, 0.52, 0.716, 0.43, 0.223)
    assert "stretch" in find_reason_for_rigid(rigid, spline)
    assert find_reason_for_rigid(rigid, spline._replace(overlap_fraction=0.19)) is None


def test_restore_static_regions_undoes_a_slip_by_one_period(rng):
    grid, rows = Grid.of((96, 96)), np.arange(96)[:, None]
    image = np.sin(rows * np.pi / 4) + 4 * ndimage.gaussian_filter(rng.normal(size=grid.shape), 2)
    slid = np.where(np.arange(96) < 48, np.roll(image, 8, 0), image)
    scans = [Scan.build(Image(one, grid), None, torch.float32) for one in (image, slid)]
    level = PairPyramid(FixedPyramid(scans[0], SelfSimilarity.named("ssc", 2)), scans[1]).get_level(((0, 0), (0, 0)))
    dragged = DiffeomorphicModel(grid, AffineTransform(np.eye(3))).to_transform(
        torch.tensor([0.0, 8.0])[:, None, None].expand(2, 96, 96)
    )
    shifts = restore_static_regions(level, level, dragged).displacement(grid)[:80, :, 1]
    assert shifts[:, :44].mean() > 7.9 and shifts[:, 52:].mean() < 1


def test_auto_flags_unrelated_images():
    result = register(create_texture_pair(2)[0], create_texture_pair(2, seed=92)[0])
    assert result.failed


def test_gradients_and_spline_options_select_bspline():
    fixed, moving, _ = create_texture_pair(2)
    differentiable = replace(moving, data=moving.data.clone().requires_grad_())
    assert register(fixed, differentiable).model == register(fixed, moving, stiffness=3.0).model == "bspline"


def crop_texture_pair(size):
    return [image.data[:size, :size].double() for image in create_texture_pair(2)[:2]]


def test_dense_gradients_match_finite_differences(rng):
    inputs = [*crop_texture_pair(32), torch.tensor(1.5, dtype=torch.float64)]
    directions = [torch.from_numpy(np.asarray(rng.normal(size=one.shape))) for one in inputs]
    probe = torch.from_numpy(rng.normal(size=(32, 32, 2)))

    def compute_loss(fixed, moving, stiffness, **options):
        result = register(fixed, moving, "diffeomorphic", stiffness=stiffness, **options)
        assert result.converged and result.history[-1].stage == "diffeomorphic" and result.min_jacobian > 0
        return (result.displacement * probe).sum()

    leaves = [one.clone().requires_grad_() for one in inputs]
    gradients = torch.autograd.grad(compute_loss(*leaves), leaves)
    for index, (gradient, direction) in enumerate(zip(gradients, directions, strict=True)):
        higher, lower = (
            compute_loss(*inputs[:index], inputs[index] + size * direction, *inputs[index + 1 :], tol=1e-8)
            for size in (1e-4, -1e-4)
        )
        assert float((gradient * direction).sum()) == pytest.approx(float(higher - lower) / 2e-4, rel=0.02)


def test_layer_differentiates_dense_model():
    fixed, moving = (image[None, None].float() for image in crop_texture_pair(32))
    layer = voxbook.nn.Registration("diffeomorphic", stiffness=1.0, learn_stiffness=True)
    output = layer(fixed, moving)
    (output.warped - fixed).square().mean().backward()
    assert output.converged.all() and layer.log_stiffness.grad > 0  # a stiffer field fits worse


@pytest.mark.parametrize("is_same_contrast", [False, True])
def test_dense_model_is_as_accurate_as_bspline_on_smooth_warp(is_same_contrast):
    t1, t2 = create_head_phantom(Grid.of((128, 128), 2.0), 94)
    case = plant_deformation(t1, t1 if is_same_contrast else t2, Recipe(seed=94, bend=4, noise=0.02))
    actual, expected = (
        case.compute_displacement_error(register(case.fixed, case.moving, model).transform.to_sitk())
        for model in ("diffeomorphic", "bspline")
    )
    assert actual <= min(1.1 * expected, 0.8)


def test_probability_mask_equals_its_thresholded_mask():
    fixed, moving = crop_texture_pair(64)
    probabilities = torch.linspace(0.01, 0.99, 64).expand(64, 64)
    masks = probabilities, probabilities >= 0.495, None
    actual, expected, unmasked = (register(fixed, moving, "rigid", fixed_mask=mask).displacement for mask in masks)
    assert actual.equal(expected) and not actual.equal(unmasked)


@pytest.mark.parametrize(
    ("name", "index", "minimum"), [("head-slices", 8, 0.7), ("hippocampus", 8, 0.85), ("hearts", 13, 0.6)]
)
def test_auto_overlaps_labels_of_real_pairs(samples, name, index, minimum):
    if not (table := samples / "truth" / name / "pairs.csv").exists():
        pytest.skip("there are no labelled pairs")
    fixed, moving, *labels = (table.parent / one for one in table.read_text().split()[1 + index].split(",")[1:])
    result = register(fixed, moving)
    metrics = voxbook.evaluate_transform(result.transform, fixed_labels=labels[0], moving_labels=labels[1])
    assert metrics["dice"] > minimum and metrics["nonpositive_jacobian_fraction"] == 0 and not result.failed
