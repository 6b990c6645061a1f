import warnings

import nibabel
import numpy as np
import pytest
import SimpleITK as sitk
import torch

import voxbook
from voxbook import Grid, Image, InputError, register
from voxbook.base.dispatch import disable_kernels
from voxbook.evaluation.fixtures import create_phantom_case
from voxbook.evaluation.phantom import create_head_phantom
from voxbook.evaluation.planted import Recipe, compute_displacement
from voxbook.registration.objectives.metric_adapter import Comparison

MODELS = ["rigid", "affine", "bspline"]


def compute_error(case, result):
    return case.compute_displacement_error(result.transform.to_sitk())


def map_voxels(image, function):
    return Image(function(image.data.clone()), image.grid)


@pytest.mark.parametrize("model", MODELS)
@pytest.mark.parametrize("name", ["translation", "rotation"])
def test_rigid_motion_is_recovered_without_deformation(cases, name, model):
    result = register(cases[name].fixed, cases[name].moving, model)
    assert result.converged
    assert compute_error(cases[name], result) < 0.1
    assert result.similarity_after > result.similarity_before + 0.1


@pytest.mark.parametrize("descriptor", ["ssc", "mind"])
@pytest.mark.parametrize("name", ["free-form", "bias-free-form"])
def test_deformation_is_recovered(cases, name, descriptor):
    assert compute_error(cases[name], register(cases[name].fixed, cases[name].moving, descriptor=descriptor)) < 0.5


def test_stiffness_is_estimated_or_given(cases):
    rigid, deformed = (register(cases[name].fixed, cases[name].moving, "bspline") for name in ("rotation", "free-form"))
    assert rigid.stiffness > 100 * deformed.stiffness
    stiff = register(deformed.fixed, deformed.moving, stiffness=1e4)
    assert stiff.stiffness == 1e4
    assert compute_error(cases["free-form"], stiff) > 3 * compute_error(cases["free-form"], deformed)


def test_rigid_result_is_rigid_even_from_a_sheared_start(cases):
    case = cases["translation"]
    linear = register(case.fixed, case.moving, "rigid", initial=[[1.05, 0.02, -9], [0, 0.97, 4], [0, 0, 1]]).transform
    torch.testing.assert_close(linear.matrix[:2, :2] @ linear.matrix[:2, :2].T, torch.eye(2).double())


def test_simpleitk_reproduces_the_warped_image_on_an_oblique_grid(oblique_case, tmp_path):
    moving = voxbook.resample(
        oblique_case.moving,
        None,
        Grid.of((70, 88, 80), (2.3, 2.5, 2.4), oblique_case.moving.grid.centre - (91, 109, 83)),
    )
    for model in MODELS:
        result = register(oblique_case.fixed, moving, model)
        voxbook.save_transform(result.transform, tmp_path / "transform.h5")
        transform = sitk.ReadTransform(tmp_path / "transform.h5")
        expected = sitk.GetArrayFromImage(sitk.Resample(moving.to_sitk(), oblique_case.fixed.to_sitk(), transform))
        assert np.abs(result.warped.numpy() - expected)[oblique_case.head].max() < 1e-4 * np.ptp(moving.numpy())
        np.testing.assert_allclose(result.displacement, compute_displacement(transform, result.fixed.grid), atol=1e-3)
    assert oblique_case.compute_displacement_error(transform) < 1.2


def test_torch_definitions_match_kernels(cases):
    case = cases["rotation"]
    fused = register(case.fixed, case.moving, stiffness=30.0, tol=1e-3)
    with disable_kernels():
        defined = register(case.fixed, case.moving, stiffness=30.0, tol=1e-3)
    assert 0 < (fused.displacement - defined.displacement).abs().max() < 0.01


def test_without_gradients_only_the_kernels_run_even_on_float64(cases, monkeypatch):
    monkeypatch.delattr(Comparison, "compare_samples")
    case = cases["free-form"]
    result = register(case.fixed.numpy().astype(float), case.moving.numpy().astype(float))
    assert result.displacement.dtype == result.warped.data.dtype == torch.float64
    assert not result.displacement.requires_grad


