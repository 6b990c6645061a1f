import numpy as np
import pytest
import SimpleITK as sitk
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import ndimage
from scipy.stats import ortho_group

from voxbook import AffineTransform, CompositeTransform, Grid, Image, resample
from voxbook.base.dispatch import disable_kernels
from voxbook.evaluation.planted import compute_displacement
from voxbook.geometry.freeform import FreeFormTransform
from voxbook.geometry.image import create_sitk_image
from voxbook.geometry.pyramid import Pyramid
from voxbook.geometry.sampling import Interpolator, sample_at
from voxbook.geometry.separable import SeparableField
from voxbook.geometry.splines import evaluate_spline
from voxbook.registration.transform_models.bending import BendingEigenbasis

seeds, dims = st.integers(0, 10_000), st.sampled_from([2, 3])
CPU = torch.device("cpu")


def create_random_grid(rng, dim):
    """Oblique, anisotropic and, half of the time, left-handed."""
    shape = rng.integers(9, 24, dim)
    grid = Grid.of(shape, rng.uniform(0.7, 3, dim), 0, ortho_group.rvs(dim, random_state=rng))
    return Grid.of(shape, grid.spacing, rng.normal(0, 2, dim) + 40 - grid.centre, grid.direction)


def create_random_warp(rng, grid, amplitude=0.6):
    knots = BendingEigenbasis.build(grid, 7.0, CPU).knots
    matrix = np.eye(grid.dim + 1)
    matrix[:-1] += rng.normal(0, 0.02, (grid.dim, grid.dim + 1))
    deformation = FreeFormTransform(torch.from_numpy(rng.normal(0, amplitude, (grid.dim, *knots.shape))), knots)
    return CompositeTransform([AffineTransform(matrix), deformation])


@given(seeds, dims, st.integers(0, 3))
def test_splines_equal_scipy(seed, dim, degree):
    rng = np.random.default_rng(seed)
    data, index = rng.random((7, 9, 8)[:dim]), rng.uniform(-2, 10, (50, dim))
    expected = ndimage.map_coordinates(data, index.T[::-1], order=degree, prefilter=False, mode="nearest")
    for evaluate in evaluate_spline, sample_at:
        np.testing.assert_allclose(evaluate(torch.tensor(data)[None], torch.tensor(index), degree)[0], expected)


@given(seeds, dims, st.integers(1, 2))
def test_interpolation_kernel_matches_definition(seed, dim, degree):
    rng = np.random.default_rng(seed)
    source, target = create_random_grid(rng, dim), create_random_grid(rng, dim)
    interpolator = Interpolator(
        torch.tensor(rng.random(source.shape), dtype=torch.float32), degree, np.tile([0.5, 3], (dim, 1))
    )
    index = create_random_warp(rng, target).to_separable(target).apply_matrix(source.to_index).pad(2)
    with disable_kernels():
        expected = interpolator(index)
    torch.testing.assert_close(interpolator(index), expected, atol=5e-5, rtol=0)


def test_interpolation_kernel_is_finite_for_extreme_coordinates():
    interpolator = Interpolator(torch.rand(5, 6, 7), 2, np.tile([0.5, 3], (3, 1)))
    field = SeparableField.from_grid(Grid.of((4, 4, 4)), CPU)
    for factor in 1e30, -1e30, float("nan"):
        assert interpolator(SeparableField(field.coefficients * factor, field.bases))[0].isfinite().all()


@given(seeds, dims)
def test_transforms_equal_simpleitk_inside_and_outside_their_domain(seed, dim):
    rng = np.random.default_rng(seed)
    grid = create_random_grid(rng, dim)
    warp = create_random_warp(rng, grid)
    for on in grid, grid.window(-3.3, 1.7, grid.size), create_random_grid(rng, dim):
        np.testing.assert_allclose(warp.displacement(on), compute_displacement(warp.to_sitk(), on), atol=1e-9)


@pytest.mark.parametrize(
    ("name", "interpolator"),
    [("nearest", sitk.sitkNearestNeighbor), ("linear", sitk.sitkLinear), ("cubic", sitk.sitkBSpline)],
)
@given(seeds, dims, st.sampled_from([torch.float32, torch.float64]))
def test_resampling_equals_simpleitk(name, interpolator, seed, dim, dtype):
    rng = np.random.default_rng(seed)
    source, target = create_random_grid(rng, dim), create_random_grid(rng, dim)
    image, warp = Image(torch.tensor(rng.random(source.shape), dtype=dtype), source), create_random_warp(rng, target)
    expected = sitk.Resample(
        image.to_sitk(), Image(torch.zeros(target.shape), target).to_sitk(), warp.to_sitk(), interpolator
    )
    is_different = np.abs(resample(image, warp, target, name).numpy() - sitk.GetArrayFromImage(expected)) > 1e-4
    assert is_different.sum() <= 2  # a point within rounding of the border may fall on either side


