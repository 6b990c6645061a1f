"""Our transforms in other tools' own readers, and theirs in ours, between two different oblique, anisotropic grids."""

import warnings

import nibabel
import nitransforms
import numpy as np
import pytest
import SimpleITK as sitk
import torch
from fsl.data.image import Image as FslImage
from fsl.transform import flirt, fnirt
from scipy.spatial.transform import Rotation

import voxbook
from reference_tools import execute_code
from voxbook import Grid, InputError, load_image, load_transform
from voxbook.cli.main import main
from voxbook.geometry.grid import map_points

LPS_TO_RAS = np.diag([-1.0, -1, 1, 1])
DIRECTIONS = {
    "moving-to-fixed": ("fixed.nii.gz", "moving.nii.gz"),
    "fixed-to-moving": ("moving.nii.gz", "fixed.nii.gz"),
}


@pytest.fixture(scope="module")
def directory(oblique_case, tmp_path_factory):
    """A right-handed fixed image, a left-handed moving one, and each model's result with all of its exports."""
    directory = tmp_path_factory.mktemp("exchange")
    axes = Rotation.from_euler("xyz", [-8, 5, 17], degrees=True).as_matrix() * [-2.4, 3.1, 2.7]
    grid = Grid.of((78, 80, 92), 1, oblique_case.moving.grid.centre - axes @ [45.5, 39.5, 38.5], axes)
    voxbook.save_image(oblique_case.fixed, fixed := str(directory / "fixed.nii.gz"))
    voxbook.save_image(voxbook.resample(oblique_case.moving, None, grid), moving := str(directory / "moving.nii.gz"))
    for model in "affine", "bspline":
        assert main(["register", fixed, moving, "-o", str(directory / model), "--model", model, "--no-report"]) == 0
        for tool in "ants", "fsl", "lta":
            pair = "--fixed", fixed, "--moving", moving, "-o", str(directory / model)
            assert main(["export", str(directory / model / "transform.h5"), "--to", tool, *pair]) == 0
    return directory


@pytest.fixture(autouse=True)
def change_directory(directory, monkeypatch):
    monkeypatch.chdir(directory)


def compute_expected_points(model, direction):
    """Voxel centres of a direction's target that lie in the overlap, their indices, and their mapped positions."""
    transform, (target, source) = (
        load_transform(f"{model}/transform.h5"),
        (load_image(n).grid for n in DIRECTIONS[direction]),
    )
    transform = transform if direction == "moving-to-fixed" else transform.inverse()
    points = target.points()[1:-1:3, 1:-1:3, 1:-1:3].reshape(-1, 3)
    points = points[source.window(1, 1, source.size - 2).holds(map_points(source.to_index, transform(points)) - 1)]
    return points.numpy(), map_points(target.to_index, points).round().long().numpy(), transform(points).numpy()


def assert_same_image(expected, model, direction="moving-to-fixed"):
    """`expected` is indexed [x, y, z]. The identity would differ by most of the range."""
    target, source = DIRECTIONS[direction]
    transform = load_transform(f"{model}/transform.h5")
    actual = (
        voxbook.resample(source, transform if direction == "moving-to-fixed" else transform.inverse(), target).numpy().T
    )
    index = tuple(compute_expected_points(model, direction)[1].T)
    assert np.abs(expected - actual)[index].max() < (1e-3 if direction == "moving-to-fixed" else 0.03) * np.ptp(actual)


def test_antspy_exchange_in_both_directions():
    execute_code("""
import ants, numpy
fixed, moving = ants.image_read("fixed.nii.gz"), ants.image_read("moving.nii.gz")
def apply(name, target, source, *files, invert=None):
    numpy.save(name, ants.apply_transforms(target, source, list(files), whichtoinvert=invert).numpy())
apply("h5", fixed, moving, "bspline/transform.h5")
apply("mat", fixed, moving, "affine/0GenericAffine.mat", invert=[False])
apply("inverse_mat", moving, fixed, "affine/0InverseAffine.mat", invert=[False])
apply("warp", fixed, moving, "bspline/1Warp.nii.gz", "bspline/0GenericAffine.mat", invert=[False, False])
apply("inverse_warp", moving, fixed, "bspline/0GenericAffine.mat", "bspline/1InverseWarp.nii.gz", invert=[True, False])
result = ants.registration(fixed, moving, "SyNOnly", reg_iterations=(3, 0, 0), outprefix="ants_", random_seed=1)
numpy.save("own", result["warpedmovout"].numpy())
""")
    for name, model in ("h5", "bspline"), ("mat", "affine"), ("warp", "bspline"):
        assert_same_image(np.load(f"{name}.npy"), model)
    for name, model in ("inverse_mat", "affine"), ("inverse_warp", "bspline"):
        assert_same_image(np.load(f"{name}.npy"), model, "fixed-to-moving")
    chain = "-t", "ants_1Warp.nii.gz", "-t", "ants_0GenericAffine.mat"
    assert main(["apply", "moving.nii.gz", *chain, "--like", "fixed.nii.gz", "-o", "applied.nii"]) == 0
    assert np.abs(load_image("applied.nii").numpy().T - np.load("own.npy"))[5:-5, 5:-5, 5:-5].max() < 1e-3