def test_two_runs_agree_exactly(oblique_case):
    first, second = (register(oblique_case.fixed, oblique_case.moving).displacement for _ in range(2))
    assert torch.equal(first, second)


def test_all_input_types_give_same_result(oblique_case, tmp_path):
    images, paths = (oblique_case.fixed, oblique_case.moving), (tmp_path / "f.nii.gz", tmp_path / "m.nii")
    for image, path in zip(images, paths, strict=True):
        voxbook.save_image(image, path)
    expected = register(*images, "rigid").displacement
    for pair in paths, map(str, paths), map(nibabel.load, paths), map(sitk.ReadImage, paths):
        torch.testing.assert_close(register(*pair, "rigid").displacement, expected, atol=0.01, rtol=0)


@pytest.mark.parametrize(
    "change",
    [
        lambda data: data * -1e-20,
        lambda data: data * 1e20,
        lambda data: (data * 1000 - 3000).to(torch.int16),
        lambda data: data.double() + 1e6,
        lambda data: data.index_put_((torch.tensor([40, 99, 170]),) * 2, torch.tensor(1e4)),
        lambda data: data.masked_fill_(data < 0.03, torch.nan),
        lambda data: data.index_fill_(0, torch.arange(100, 110), torch.inf),
    ],
    ids=["tiny-negative", "huge", "int16", "offset", "hot-voxels", "nan-air", "infinite-rows"],
)
def test_unusual_intensities_do_not_change_result(cases, change):
    case = cases["rotation"]
    assert compute_error(case, register(map_voxels(case.fixed, change), map_voxels(case.moving, change))) < 0.1


def test_distant_headers_and_large_rotation_are_recovered():
    case = create_phantom_case(Recipe(seed=30, degrees=60, noise=0.02))
    far = Image(case.moving.data, Grid.of((256, 256), origin=(900, -700)))
    actual = register(case.fixed, far, "rigid").displacement - torch.tensor([900, -700])
    assert np.abs(actual.numpy() - case.truth)[case.head].max() < 0.2


def test_flipped_and_transposed_copy_is_the_identity(oblique_case):
    image = oblique_case.moving
    flipped = image.grid.window([image.grid.size[0] - 1, 0, 0], [-1, 1, 1], image.grid.size)
    other = Image(
        image.data.flip(2).permute(1, 2, 0), Grid(tuple(np.roll(flipped.shape, -1)), flipped.to_world[:, [2, 0, 1, 3]])
    )
    assert register(image, other).displacement.abs().max() < 0.05


@pytest.mark.parametrize("slices", [2, 4, 14])
@pytest.mark.parametrize("slab_is_fixed", [True, False])
def test_thin_slab_keeps_its_correct_header(slices, slab_is_fixed):
    t1, t2 = create_head_phantom(Grid.of((60, 110, 90), (2, 2, 2.8)), seed=31)
    slab = Image(t1.data[34 : 34 + slices], t1.grid.window((0, 0, 34), 1, (90, 110, slices)))
    result = register(*((slab, t2) if slab_is_fixed else (t2, slab)), "rigid")
    points = slab.grid.points()
    moved = (result.transform(points) - points).abs().flatten(0, -2).amax(0)
    assert (moved.numpy() < (1, 1, 2.8 if slices == 2 else 1)).all()


@pytest.mark.parametrize("role", ["fixed_mask", "moving_mask"])
def test_mask_selects_aligned_region(cases, role):
    t1, t2 = cases["identity"].fixed, cases["identity"].moving
    discontinuous = torch.cat([t2.data[:110].roll(5, 1), t2.data[110:]])
    top = torch.arange(256)[:, None].expand(256, 256) < 100
    coarse = Image(top[::2, ::2], Grid.of((128, 128), 2.0, 0.5))
    for mask, shift in (top, 5), (coarse, 5), (top.flip(0).numpy(), 0):
        actual = register(t1, discontinuous, "rigid", **{role: mask}).displacement
        assert (actual - torch.tensor([shift, 0])).norm(dim=-1).max() < 0.3


def test_initial_transform_replaces_the_search():
    case = create_phantom_case(Recipe(seed=32, degrees=170, noise=0.02))
    rotation = sitk.Euler2DTransform((127.5, 127.5), np.radians(165))
    assert compute_error(case, register(case.fixed, case.moving, initial=rotation)) < 0.1