def test_nan_voxel_does_not_spread():
    data = torch.ones(8, 9, 10)
    data[4, 4, 5] = torch.nan
    image = Image(data, Grid.of(data.shape))
    shift = np.eye(4) + np.pad(np.full((3, 1), 0.25), ((0, 1), (3, 0)))
    assert resample(image, AffineTransform(shift), image).data.isnan().nonzero().tolist() == [[4, 4, 5]]


@given(seeds, dims)
def test_inverse_of_large_deformation(seed, dim):
    rng = np.random.default_rng(seed)
    grid = create_random_grid(rng, dim)
    warp = create_random_warp(rng, grid, amplitude=1.2)
    if warp.parts[1].min_jacobian(6) > 0.1:
        torch.testing.assert_close(warp.inverse()(warp(grid.points())), grid.points(), atol=1e-3, rtol=0)


def test_inverse_as_an_itk_field(rng):
    grid = create_random_grid(rng, 3)
    warp = create_random_warp(rng, grid)
    inverse, points = warp.inverse().to_sitk(), grid.points().view(-1, 3)[::17]
    back = np.array([inverse.TransformPoint(point.tolist()) for point in warp(points)])
    assert np.abs(back - points.numpy()).max() < 0.05


def test_inverse_has_gradients(rng):
    grid = create_random_grid(rng, 2)
    deformation, points = create_random_warp(rng, grid).parts[1], grid.points()[4:6, 4:6]

    def inverse(coefficients):
        return FreeFormTransform(coefficients, deformation.knots).inverse()(points)

    assert torch.autograd.gradcheck(inverse, deformation.coefficients.requires_grad_(), atol=1e-4)


@given(seeds, dims)
def test_min_jacobian_equals_autograd(seed, dim):
    rng = np.random.default_rng(seed)
    deformation = create_random_warp(rng, create_random_grid(rng, dim), amplitude=2).parts[1]
    points = deformation.knots.window(1, 1 / 3, (deformation.knots.size - 3) * 3 + 1).points().requires_grad_()
    moved = deformation.map_extended(points)
    rows = [torch.autograd.grad(moved[..., axis].sum(), points, retain_graph=True)[0] for axis in range(dim)]
    assert deformation.min_jacobian() == pytest.approx(torch.stack(rows, -2).det().min().item(), abs=1e-4)


@given(seeds, dims)
def test_pyramid_preserves_linear_ramp(seed, dim):
    rng = np.random.default_rng(seed)
    grid, gradient = create_random_grid(rng, dim), torch.tensor(rng.normal(size=dim))
    level = Pyramid(Image(grid.points() @ gradient, grid))[(1, 0, 1)[:dim]]
    inner = (slice(1, -1),) * dim
    torch.testing.assert_close(level.data[inner], (level.grid.points() @ gradient)[inner])
    np.testing.assert_allclose(level.grid.centre, grid.centre)


@pytest.mark.parametrize("dim", [2, 3])
def test_jacobian_matches_simpleitk_and_inverse_is_reciprocal(rng, dim):
    grid = Grid.of([31, 36, 33][:dim], [1.0, 1.2, 1.5][:dim])
    knots = grid.window(-14, 12, 7)
    deformation = FreeFormTransform(torch.tensor(rng.normal(0, 1.5, (dim, *knots.shape))), knots)
    transform = CompositeTransform([AffineTransform(torch.diag(torch.tensor([*[1.1] * dim, 1.0]))), deformation])
    field = create_sitk_image(transform.displacement(grid).numpy(), grid)
    expected, inner = sitk.GetArrayFromImage(sitk.DisplacementFieldJacobianDeterminant(field)), (slice(1, -1),) * dim
    np.testing.assert_allclose(transform.jacobian(grid)[inner], expected[inner], atol=1e-4)
    assert np.ptp(expected) > 0.2
    round_trip = CompositeTransform([transform.inverse(), transform])
    np.testing.assert_allclose(round_trip.jacobian(grid), 1, atol=1e-3)


@pytest.mark.parametrize("dim", [2, 3])
def test_inverse_kernel_matches_definition(rng, dim):
    grid = Grid.of([14, 15, 40][-dim:], [1.0, 1.2, 1.5][:dim])
    knots = grid.window(-14, 12, 8)
    inverse = FreeFormTransform(torch.tensor(rng.normal(0, 2.5, (dim, *knots.shape))), knots).inverse()
    in_rows = grid.points().view(-1, dim)
    for points in in_rows, in_rows[rng.permutation(len(in_rows))]:
        with disable_kernels():
            expected = inverse(points)
        torch.testing.assert_close(inverse(points), expected, atol=1e-4, rtol=0)
