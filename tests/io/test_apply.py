"""`voxbook apply` and `resample` change no value and drop no information."""

import tracemalloc
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import nibabel
import numpy as np
import PIL.Image
import pytest
import SimpleITK as sitk
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import ndimage
from scipy.spatial.transform import Rotation

import voxbook
from voxbook import FoldingWarning, Grid, Image, InputError, load_image
from voxbook.geometry.image import Metadata
from voxbook.io.images import as_image

SHAPE, AFFINE = (20, 22, 24), np.diag([2.0, 2, 2, 1])
NOISE = ndimage.gaussian_filter(np.random.default_rng(0).normal(size=SHAPE), 2)
TEXTURE = (20 + 200 * (NOISE - NOISE.min()) / np.ptp(NOISE)).astype(np.float32)
RADIUS = np.sqrt(((np.indices(SHAPE) - 10) ** 2).sum(0))
IDENTITY = sitk.AffineTransform(3)


@pytest.fixture
def apply(command, tmp_path, monkeypatch):
    """Runs the command on a nibabel image or an array, and gives the exit status with the output."""
    monkeypatch.chdir(tmp_path)

    def run(image, *options, transform=IDENTITY, like="a.nii.gz", output="b.nii.gz"):
        is_array = isinstance(image, np.ndarray)
        nibabel.save(nibabel.Nifti1Image(image, AFFINE, dtype=image.dtype) if is_array else image, "a.nii.gz")
        sitk.WriteTransform(transform, "t.h5")
        status = command("apply", "a.nii.gz", "-t", "t.h5", "--like", like, "-o", output, *options)
        return status, nibabel.load(output) if status < 2 else None

    return run


@given(st.sampled_from(["linear", "cubic"]), st.tuples(*[st.floats(-1.4, 1.4)] * 3), st.sampled_from([np.nan, np.inf]))
def test_nonfinite_voxels_do_not_spread(interpolation, shift, missing):
    image, transform = np.where(RADIUS < 7, 5.0, missing), sitk.TranslationTransform(3, np.round(shift, 2) + 0.003)
    actual = voxbook.resample(image, transform, image, interpolation).numpy()
    assert np.isfinite(actual).sum() == (RADIUS < 7).sum()
    np.testing.assert_allclose(actual[np.isfinite(actual)], 5)


def test_identity_keeps_a_statistical_map_with_its_intent(apply):
    image = nibabel.Nifti1Image(np.where(RADIUS < 7, TEXTURE, np.nan), AFFINE)
    image.header.set_intent("t test", (17,), "group")
    image.header["toffset"] = 1.25
    output = apply(image)[1]
    np.testing.assert_allclose(output.get_fdata(), image.get_fdata(), rtol=1e-5)
    assert (output.header.get_intent(), output.header["toffset"]) == (("t test", (17,), "group"), 1.25)


