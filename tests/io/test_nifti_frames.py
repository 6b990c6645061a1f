"""NIfTI headers that ITK, FSL and FreeSurfer each read differently, against those tools' own libraries."""

import warnings

import nibabel
import nitransforms
import numpy as np
import pytest
import SimpleITK as sitk
from fsl.data.image import Image as FslImage
from fsl.transform import flirt
from scipy import ndimage

import voxbook
from voxbook import InputWarning, load_image
from voxbook.geometry.image import get_sitk_grid
from voxbook.registration.pyramid.preprocessing import find_usable_voxels

pytestmark = pytest.mark.filterwarnings("ignore::voxbook.InputWarning")

TEXTURE = ndimage.gaussian_filter(np.random.default_rng(0).normal(size=(30, 32, 28)), 2).astype(np.float32)
SCANNER = np.diag([-2.5, -2.5, 2.5, 1])
SHIFTED, SHEARED, SCALED = (
    SCANNER + np.outer([9, -12, 0, 0], [0, 0, 0, 1]),
    SCANNER.copy(),
    SCANNER * [1.2, 1.2, 1.2, 1],
)
SHEARED[1, 2] = 0.6


def write_nifti(path, sform, sform_code, qform_code, array=TEXTURE, units="mm"):
    header = nibabel.Nifti1Header()
    header.set_data_shape(array.shape)
    header.set_qform(SCANNER, qform_code)
    header.set_sform(sform, sform_code)
    header.set_xyzt_units(units)
    nibabel.save(nibabel.Nifti1Image(array, None, header), path)
    return path


def resample_with_itk(moving, fixed, transform):
    return sitk.GetArrayFromImage(sitk.Resample(sitk.ReadImage(moving), sitk.ReadImage(fixed), transform))


@pytest.mark.parametrize("sform", [SHIFTED, SHEARED, SCALED])
@pytest.mark.parametrize(("sform_code", "qform_code"), [(1, 1), (2, 1), (4, 4), (1, 2), (0, 1), (0, 0), (2, 0)])
def test_itk_frame_is_predicted_and_forms_are_kept_on_writing(tmp_path, sform, sform_code, qform_code):
    image = load_image(path := write_nifti(tmp_path / "a.nii", sform, sform_code, qform_code))
    if sform is SHEARED and sform_code and not qform_code:
        assert image.grid.nifti.itk_to_world is None
    else:
        np.testing.assert_allclose(
            image.grid.nifti.itk_to_world, get_sitk_grid(sitk.ReadImage(path)).to_world, atol=1e-4
        )
    voxbook.save_image(voxbook.resample(image, None, path), tmp_path / "b.nii.gz")
    expected, actual = nibabel.load(path).header, nibabel.load(tmp_path / "b.nii.gz").header
    assert (actual["sform_code"], actual["qform_code"]) == (sform_code, qform_code)
    np.testing.assert_array_equal(
        [actual.get_sform(), actual.get_qform()], [expected.get_sform(), expected.get_qform()]
    )


def test_transform_works_in_itk_when_the_forms_differ(command, tmp_path, capfd):
    warnings.simplefilter("always", InputWarning)
    fixed = write_nifti(tmp_path / "fixed.nii", SHIFTED, 2, 1)
    moving = write_nifti(tmp_path / "moving.nii", SCANNER, 1, 1, np.roll(TEXTURE, 2, 0))
    assert command("register", fixed, moving, "-o", tmp_path, "--model", "rigid", "--no-report") == 0
    assert sum("15 mm from its qform" in line for line in capfd.readouterr().err.splitlines()) == 1
    actual = resample_with_itk(moving, fixed, sitk.ReadTransform(tmp_path / "transform.h5"))
    np.testing.assert_allclose(actual[3:-3, 3:-3, 3:-3], TEXTURE.T[3:-3, 3:-3, 3:-3], atol=0.01 * np.ptp(TEXTURE))