def test_surfa_lta_exchange_in_both_directions():
    execute_code("""
import numpy, surfa
lta = surfa.load_affine("affine/moving-to-fixed.lta")
numpy.save("surfa", surfa.load_volume("moving.nii.gz").transform(lta).data)
lta.convert(space="voxel").save("voxel.lta")
""")
    assert_same_image(np.load("surfa.npy"), "affine")
    points, _, mapped = compute_expected_points("affine", "moving-to-fixed")
    np.testing.assert_allclose(load_transform("voxel.lta")(points), mapped, atol=1e-3)


def test_simpleitk_reproduces_the_ants_files():
    field = sitk.DisplacementFieldTransform(sitk.ReadImage("bspline/1Warp.nii.gz", sitk.sitkVectorFloat64))
    chain = sitk.CompositeTransform([sitk.ReadTransform("bspline/0GenericAffine.mat"), field])
    warped = sitk.Resample(sitk.ReadImage("moving.nii.gz"), sitk.ReadImage("fixed.nii.gz"), chain)
    assert_same_image(sitk.GetArrayFromImage(warped).T, "bspline")


@pytest.mark.parametrize("direction", DIRECTIONS)
@pytest.mark.parametrize("kind", ["itk", "fsl", "fs", "field"])
def test_nitransforms_reproduces_each_export(direction, kind):
    target, source = DIRECTIONS[direction]
    ants = "0GenericAffine.mat" if direction == "moving-to-fixed" else "0InverseAffine.mat"
    with warnings.catch_warnings(action="ignore"):
        if kind == "field":
            expected = nitransforms.nonlinear.load(f"bspline/{direction}-itk-warp.nii.gz", fmt="itk")
        else:
            name = {"itk": ants, "fsl": f"{direction}.mat", "fs": f"{direction}.lta"}[kind]
            expected = nitransforms.linear.load(f"affine/{name}", fmt=kind, reference=target, moving=source)
        warped = nitransforms.resampling.apply(expected, source, reference=target, order=1)
    assert_same_image(warped.get_fdata(), "bspline" if kind == "field" else "affine", direction)


@pytest.mark.parametrize("direction", DIRECTIONS)
def test_fslpy_reads_exported_matrix_and_warp(direction):
    target, source = map(FslImage, DIRECTIONS[direction])
    points, _, mapped = compute_expected_points("affine", direction)
    to_target = flirt.fromFlirt(flirt.readFlirt(f"affine/{direction}.mat"), source, target, "world", "world")
    np.testing.assert_allclose(
        map_points(LPS_TO_RAS @ to_target @ LPS_TO_RAS, torch.from_numpy(mapped)), points, atol=1e-3
    )
    points, _, mapped = compute_expected_points("bspline", direction)
    field = fnirt.readFnirt(f"bspline/{direction}-fsl-warp.nii.gz", source, target, "relative")
    np.testing.assert_allclose(field.transform(points * [-1, -1, 1], "world", "world") * [-1, -1, 1], mapped, atol=1e-3)


def test_exported_inverse_warp_inverts_transform():
    points, _, mapped = compute_expected_points("bspline", "moving-to-fixed")
    inverse = load_transform("bspline/0InverseAffine.mat").then(load_transform("bspline/1InverseWarp.nii.gz"))
    assert np.linalg.norm(inverse(mapped) - torch.from_numpy(points), axis=1).max() < 0.05
    actual = load_transform("bspline/transform.h5")
    assert actual.inverse_residual(load_image("fixed.nii.gz").grid) < 1e-3


