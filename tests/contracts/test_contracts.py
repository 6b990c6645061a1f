"""Every model, metric, descriptor and optimizer goes through the same checks."""

from dataclasses import replace
from functools import partial

import numpy as np
import pytest
import torch
from dense_model import DenseModel
from torch.nn.functional import avg_pool2d

from outside_descriptors import edge_directions
from voxbook import AffineTransform, Grid, InputError, SelfSimilarity, register
from voxbook.evaluation.fixtures import create_phantom_case
from voxbook.evaluation.planted import Recipe
from voxbook.registration.config import Settings
from voxbook.registration.pipeline import solve_pair
from voxbook.registration.pyramid.fixed import FixedLevel, FixedPyramid
from voxbook.registration.pyramid.levels import PairPyramid
from voxbook.registration.pyramid.preprocessing import Scan
from voxbook.registration.transform_models.bending import BendingEigenbasis
from voxbook.registration.transform_models.bspline import BSplineModel
from voxbook.registration.transform_models.linear import LinearModel
from voxbook.variants import Adam, Descriptors, IntensityMetric, Method, MutualInformation, Solver, StoredFields

CPU = torch.device("cpu")
GRIDS = [Grid.of((42, 56), (1.0, 1.5), (3, -8), [0, -1, 1, 0]), Grid.of((14, 28, 16), (2.0, 1.5, 3.0), (5, 6, 7))]
SLICE = Grid.of((110, 96), 2.0)


def build_bspline(grid, initial, is_finest):
    return BSplineModel.build(BendingEigenbasis.build(grid, 15.0, CPU), grid, initial, is_finest)


def compute_squared_error(fixed, warped, weight):
    return (weight * (fixed - warped).square()).sum() / (weight.sum() + 1e-9)


def compute_local_correlation_cost(fixed, warped, weight):
    """LNCC with a radius of 2."""
    a, b, aa, bb, ab = (avg_pool2d(one, 5, 1) for one in (fixed, warped, fixed**2, warped**2, fixed * warped))
    correlation = (ab - a * b + 0.01) / ((aa - a * a + 0.01) * (bb - b * b + 0.01)).sqrt()
    return (weight * (1 - correlation)).sum() / (weight.sum() + 1e-9)


MODELS = {
    "rigid": partial(LinearModel.build, True),
    "affine": partial(LinearModel.build, False),
    "bspline": build_bspline,
    "dense": DenseModel,
}
MEASURES = [
    Descriptors(),
    StoredFields(),
    MutualInformation(),
    IntensityMetric(metric=compute_squared_error),
    IntensityMetric(metric=compute_local_correlation_cost, radius=2),
]


@pytest.fixture(params=[(name, grid) for name in MODELS for grid in GRIDS], ids=lambda p: f"{p[0]}-{p[1].dim}D")
def model_and_step(request):
    """A model, its parameters for the identity, and a random step of norm 1."""
    name, grid = request.param
    identity = AffineTransform(torch.eye(grid.dim + 1))
    model = MODELS[name](grid, identity, True)
    shape = model.apply_jacobian_transpose(torch.zeros(grid.dim, *model.cells.grid.shape).double()).shape
    step = torch.from_numpy(np.random.default_rng(0).normal(size=shape))
    return model, model.upsample_parameters(None, identity), step / step.norm()


@pytest.fixture(scope="module")
def deformed_case():
    return create_phantom_case(Recipe(seed=80, degrees=6, shift=5, bend=6, bend_scale=30, noise=0.02), SLICE)


def test_model_starts_at_initial_transform_and_points_match_its_transform(model_and_step):
    model, start, step = model_and_step
    torch.testing.assert_close(model.transform_points(start).to_dense(), model.grid.points())
    parameters = model.update_parameters(start, 0.02 * step)
    torch.testing.assert_close(
        model.transform_points(parameters).to_dense(), model.to_transform(parameters)(model.grid.points())
    )
    assert 0.3 < model.compute_min_jacobian(parameters) < 1.1