def test_unrelated_images_do_not_fold_at_low_stiffness(cases):
    result = register(cases["identity"].fixed, cases["free-form"].moving.data.T, stiffness=1e-4)
    derivatives = np.gradient(result.displacement.double().numpy(), axis=(1, 0))
    determinant = np.linalg.det(np.stack(derivatives, -1) + np.eye(2))
    assert determinant.min() > 0
    assert result.min_jacobian == pytest.approx(determinant.min(), abs=0.03)
    assert result.stiffness > 1e-4


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"moving": np.ones((8, 8, 8))}, "fixed image is 2D but the moving image is 3D"),
        ({"moving": torch.ones(1, 1, 8, 8)}, "one 2D or 3D image"),
        ({"moving": [[1, 2], [3, 4]]}, "not list"),
        ({"moving": np.full((8, 8), np.nan)}, "no finite voxel"),
        ({"model": "elastic"}, "unknown model"),
        ({"descriptor": "sift"}, "unknown descriptor"),
        ({"fixed_mask": np.zeros((8, 8))}, "fixed mask is empty"),
        ({"moving_mask": np.ones((4, 4))}, "moving mask has shape"),
        ({"stiffness": 0}, "stiffness must be"),
        ({"stiffness": "auto"}, "stiffness must be"),
        ({"progress": True}, "must be a function"),
        ({"initial": object()}, "expected a transform"),
        ({"tol": float("nan")}, "tol must be"),
        ({"initial": np.eye(4)}, "initial transform is 3D"),
        ({"initial": np.diag([0, 1, 1])}, "singular"),
        ({"device": "abacus"}, "not available"),
    ],
)
def test_bad_arguments_are_named(arguments, message, rng):
    with pytest.raises(InputError, match=message):
        register(**{"fixed": rng.random((8, 8)), "moving": rng.random((8, 8))} | arguments)


@pytest.mark.parametrize(
    ("fixed", "message"),
    [
        (np.ones((2, 40, 40)), "may have a channel axis"),
        (np.ones((40, 40, 3)), "may have a channel axis"),
        (voxbook.Image(np.ones((40, 40)), voxbook.Grid.of((40, 40), 0.5)), "moving array has no spacing"),
        (np.ones((40, 40), complex), "take their magnitude"),
    ],
)
def test_ambiguous_array_is_refused(fixed, message):
    with pytest.raises(InputError, match=message):
        register(fixed, np.ones((40, 40)))


def test_tiny_mask_is_named(rng):
    with pytest.raises(InputError, match="fixed mask covers only 10 voxels"):
        register(rng.random((40, 40)), rng.random((40, 40)), fixed_mask=np.arange(1600).reshape(40, 40) < 10)


def test_masked_array_equals_missing_voxels(cases):
    fixed, moving = cases["rotation"].fixed.numpy()[::2, ::2], cases["rotation"].moving.numpy()[::2, ::2]
    is_masked = np.indices(fixed.shape)[0] > 80
    actual = register(np.ma.array(np.where(is_masked, fixed.T, fixed), mask=is_masked), moving, "rigid")
    assert actual.displacement.equal(register(np.where(is_masked, np.nan, fixed), moving, "rigid").displacement)


def test_failure_warns_on_every_call_and_is_first_in_repr(rng):
    with warnings.catch_warnings(record=True, action="default") as caught:
        results = [register(rng.random((64, 64)), rng.random((64, 64)), "rigid") for _ in range(2)]
    assert [(one.category, one.filename) for one in caught] == [(voxbook.RegistrationFailedWarning, __file__)] * 2
    assert repr(results[0]).startswith("Result(failed=True")


def test_warped_ct_is_air_where_the_moving_scan_ends(cases):
    fixed, moving = (
        1500 * image.numpy().clip(0)[::2, ::2] - 1000 for image in (cases["identity"].fixed, cases["identity"].moving)
    )
    assert register(fixed, moving[:90], "rigid").warped.data[100:].max() < -950
    assert register(fixed, moving[:90], "rigid", fill=7).warped.data[100:].unique().tolist() == [7]