@pytest.mark.parametrize(
    "options",
    [
        "-t affine/0GenericAffine.mat",
        "-t affine/moving-to-fixed.lta",
        "-t affine/moving-to-fixed.mat --matrix fsl",
        "-i affine/fixed-to-moving.mat --matrix FSL",
        "-t affine/fixed-to-moving.mat --matrix fsl --inverse",
        "-t ras.txt --matrix ras",
        "-t bspline/transform.h5 -i bspline/transform.h5 -t affine/transform.h5",
    ],
)
def test_apply_accepts_external_formats_and_chains(command, tmp_path, options):
    np.savetxt("ras.txt", LPS_TO_RAS @ load_transform("affine/transform.h5").matrix.numpy() @ LPS_TO_RAS)
    assert command("apply", "moving.nii.gz", *options.split(), "--like", "fixed.nii.gz", "-o", tmp_path / "a.nii") == 0
    assert_same_image(nibabel.load(tmp_path / "a.nii").get_fdata(), "affine")


def test_initial_flirt_matrix_requires_matrix_option(command, tmp_path, capsys):
    arguments = "register", "fixed.nii.gz", "moving.nii.gz", "-o", tmp_path, "--initial", "affine/moving-to-fixed.mat"
    assert command(*arguments) == 2
    assert "--matrix fsl" in capsys.readouterr().err
    assert command(*arguments, "--matrix", "fsl", "--model", "affine", "--no-report") == 0
    points, _, mapped = compute_expected_points("affine", "moving-to-fixed")
    assert np.abs(load_transform(tmp_path / "transform.h5")(points).numpy() - mapped).max() < 1


def test_ras_fields_are_converted_and_fsl_fields_are_refused(tmp_path):
    field = nibabel.load("bspline/1Warp.nii.gz")
    assert (field.shape[3:], field.header["intent_code"]) == ((1, 3), 1007)
    ras_field = nibabel.Nifti1Image(field.get_fdata() * [-1, -1, 1], field.affine)
    ras_field.header["intent_code"] = 1006
    nibabel.save(ras_field, tmp_path / "ras.nii")
    sitk.WriteImage(sitk.ReadImage(tmp_path / "ras.nii"), tmp_path / "itk.mha")
    for path in tmp_path / "ras.nii", tmp_path / "itk.mha":
        torch.testing.assert_close(load_transform(path).coefficients, load_transform(field.get_filename()).coefficients)
    for name in "bspline/moving-to-fixed-fsl-warp.nii.gz", "fixed.nii.gz":
        with pytest.raises(InputError, match="not a displacement field"):
            load_transform(name)
    with pytest.raises(InputError, match="cannot represent a deformation"):
        voxbook.save_transform(load_transform("bspline/transform.h5"), tmp_path / "a.mat")


def test_2d_field_matches_simpleitk(cases, tmp_path):
    result = voxbook.register(cases["free-form"].fixed, cases["free-form"].moving)
    voxbook.save_transform(result.transform, tmp_path / "w.nii.gz", like=result.fixed.grid)
    np.testing.assert_allclose(
        sitk.GetArrayFromImage(sitk.ReadImage(tmp_path / "w.nii.gz")), result.displacement, 0, 1e-4
    )
    reloaded = load_transform(tmp_path / "w.nii.gz").displacement(result.fixed.grid)
    np.testing.assert_allclose(reloaded, result.displacement, atol=1e-4)


def test_affine_export_refuses_directory_with_stale_warp(tmp_path):
    arguments = "ants", "fixed.nii.gz", "moving.nii.gz", tmp_path
    voxbook.export_transform("bspline/transform.h5", *arguments)
    earlier = {path: path.read_bytes() for path in tmp_path.iterdir()}
    with pytest.raises(InputError, match="would be mistaken for part of this export"):
        voxbook.export_transform("affine/transform.h5", *arguments)
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == earlier


def test_jacobian_map_matches_finite_differences(command, tmp_path):
    assert command("jacobian", "bspline/transform.h5", "--like", "fixed.nii.gz", "--log", "-o", tmp_path / "j.nii") == 0
    sitk_transform, (points, index, _) = (
        sitk.ReadTransform("bspline/transform.h5"),
        compute_expected_points("bspline", "moving-to-fixed"),
    )
    steps = np.array([[sitk_transform.TransformPoint(p + 0.01 * step) for step in np.eye(4, 3)] for p in points[::50]])
    expected = np.log(np.linalg.det((steps[:, :3] - steps[:, 3:]) / 0.01))
    assert (
        np.abs(nibabel.load(tmp_path / "j.nii").get_fdata()[tuple(index[::50].T)] - expected).max()
        < 0.1 * expected.std()
    )
