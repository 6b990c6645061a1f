"""The subgrid sampler of large volumes, applied to small ones."""

import numpy as np
import pytest
import torch

from voxbook import Grid, Image, register
from voxbook.evaluation.fixtures import create_phantom_case
from voxbook.evaluation.gradients import compute_finite_difference_errors
from voxbook.evaluation.planted import Recipe
from voxbook.geometry.spline_derivatives import evaluate_quadratic_derivatives
from voxbook.geometry.splines import evaluate_spline
from voxbook.registration.objectives.subgrid_distance import make_positive_semidefinite
from voxbook.variants import Descriptors, Method, Robust


def build_method(max_count, **options):
    return Method(measures=[Descriptors(samples=max_count, **options)])


@pytest.mark.parametrize("dim", [2, 3])
def test_quadratic_derivatives_match_spline_and_have_exact_gradients(rng, dim):
    coefficients, points = (
        torch.tensor(x, requires_grad=True) for x in (rng.random([4] * dim), rng.uniform(-1, 4, (dim, 9)))
    )
    values = evaluate_spline(coefficients[None], points.T, 2)
    torch.testing.assert_close(
        evaluate_quadratic_derivatives(coefficients, points),
        torch.cat([values, *torch.autograd.grad(values.sum(), points)]),
    )
    assert torch.autograd.gradcheck(evaluate_quadratic_derivatives, (coefficients, points))


def test_indefinite_blocks_get_zero_min_eigenvalue(rng):
    blocks = torch.tensor(rng.normal(size=(3, 3, 200)))
    blocks = blocks + blocks.transpose(0, 1) + 3 * torch.eye(3)[..., None]
    blocks[..., 0], blocks[..., 1] = 0, -torch.eye(3)
    before, after = (
        torch.linalg.eigvalsh(b.movedim(-1, 0))[:, 0] for b in (blocks, make_positive_semidefinite(blocks))
    )
    torch.testing.assert_close(after, before.clamp(min=0))


@pytest.mark.parametrize("options", [{}, {"robust": Robust("huber", 1.345, in_mads=True)}])
def test_subgrid_solve_recovers_deformation_on_oblique_grid(oblique_case, options):
    case = oblique_case
    result = register(case.fixed, case.moving, method=build_method(150_000, **options))
    assert (
        result.converged and case.compute_displacement_error(result.transform.to_sitk()) < 0.3 * case.fixed.grid.voxel
    )
    assert not result.displacement.equal(
        register(case.fixed, case.moving, method=build_method(None, **options)).displacement
    )


def test_small_mask_uses_dense_metric(oblique_case):
    case, mask = oblique_case, torch.zeros(oblique_case.fixed.grid.shape)
    mask[23] = 1
    actual, expected = (
        register(case.fixed, case.moving, "rigid", fixed_mask=mask, method=build_method(n)) for n in (50_000, None)
    )
    assert actual.displacement.equal(expected.displacement)


def test_sampled_metric_ignores_masked_voxels(oblique_case):
    case, method = oblique_case, build_method(300_000)
    mask_values = torch.ones(case.fixed.grid.shape, dtype=torch.bool)
    mask_values[..., 56:] = False
    moved = Image(torch.where(mask_values, case.clean_moving.data, case.clean_moving.data.roll(1, 1)), case.moving.grid)

    def compute_drift(**masks):
        return register(case.clean_moving, moved, "rigid", method=method, **masks).displacement.norm(dim=-1).mean()

    mask_values[..., 53:] = False
    assert max(compute_drift(fixed_mask=mask_values), compute_drift(moving_mask=mask_values)) < compute_drift() / 10


@pytest.mark.parametrize(("model", "stiffness", "samples"), [("affine", None, 20_000), ("bspline", 2.0, 5000)])
def test_sampled_gradients_equal_central_differences(model, stiffness, samples):
    case = create_phantom_case(Recipe(11, 5, shift=3, bend=6, noise=0.02), Grid.of((22, 28, 24), 8.0))
    assert (
        max(
            compute_finite_difference_errors(
                case.fixed, case.moving, model, stiffness, directions=1, method=build_method(samples)
            )
        )
        < 1e-4
    )


@pytest.mark.parametrize("defect", ["fixed", "moving", "apart"])
def test_constant_image_reports_no_structure(oblique_case, defect):
    images = {"fixed": oblique_case.fixed, "moving": oblique_case.moving}
    start = np.eye(4)
    if defect == "apart":
        start[0, 3] = 1e4
    else:
        images[defect] = Image(torch.ones(images[defect].grid.shape), images[defect].grid)
    result = register(**images, initial=start, method=build_method(50_000))
    assert "no structure" in result.stop_reason and result.displacement.isfinite().all()