def test_model_jacobian_is_derivative_of_its_transform_at_unit_scale(model_and_step):
    model, start, step = model_and_step
    centres = model.cells.grid.points()
    expected = (model.to_transform(model.update_parameters(start, 1e-6 * step))(centres) - centres) / 1e-6
    actual = model.apply_jacobian(step).movedim(0, -1)
    inside = tuple(slice(count) for count in np.array(model.grid.shape) // model.cells.voxels)  # omits partial cells
    actual, expected = actual[inside], expected[inside]
    assert actual.square().sum(-1).mean().sqrt() == pytest.approx(1, abs=0.25)
    assert torch.cosine_similarity(actual.flatten(), expected.flatten(), 0) > 0.9  # a dense field's kinks are smoothed


def test_model_transpose_and_hessian_diagonal_match_its_jacobian(model_and_step, rng):
    model, _, step = model_and_step
    displacements, dim = model.apply_jacobian(step), model.grid.dim
    gradient = torch.from_numpy(rng.normal(size=displacements.shape))
    torch.testing.assert_close(
        (gradient * displacements).sum(), (model.apply_jacobian_transpose(gradient) * step).sum()
    )
    hessians = torch.einsum("i...,j...->ij...", gradient, gradient)
    unit_step = (step == step.max()).double()
    expected = (gradient * model.apply_jacobian(unit_step)).sum(0).square().sum()
    assert hessians.shape[:2] == (dim, dim)
    torch.testing.assert_close((model.project_hessian_diagonal(hessians) * unit_step).sum(), expected)


@pytest.mark.parametrize("measure", MEASURES, ids=lambda measure: type(measure).__name__)
def test_metric_gradient_descends_and_follows_in_place_updates(deformed_case, measure):
    scan = Scan.build(deformed_case.moving, None, torch.float32)
    level = PairPyramid(FixedPyramid(scan, SelfSimilarity.named("ssc", 2)), scan).select_levels(np.eye(2))[-1]
    model, parameters = LinearModel(level.grid, True, CPU), torch.eye(3).double()
    parameters[0, 2] = 1.0
    with torch.no_grad():
        term = measure.build_term(level, model, parameters, 0)
        before = term.evaluate(parameters)
        parameters.copy_(model.update_parameters(parameters, -0.5 * before.gradient / before.gradient.norm()))
        assert term.evaluate(parameters).cost < before.cost
    assert 0.4 < parameters[0, 2] < 0.7


@pytest.mark.parametrize("optimizer", [Solver(), Adam()], ids=lambda optimizer: type(optimizer).__name__)
@pytest.mark.parametrize("measure", MEASURES, ids=lambda measure: type(measure).__name__)
def test_every_metric_and_optimizer_recovers_rigid_motion(deformed_case, measure, optimizer):
    image, truth = deformed_case.moving, torch.tensor([[0.9994, -0.0349, 3], [0.0349, 0.9994, -4], [0, 0, 1]]).double()
    moved = replace(image, grid=Grid(SLICE.shape, truth.numpy() @ SLICE.to_world))
    result = register(image, moved, "rigid", initial=np.eye(3), method=Method(measures=[measure], solver=optimizer))
    errors = result.displacement - AffineTransform(truth).displacement(SLICE)
    assert result.converged and errors[deformed_case.head].norm(dim=-1).mean() < 0.3


@pytest.mark.parametrize("descriptor", ["ssc", "mind", edge_directions])
def test_every_descriptor_recovers_deformation_across_contrasts(deformed_case, descriptor):
    result = register(deformed_case.fixed, deformed_case.moving, descriptor=descriptor)
    assert deformed_case.compute_displacement_error(result.transform.to_sitk()) < 1.2


def test_dense_model_with_adam_replaces_the_last_stage(deformed_case):
    def register_dense(optimizer):
        method = Method(edit_stages=lambda old: [*old[:-1], replace(old[-1], model=DenseModel, optimizer=optimizer)])
        return register(deformed_case.fixed, deformed_case.moving, stiffness=0.5, method=method)

    result, affine = register_dense(Adam()), register(deformed_case.fixed, deformed_case.moving, "affine")
    actual, baseline = (deformed_case.compute_displacement_error(one.transform.to_sitk()) for one in (result, affine))
    assert result.history[-1].stage == "dense" and not result.failed and result.min_jacobian > 0
    assert actual < 0.6 * baseline
    with pytest.raises(InputError, match="DiffusionEnergy has no build_hessian"):
        register_dense(Solver())


def test_pointwise_metric_gives_same_result_with_both_samplers():
    image = create_phantom_case(Recipe(seed=81), Grid.of((30, 36, 32), 6.0)).moving
    truth = AffineTransform(np.eye(4) + np.pad([[4.0], [-3], [2]], ((0, 1), (3, 0))))
    moved, sample_counts = replace(image, grid=Grid(image.grid.shape, truth.matrix.numpy() @ image.grid.to_world)), []

    def compute_cost(fixed, warped, weight):
        sample_counts.append(weight.shape[-1] if weight.ndim == 4 else None)
        return compute_squared_error(fixed, warped, weight)

    for samples in None, 3000:
        method = Method(measures=[IntensityMetric(metric=compute_cost, samples=samples)])
        result = register(image, moved, "rigid", initial=np.eye(4), method=method)
        assert (result.displacement - truth.displacement(image.grid)).norm(dim=-1).mean() < 0.3
        assert sample_counts[-1] is None if samples is None else 0 < sample_counts[-1] <= samples


def test_fixed_pyramid_is_reused_across_moving_images(deformed_case, monkeypatch):
    moving_images = [replace(deformed_case.moving, data=deformed_case.moving.data.roll(shift, 0)) for shift in (0, 2)]
    expected = register(deformed_case.fixed, moving_images[1], tol=0.05).displacement
    fixed = FixedPyramid(Scan.build(deformed_case.fixed, None, torch.float32), SelfSimilarity.named("ssc", 2))

    def solve(moving):
        return solve_pair(
            PairPyramid(fixed, Scan.build(moving, None, torch.float32)), Settings(model="bspline", tol=0.05), None
        )

    solve(moving_images[0])
    monkeypatch.delattr(FixedLevel, "__init__")  # building another level would now raise
    assert solve(moving_images[1]).transform.displacement(SLICE, torch.float32).equal(expected)
