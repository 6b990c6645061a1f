import nibabel
import numpy as np
import PIL.Image
import pytest
import SimpleITK as sitk
import torch

from voxbook import InputError, load_image, load_transform, save_image, save_transform
from voxbook.base.atomic import stage_file
from voxbook.evaluation.planted import compute_displacement
from voxbook.geometry.image import get_sitk_grid


@pytest.mark.parametrize("suffix", [".nii", ".nii.gz", ".mha", ".nrrd"])
@pytest.mark.parametrize("dim", [2, 3])
def test_images_survive_a_round_trip(oblique_case, tmp_path, suffix, dim):
    image = oblique_case.fixed.to_sitk()
    if dim == 2:
        image = image[:, :, 20]
        image.SetDirection((0.6, -0.8, 0.8, 0.6))
    sitk.WriteImage(image, tmp_path / f"sitk{suffix}")
    loaded = load_image(tmp_path / f"sitk{suffix}")
    save_image(loaded, tmp_path / f"voxbook{suffix}")
    reloaded = sitk.ReadImage(tmp_path / f"voxbook{suffix}")
    assert loaded.grid.matches(get_sitk_grid(image))
    assert loaded.grid.matches(get_sitk_grid(reloaded))
    np.testing.assert_array_equal(sitk.GetArrayFromImage(reloaded), sitk.GetArrayFromImage(image))


def test_axes_of_length_one_are_dropped_and_a_series_is_refused(tmp_path):
    for shape, expected in ((4, 5, 6, 1), (6, 5, 4)), ((4, 5, 1), (5, 4)), ((1, 5, 6), (6, 5)):
        nibabel.save(nibabel.Nifti1Image(np.ones(shape, ">f4"), np.diag([2.0, 2, 2, 1])), tmp_path / "a.nii")
        grid = load_image(tmp_path / "a.nii").grid
        assert (grid.shape, set(grid.spacing)) == (expected, {2.0})
    nibabel.save(nibabel.Nifti1Image(np.ones((4, 5, 6, 3)), np.eye(4)), tmp_path / "a.nii")
    with pytest.raises(InputError, match="4D series"):
        load_image(tmp_path / "a.nii")


def test_grey_stored_as_colour_is_grey(tmp_path, rng):
    grey = rng.integers(0, 255, (6, 7), np.uint8)
    for mode in "RGB", "RGBA":
        PIL.Image.fromarray(grey).convert(mode).save(tmp_path / "a.png")
        np.testing.assert_array_equal(load_image(tmp_path / "a.png").numpy(), grey)


@pytest.mark.parametrize("suffix", [".h5", ".tfm"])
def test_itk_transforms_survive_a_round_trip(oblique_case, tmp_path, rng, suffix):
    grid = oblique_case.fixed.grid.pooled(6)
    reference = sitk.Image(grid.size.tolist(), sitk.sitkVectorFloat64)
    reference.SetOrigin(grid.origin), reference.SetSpacing(grid.spacing), reference.SetDirection(grid.direction.ravel())
    spline = sitk.BSplineTransformInitializer(oblique_case.fixed.to_sitk(), (2, 3, 4))
    field = sitk.DisplacementFieldTransform(reference)
    for part in spline, field:
        part.SetParameters(rng.normal(size=part.GetNumberOfParameters()).tolist())
    chain = sitk.CompositeTransform([sitk.Euler3DTransform((5, 6, 7), 0.1, 0.2, 0.3, (1, 2, 3)), field, spline])
    sitk.WriteTransform(chain, tmp_path / f"sitk{suffix}")
    save_transform(load_transform(tmp_path / f"sitk{suffix}"), tmp_path / f"voxbook{suffix}")
    actual = load_transform(tmp_path / f"voxbook{suffix}").displacement(grid)
    torch.testing.assert_close(actual, torch.from_numpy(compute_displacement(chain, grid)))


def test_failed_write_keeps_the_earlier_file(tmp_path):
    (tmp_path / "a.txt").write_text("earlier")
    with pytest.raises(KeyboardInterrupt), stage_file(tmp_path / "a.txt") as scratch:
        scratch.write_text("half")
        raise KeyboardInterrupt
    assert [(path.name, path.read_text()) for path in tmp_path.iterdir()] == [("a.txt", "earlier")]


def test_scaled_integer_file_is_float32(tmp_path):
    volume = nibabel.Nifti1Image(np.arange(60, dtype=np.int16).reshape(3, 4, 5), np.eye(4))
    volume.header.set_slope_inter(0.5, 1)
    nibabel.save(volume, tmp_path / "a.nii")
    torch.testing.assert_close(
        load_image(tmp_path / "a.nii").data, 1 + 0.5 * torch.arange(60).view(3, 4, 5).permute(2, 1, 0)
    )