@pytest.mark.parametrize(("sform", "sform_code"), [(SHIFTED, 2), (SHEARED, 1), (SCALED, 1)])
def test_each_export_works_in_its_own_tools_frame(tmp_path, sform, sform_code):
    fixed = write_nifti(tmp_path / "fixed.nii", sform, sform_code, 1)
    moving = write_nifti(tmp_path / "moving.nii", sform * [1, 1, 1, -1] + np.diag([0, 0, 0, 2]), sform_code, 1)
    transform = sitk.Euler3DTransform((30, 30, 30), 0.05, -0.03, 0.04, (1, 2, -1))
    with pytest.warns(InputWarning, match="from its qform or pixdim"):
        expected = voxbook.resample(moving, transform, fixed, fill=0).numpy()
    for tool in "ants", "lta":
        voxbook.export_transform(transform, tool, fixed, moving, tmp_path)
    lta = nitransforms.linear.load(tmp_path / "moving-to-fixed.lta", fmt="fs")
    for actual in (
        resample_with_itk(moving, fixed, sitk.ReadTransform(tmp_path / "0GenericAffine.mat")),
        nitransforms.resampling.apply(lta, moving, reference=fixed, order=1).get_fdata().T,
    ):
        np.testing.assert_allclose(actual[8:-8, 8:-8, 8:-8], expected[8:-8, 8:-8, 8:-8], atol=1e-4)
    grids = {"fixed": load_image(fixed).grid, "moving": load_image(moving).grid}
    imported = voxbook.load_transform(tmp_path / "moving-to-fixed.lta", **grids)
    np.testing.assert_allclose(imported([[1, 2, 3]])[0], transform.TransformPoint((1, 2, 3)), atol=1e-4)


@pytest.mark.parametrize(
    ("sform", "sform_code", "qform_code", "units"),
    [(SCANNER, 1, 1, "micron"), (SCALED, 1, 1, "mm"), (SHIFTED * [-1, 1, 1, 1], 2, 1, "mm")],
)
def test_flirt_voxel_shift_matches_fslpy(tmp_path, sform, sform_code, qform_code, units):
    grid = load_image(path := write_nifti(tmp_path / "a.nii", sform, sform_code, qform_code, units=units)).grid
    shift = sitk.TranslationTransform(3, (grid.to_world[:3, :3] @ [4, 1, 0]).tolist())
    voxbook.export_transform(shift, "fsl", path, path, tmp_path)
    image, matrix_path = FslImage(str(path)), tmp_path / "moving-to-fixed.mat"
    to_fixed_voxels = flirt.fromFlirt(flirt.readFlirt(matrix_path), image, image, "voxel", "voxel")
    np.testing.assert_allclose(to_fixed_voxels[:3, 3], [-4, -1, 0], atol=1e-4)
    imported = voxbook.load_transform(matrix_path, matrix="fsl", fixed=grid, moving=grid)
    np.testing.assert_allclose(imported.matrix[:3, 3], shift.GetOffset(), atol=1e-6)


@pytest.mark.parametrize(("codes", "units", "expected"), [((1, 1), "micron", 10), ((0, 0), "mm", -10)])
def test_flirt_uses_raw_pixdim_and_radiological_default(tmp_path, codes, units, expected):
    """fslpy is no oracle for the second: it takes such a file as neurological, unlike FSL's programs."""
    grid = load_image(path := write_nifti(tmp_path / "a.nii", SCANNER, *codes, units=units)).grid
    voxbook.export_transform(sitk.TranslationTransform(3, 4 * grid.to_world[:3, 0]), "fsl", path, path, tmp_path)
    assert np.loadtxt(tmp_path / "moving-to-fixed.mat")[0, 3] == pytest.approx(expected)


def test_mask_with_only_the_sform_covers_its_images_voxels(tmp_path):
    image = load_image(write_nifti(tmp_path / "a.nii", SHIFTED, 2, 1))
    mask = nibabel.Nifti1Image((TEXTURE > 0).astype(np.uint8), SHIFTED)
    np.testing.assert_array_equal(find_usable_voxels(image, mask, "fixed"), TEXTURE.T > 0)


def test_unknown_units_are_millimetres_and_negative_pixdim_mirrors(tmp_path, capfd):
    content = bytearray(nibabel.Nifti1Image(TEXTURE, None).to_bytes())
    content[80:92], content[123] = np.float32([-2, 2, 2]).tobytes(), 7
    (tmp_path / "a.nii").write_bytes(content)
    voxbook.save_image(load_image(tmp_path / "a.nii"), tmp_path / "b.nii")
    for path in tmp_path / "a.nii", tmp_path / "b.nii":
        assert load_image(path).grid.points()[0, 0, 1].tolist() == [-2, 0, 0]
        assert sitk.ReadImage(path).TransformIndexToPhysicalPoint((1, 0, 0)) == (-2, 0, 0)
    assert "abs" not in capfd.readouterr().err