def test_scaled_labels_are_rounded_but_scaled_intensities_are_not(apply):
    labels = (4 - RADIUS // 3).clip(0)
    np.testing.assert_array_equal(
        apply(nibabel.Nifti1Image(labels, AFFINE, dtype=np.int16), "--labels")[1].dataobj, labels
    )
    np.testing.assert_allclose(
        apply(nibabel.Nifti1Image(TEXTURE, AFFINE, dtype=np.int16))[1].dataobj, TEXTURE, atol=0.01
    )


@pytest.mark.parametrize(
    ("dtype", "max_label"), [(np.uint8, 4), (np.uint8, 100), (np.int16, 2035), (np.int16, 14175), (np.uint16, 2035)]
)
def test_labels_rescaled_with_a_coarse_slope_are_restored(rng, dtype, max_label):
    labels = rng.choice([0.0, 1, 2, 3, max_label], (5, 6, 7))
    volume = nibabel.Nifti1Image.from_bytes(nibabel.Nifti1Image(labels, AFFINE, dtype=dtype).to_bytes())
    np.testing.assert_array_equal(as_image(volume).numpy().T, labels)


def test_few_values_under_an_explicit_coarse_slope_are_not_rounded(tmp_path):
    volume = nibabel.Nifti1Image((RADIUS < 7) * np.int16(3), AFFINE)
    volume.header.set_slope_inter(0.3, 0)
    nibabel.save(volume, tmp_path / "a.nii")
    assert load_image(tmp_path / "a.nii").data.max() == pytest.approx(0.9)


@pytest.mark.parametrize("value", [np.float64(614_454_277), np.uint32(4_000_000_001), np.int64(2**53 + 1)])
def test_large_labels_are_kept_or_refused(apply, value):
    labels = (RADIUS < 7) * value
    assert np.asarray(apply(labels, "--labels")[1].dataobj).max() == value
    status, output = apply(labels, "--labels", output="b.mgz")
    assert np.asarray(output.dataobj).max() == value if value < 2**31 else status == 2


def test_label_image_without_labels_option_warns_once(apply, capsys):
    for array, options, line_count in [
        ((RADIUS < 9).astype(np.uint8), [], 1),
        ((RADIUS < 9).astype(np.uint8), ["--interpolation", "linear"], 0),
        (TEXTURE.astype(np.uint8) * (RADIUS < 9), [], 0),
        (TEXTURE.astype(np.uint8).repeat(2, 0), [], 0),
    ]:
        apply(array, *options)
        assert sum("--labels" in line for line in capsys.readouterr().err.splitlines()) == line_count


def test_disjoint_transform_is_an_error(apply, tmp_path, capsys):
    assert apply(TEXTURE, transform=sitk.TranslationTransform(3, (500, 0, 0)))[0] == 2
    assert "do not overlap" in capsys.readouterr().err and not (tmp_path / "b.nii.gz").exists()
    assert apply(TEXTURE, transform=sitk.TranslationTransform(3, (-37, -41, 45)))[1].get_fdata().any()


@pytest.mark.parametrize("index", [np.s_[:, :, 10:11], np.s_[:, :, :1], np.s_[:, 5:6]])
def test_reference_of_one_slice_gives_that_slice(apply, index):
    expected = nibabel.Nifti1Image(TEXTURE, AFFINE).slicer[index]
    nibabel.save(expected, "slice.nii")
    actual = apply(TEXTURE, like="slice.nii")[1]
    np.testing.assert_allclose(actual.get_fdata(), expected.get_fdata(), rtol=1e-5)
    np.testing.assert_allclose(actual.affine, expected.affine)


def test_complex_image_stays_complex(apply):
    array = (TEXTURE + 1j * TEXTURE[::-1]).astype(np.complex64)
    actual = np.asarray(apply(array, transform=sitk.TranslationTransform(3, (0, 0, 1)))[1].dataobj)
    np.testing.assert_allclose(actual[..., :-1], (array[..., :-1] + array[..., 1:]) / 2, rtol=1e-5)


@pytest.mark.parametrize(
    ("array", "options", "expected"),
    [
        (np.where(RADIUS < 3, -1000, TEXTURE), [], -1000),
        (np.where(RADIUS < 8, TEXTURE, np.where(RADIUS < 12, -1024, -3024)).astype(np.int16), [], -1024),
        (np.where(RADIUS < 8, TEXTURE / 100, -0.75), [], -0.75),
        (np.where(RADIUS < 8, TEXTURE, 250), [], 250),
        (np.where(RADIUS < 8, TEXTURE, TEXTURE / 50), [], 0),
        (NOISE * 5e4, [], 0),
        (np.ones(SHAPE), [], 0),
        (np.where(RADIUS < 3, -1000, TEXTURE), ["--fill", "-7"], -7),
        (np.where(RADIUS < 8, RADIUS // 2, 9).astype(np.uint8), ["--labels"], 0),
    ],
)
def test_default_fill_is_image_background(apply, array, options, expected):
    output = apply(array, *options, transform=sitk.TranslationTransform(3, (0, 0, 20)))[1]
    assert np.unique(output.dataobj[..., 15:]).tolist() == [expected]


def test_unrepresentable_fill_is_refused():
    with pytest.raises(InputError, match="cannot hold"):
        voxbook.resample(TEXTURE.astype(np.uint8), None, TEXTURE, "nearest", fill=-1)


@pytest.mark.parametrize("x_sign", [1, -1])
def test_diffusion_directions_are_rotated(apply, tmp_path, x_sign):
    """Each volume is a ramp along its own direction, so the output's gradients give the expected table."""
    directions = Rotation.random(3, random_state=0).apply([1, 0, 0]).T
    ramps = np.einsum("axyz,at->xyzt", np.indices(SHAPE), directions).astype(np.float32)
    to_fsl = np.diag([-x_sign, 1, 1])  # FSL reverses x in a right-handed image
    np.savetxt("a.bvec", to_fsl @ directions)
    (tmp_path / "a.bval").write_text("1000 1000 2000\n")
    image = nibabel.Nifti1Image(ramps, AFFINE * [x_sign, 1, 1, 1])
    output = apply(image, transform=sitk.Euler3DTransform((-20 * x_sign, -20, 20), 0.3, -0.2, 0.5))[1].get_fdata()
    gradients = np.array(np.gradient(output, axis=(0, 1, 2)))[:, 10, 10, 10]
    np.testing.assert_allclose(np.loadtxt("b.bvec"), to_fsl @ gradients, atol=1e-4)
    assert (tmp_path / "b.bval").read_text() == "1000 1000 2000\n"
    assert apply(image, output="a.mgz")[0] == 0
    np.testing.assert_allclose(np.loadtxt("a.bvec"), to_fsl @ directions)
    np.testing.assert_allclose(np.loadtxt("a.mgz.bvec"), to_fsl @ directions, atol=1e-5)


def test_inverse_of_a_folding_transform_fails(apply, rng):
    spline = sitk.BSplineTransformInitializer(Image(TEXTURE.T, Grid.of(SHAPE[::-1], (-2, -2, 2))).to_sitk(), (4, 4, 4))
    for deviation, status in (0.5, 0), (20, 1):
        spline.SetParameters(rng.normal(0, deviation, spline.GetNumberOfParameters()).tolist())
        assert apply(TEXTURE, "--inverse", transform=spline)[0] == status
    with pytest.warns(FoldingWarning):
        voxbook.load_transform("t.h5").inverse()


def test_series_is_streamed(apply, command):
    series = np.repeat(TEXTURE[..., None], 600, 3)
    apply(series[..., :2])  # imports and compiles, outside the measurement
    nibabel.save(nibabel.Nifti1Image(series, AFFINE), "a.nii.gz")
    tracemalloc.start()
    assert command("apply", "a.nii.gz", "-t", "t.h5", "--like", "a.nii.gz", "-o", "c.nii.gz") == 0
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak_bytes < series.nbytes / 2
    np.testing.assert_allclose(nibabel.load("c.nii.gz").dataobj, series, rtol=1e-5)


def test_color_pair_is_registered_and_warped_in_color(command, cases, tmp_path):
    case = cases["rotation"]
    for name, stain in {"fixed": (60, 200, 90), "moving": (200, 120, 30)}.items():
        density = getattr(case, name).data.clamp(min=0)
        color = (255 - (density / density.max())[..., None] * torch.tensor(stain)).byte()
        voxbook.save_image(Image(color, case.fixed.grid, Metadata(is_color=True)), tmp_path / f"{name}.png")
    assert command("register", tmp_path / "fixed.png", tmp_path / "moving.png", "-o", tmp_path, "--model", "rigid") == 0
    transform = sitk.ReadTransform(tmp_path / "transform.h5")
    assert case.compute_displacement_error(transform) < 0.2
    expected = sitk.Resample(
        sitk.ReadImage(tmp_path / "moving.png", sitk.sitkVectorFloat32), transform, defaultPixelValue=255
    )
    np.testing.assert_allclose(load_image(tmp_path / "warped.nii.gz").numpy(), sitk.GetArrayFromImage(expected), atol=6)


def test_channels_of_opposite_contrast_do_not_cancel():
    merged = Image(np.stack([TEXTURE, -3 * TEXTURE], -1), Grid.of(SHAPE)).merge_channels()
    assert abs(np.corrcoef(merged.numpy().ravel(), TEXTURE.ravel())[0, 1]) > 0.999


@pytest.mark.parametrize("suffix", [".bvec", ".bvecs"])
def test_only_own_gradient_table_is_replaced_or_removed(apply, suffix):
    series, source_table, output_table = np.stack([TEXTURE] * 4, -1), Path(f"a{suffix}"), Path(f"b{suffix}")
    np.savetxt(source_table, np.eye(3, 4))
    output_table.write_text("notes")
    assert apply(series)[0] == 2 and apply(TEXTURE)[0] == 0 and output_table.read_text() == "notes"
    output_table.unlink()
    assert apply(series)[0] == apply(series, transform=sitk.Euler3DTransform((0, 0, 0), 0.1, 0, 0))[0] == 0
    source_table.unlink()
    assert apply(series)[0] == 0 and not output_table.exists() and not list(Path().glob(".voxbook-*.json"))
    output_table.write_text("notes")
    assert apply(series)[0] == 2


@pytest.mark.parametrize(("values", "slope"), [([0, 1, 254, 255], 1 / 255), ([0, 127, 128, 255], 2 / 255)])
def test_scaled_probabilities_match_nibabel(tmp_path, rng, values, slope):
    volume = nibabel.Nifti1Image(rng.choice(np.uint8(values), SHAPE), AFFINE)
    volume.header.set_slope_inter(slope, 0)
    nibabel.save(volume, path := tmp_path / "a.nii")
    np.testing.assert_allclose(load_image(path).numpy().T, nibabel.load(path).get_fdata(), rtol=1e-6)


@pytest.mark.parametrize("dtype", [np.int16, np.int32])
def test_scaled_label_file_is_integral(tmp_path, rng, dtype):
    labels = rng.choice([0.0, 2, 1035, 2035], SHAPE)
    nibabel.save(nibabel.Nifti1Image(labels, AFFINE, dtype=dtype), tmp_path / "a.nii")
    np.testing.assert_array_equal(load_image(tmp_path / "a.nii", labels=True).numpy().T, labels)


@pytest.mark.parametrize("name", ["b.nii", "b.nrrd"])
@pytest.mark.parametrize("index", [np.s_[:], np.s_[:, :, :1], np.s_[:, :, 3:4], np.s_[:, 5:6]])
def test_replaced_to_world_is_saved(tmp_path, index, name):
    image = as_image(nibabel.Nifti1Image(TEXTURE, AFFINE).slicer[index])
    grid = replace(image.grid, to_world=image.grid.window(5, 2, image.grid.size).to_world)
    voxbook.save_image(replace(image, grid=grid), tmp_path / name)
    assert load_image(tmp_path / name).grid.matches(grid)


def test_png_fill_is_exact_or_refused(command, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    image = PIL.Image.fromarray(TEXTURE[0].astype(np.uint8) % 4)
    image.save("grey.png")
    image.putpalette(range(12))
    image.save("paletted.png")
    sitk.WriteTransform(sitk.TranslationTransform(2, (3, 0)), "t.tfm")
    options = "-t", "t.tfm", "--like", "grey.png", "-o", "b.png"
    for fill in 300, -5, 0.5, "nan":
        assert command("apply", "grey.png", *options, "--fill", fill) == 2
    assert command("apply", "paletted.png", *options, "--labels", "--fill", 9) == 0
    assert load_image("b.png", labels=True).data[0, -1] == 9


def test_fill_may_be_nan(apply):
    output = apply(TEXTURE, "--fill", "nan", transform=sitk.TranslationTransform(3, (0, 0, 20)))[1]
    assert np.isnan(output.dataobj[..., 15:]).all()


@pytest.mark.parametrize("name", ["slice.nrrd", "slice.nii"])
@pytest.mark.parametrize("index", [np.s_[:, :, :1], np.s_[:, :, 3:4], np.s_[:, 5:6, :]])
def test_each_command_accepts_a_slice_as_reference(apply, command, name, index):
    volume = Image(TEXTURE.T, Grid.of(SHAPE[::-1], (-2, -2, 2))).to_sitk()
    sitk.WriteImage(volume[index], name)
    np.testing.assert_allclose(apply(TEXTURE, like=name)[1].get_fdata().squeeze(), TEXTURE[index].squeeze(), rtol=1e-5)
    spline = sitk.BSplineTransformInitializer(volume, (2, 2, 2))
    spline.SetParameters(np.random.default_rng(0).normal(0, 0.5, spline.GetNumberOfParameters()).tolist())
    sitk.WriteTransform(spline, "t.h5")
    for reference, output in (name, "actual.nii"), ("a.nii.gz", "expected.nii"):
        assert command("jacobian", "t.h5", "--like", reference, "-o", output) == 0
    expected = nibabel.load("expected.nii").get_fdata()[index].squeeze()
    np.testing.assert_allclose(load_image("actual.nii").numpy().T, expected, atol=0.02)
    assert apply(TEXTURE, "--inverse", transform=spline, like=name)[0] == 0
    for tool in "ants", "fsl":
        assert command("export", "t.h5", "--to", tool, "--fixed", name, "--moving", "a.nii.gz", "-o", tool) == 0


def test_demo_keeps_an_unrelated_file(command, tmp_path, monkeypatch):
    case = SimpleNamespace(fixed=TEXTURE, moving=TEXTURE)
    monkeypatch.setattr("voxbook.evaluation.fixtures.create_demo_case", lambda: case)
    (path := tmp_path / "phantom-t2.nii.gz").write_text("notes")
    assert command("demo", "-o", tmp_path) == 2 and path.read_text() == "notes"
