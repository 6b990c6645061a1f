"""Unusual but valid files, against nibabel's and SimpleITK's reading of them."""

import shutil

import nibabel
import numpy as np
import PIL.Image
import pydicom
import pytest
import SimpleITK as sitk
import torch
from pydicom.uid import ExplicitVRLittleEndian, MRImageStorage, generate_uid
from scipy.spatial.transform import Rotation

import voxbook
from voxbook import Grid, Image, InputError, load_image
from voxbook.geometry.image import get_sitk_grid

LPS_TO_RAS = np.diag([-1.0, -1, 1, 1])
ROTATION = Rotation.from_euler("xyz", [12, -20, 31], degrees=True).as_matrix()
OBLIQUE = Grid.of((5, 6, 7), (1.1, 0.8, 3.0), (10, -20, 30), ROTATION)
PATIENT = {"PatientName": "Zyxwv^Quentin", "PatientID": "QX7719304", "PatientBirthDate": "19310417"}


def write_dicom(directory, image, prefix="", slopes=None):
    """One series, with its files named and numbered out of order."""
    directory.mkdir(exist_ok=True)
    grid, series, paths = image.grid, generate_uid(), []
    for index, number in enumerate(np.random.default_rng(1).permutation(grid.shape[0])):
        data = pydicom.Dataset()
        data.file_meta = pydicom.dataset.FileMetaDataset()
        data.file_meta.TransferSyntaxUID = ExplicitVRLittleEndian
        data.update(PATIENT | {"SOPClassUID": MRImageStorage, "SOPInstanceUID": generate_uid(), "Modality": "MR"})
        data.SeriesInstanceUID, data.InstanceNumber, data.SliceThickness = series, int(number), 9
        data.ImagePositionPatient = (grid.to_world @ [0, 0, index, 1])[:3].round(6).tolist()
        data.ImageOrientationPatient = grid.direction.T[:2].round(8).ravel().tolist()
        data.PixelSpacing = grid.spacing[1::-1].round(6).tolist()
        if slopes is not None:
            data.RescaleSlope, data.RescaleIntercept = slopes[index], -10
        data.set_pixel_data(image.numpy()[index].astype(np.int16), "MONOCHROME2", 16)
        paths.append(directory / f"{prefix}IM{number}")
        data.save_as(paths[-1], enforce_file_format=True)
    return paths


def remove_position(path):
    data = pydicom.dcmread(path)
    data.ImagePositionPatient = None
    data.save_as(path)


@pytest.fixture
def small_image(rng):
    return Image(torch.from_numpy(rng.integers(0, 999, OBLIQUE.shape, np.int16)), OBLIQUE)


@pytest.mark.parametrize(
    "kind", ["sheared", "skewed", "qform", "sform", "nifti2", "big-endian", "scaled", "mgz", "CASE"]
)
def test_header_matches_nibabel_and_round_trips(tmp_path, small_image, kind):
    affine, array = LPS_TO_RAS @ OBLIQUE.to_world, small_image.numpy().T
    affine[0, 2] += {"sheared": 0.9, "skewed": 0.003}.get(kind, 0)
    image_class = {"nifti2": nibabel.Nifti2Image, "mgz": nibabel.MGHImage}.get(kind, nibabel.Nifti1Image)
    volume = image_class(array, affine, nibabel.Nifti1Header(endianness=">") if kind == "big-endian" else None)
    if kind == "qform":
        volume.set_qform(affine, 1), volume.set_sform(np.eye(4), 0, update_affine=True)
    if kind == "scaled":
        volume.header.set_slope_inter(0.25, -7)
    path = tmp_path / {"mgz": "a.mgz", "CASE": "A.NII.GZ"}.get(kind, "a.nii.gz")
    nibabel.save(volume, path)
    image, expected = load_image(path), nibabel.load(path)
    voxbook.save_image(image, tmp_path / f"b{path.name[1:].lower()}")
    for reading in expected, nibabel.load(tmp_path / f"b{path.name[1:].lower()}"):
        np.testing.assert_allclose(LPS_TO_RAS @ image.grid.to_world, reading.affine, atol=1e-4)
        np.testing.assert_array_equal(image.numpy().T, reading.get_fdata())
    np.testing.assert_allclose(expected.affine, affine, atol=1e-4)


@pytest.mark.parametrize("suffix", [".nii.gz", ".mha", ".nrrd", ".mgz"])
@pytest.mark.parametrize("dtype", [np.uint8, np.int16, np.uint16, np.int32, np.int64])
def test_labels_keep_their_values_and_type(command, tmp_path, rng, suffix, dtype):
    labels = rng.choice(np.array([0, 3, min(np.iinfo(dtype).max, 2**31 - 1)], dtype), OBLIQUE.shape)
    source, target, shift = tmp_path / f"a{suffix}", tmp_path / f"b{suffix}", OBLIQUE.to_world[:3, 0] * 1.2
    voxbook.save_image(Image(labels, OBLIQUE), source)
    sitk.WriteTransform(sitk.TranslationTransform(3, shift.tolist()), tmp_path / "t.tfm")
    assert command("apply", source, "-t", tmp_path / "t.tfm", "--like", source, "--labels", "-o", target) == 0
    moved = load_image(target).numpy()
    np.testing.assert_array_equal(moved[..., :-1], labels[..., 1:])
    assert moved.dtype == (np.int32 if suffix == ".mgz" and dtype in (np.uint16, np.int64) else dtype)


@pytest.mark.parametrize("suffix", [".nii.gz", ".mha"])
def test_single_slice_keeps_its_position_on_writing(command, tmp_path, small_image, suffix):
    sitk.WriteImage(small_image.to_sitk()[:, 3:4], source := tmp_path / "a.nii")
    sitk.WriteTransform(sitk.TranslationTransform(2), tmp_path / "t.tfm")
    assert command("apply", source, "-t", tmp_path / "t.tfm", "--like", source, "-o", tmp_path / f"b{suffix}") == 0
    resampled = sitk.Resample(sitk.ReadImage(tmp_path / f"b{suffix}"), sitk.ReadImage(source))
    np.testing.assert_allclose(sitk.GetArrayFromImage(resampled), small_image.numpy()[:, 3:4], atol=0.05)


def test_png_and_tiff_variants_are_read(tmp_path, rng):
    grey = rng.integers(0, 255, (4, 6, 7), np.uint8)
    pages = [PIL.Image.fromarray(page) for page in grey]
    pages[0].convert("LA").save(tmp_path / "alpha.png")
    PIL.Image.fromarray(grey[0] * np.uint16(200)).save(tmp_path / "deep.PNG")
    for name, options in ("stack.tif", {"compression": "tiff_lzw"}), ("big.tiff", {"big_tiff": True}):
        pages[0].save(tmp_path / name, save_all=True, append_images=pages[1:], **options)
    for name, expected in {
        "alpha.png": grey[0],
        "deep.PNG": grey[0] * 200.0,
        "stack.tif": grey,
        "big.tiff": grey,
    }.items():
        np.testing.assert_array_equal(load_image(tmp_path / name).numpy(), expected)


@pytest.mark.parametrize("inverse", [[], ["--inverse"]])
def test_series_is_resampled_per_volume(command, tmp_path, rng, inverse):
    volume = nibabel.Nifti1Image(rng.random((7, 6, 5, 3), np.float32), LPS_TO_RAS @ OBLIQUE.to_world)
    volume.header.set_xyzt_units("mm", "msec")
    volume.header["pixdim"][4] = 2500
    nibabel.save(volume, source := tmp_path / "bold.nii.gz")
    spline = sitk.BSplineTransformInitializer(Image(torch.zeros(5, 6, 7), OBLIQUE).to_sitk(), (1, 1, 1))
    spline.SetParameters(rng.normal(0, 0.5, spline.GetNumberOfParameters()).tolist())
    sitk.WriteTransform(spline, warp := tmp_path / "t.h5")
    assert command("apply", source, "-t", warp, *inverse, "--like", source, "-o", tmp_path / "out.nii") == 0
    moved, transform = nibabel.load(tmp_path / "out.nii"), voxbook.load_transform(warp)
    assert (moved.shape, moved.header.get_zooms()[3], moved.header.get_xyzt_units()[1]) == ((7, 6, 5, 3), 2.5, "sec")
    for t in range(3):
        expected = voxbook.resample(volume.slicer[..., t], transform.inverse() if inverse else transform, OBLIQUE)
        np.testing.assert_allclose(moved.dataobj[..., t].T, expected.numpy(), atol=1e-4)
    assert command("apply", source, "-t", warp, "--like", source, "-o", tmp_path / "out.mha") == 2


@pytest.mark.parametrize("tilt", [0, 0.7])
def test_dicom_slices_are_sorted_by_position_and_individually_rescaled(tmp_path, small_image, tilt):
    to_world = OBLIQUE.to_world.copy()
    to_world[:, 2] += tilt * to_world[:, 1]
    slopes = np.array([1, 0.5, 2, 1, 0.25])
    write_dicom(tmp_path / "scan", Image(small_image.data, Grid(OBLIQUE.shape, to_world)), slopes=slopes.tolist())
    (tmp_path / "scan/notes.txt").write_text("not a slice")
    (tmp_path / "scan/._IM0.dcm").write_text("left by macOS")
    image = load_image(tmp_path / "scan")
    np.testing.assert_allclose(image.grid.to_world, to_world, atol=1e-5)
    np.testing.assert_array_equal(image.numpy(), small_image.numpy() * slopes[:, None, None] - 10)


@pytest.mark.parametrize(
    ("corrupt", "message"),
    [
        (lambda paths, image: write_dicom(paths[0].parent, image, "b"), "2 DICOM series .* directory to itself"),
        (lambda paths, image: paths[2].unlink(), "unevenly spaced, 3 to 6 mm apart: restore"),
        (lambda paths, image: shutil.copy(paths[1], f"{paths[1]}b"), "at one position.* extract one volume"),
        (lambda paths, image: paths[-1].write_bytes(paths[-1].read_bytes()[:-9]), "damaged or truncated"),
        (lambda paths, image: paths[-1].write_bytes(paths[-1].read_bytes()[:500]), "damaged or truncated"),
        (lambda paths, image: list(map(remove_position, paths)), "do not each give one slice's position"),
        (lambda paths, image: [path.unlink() for path in paths], "no DICOM image"),
    ],
)
def test_incomplete_or_mixed_dicom_directory_is_refused(tmp_path, small_image, corrupt, message):
    corrupt(write_dicom(tmp_path / "scan", small_image), small_image)
    with pytest.raises(InputError, match=message):
        load_image(tmp_path / "scan")


def test_no_patient_tag_reaches_an_output(command, oblique_case, tmp_path, capfd):
    for name in "fixed", "moving":
        image = getattr(oblique_case, name)
        write_dicom(tmp_path / name, Image(image.data * 900, image.grid))
    fixed, moving, out = tmp_path / "fixed", tmp_path / "moving", tmp_path / "out"
    assert command("register", fixed, moving, "-o", out) == 0
    assert oblique_case.compute_displacement_error(sitk.ReadTransform(out / "transform.h5")) < 1.2
    for name in "a.nii", "a.nrrd", "a.mha", "a.tif":
        assert command("apply", moving, "-t", out / "transform.h5", "--like", fixed, "-o", out / name) == 0
    assert command("export", out / "transform.h5", "--to", "lta", "--fixed", fixed, "--moving", moving, "-o", out) == 0
    written = b"".join(nibabel.openers.Opener(str(path)).read() for path in out.iterdir())
    written += "".join(capfd.readouterr()).encode()
    assert not any(value[:8].encode() in written for value in PATIENT.values())
    assert all(value.encode() in (fixed / "IM0").read_bytes() for value in PATIENT.values())


def test_sample_headers_match_reference_readers(headers):
    files = [file for file in headers.iterdir() if ".raw" not in file.name]
    assert len(files) > 15
    for file in files:
        if file.name.startswith("example"):
            with pytest.raises(InputError, match=r"4D series .* extract one volume"):
                load_image(file)
            np.testing.assert_array_equal(voxbook.load_series(file).data.numpy().T, nibabel.load(file).get_fdata())
        elif "nifti2" in file.name or file.suffix == ".mgz":
            np.testing.assert_allclose(LPS_TO_RAS @ load_image(file).grid.to_world, nibabel.load(file).affine)
        else:
            actual, expected = load_image(file), sitk.ReadImage(file)
            np.testing.assert_allclose(actual.grid.to_world, get_sitk_grid(expected).to_world, atol=1e-3)
            np.testing.assert_allclose(actual.numpy(), sitk.GetArrayFromImage(expected), rtol=1e-5)


def test_sample_dicom_series_match_simpleitk(headers):
    mr, ct = (load_image(headers.parent / "dicom" / name) for name in ("mr", "ct"))
    for name in "mha.mha", "nrrd.nhdr", "mgh.mgz":
        assert torch.equal(voxbook.resample(headers / name, None, mr, "nearest").data, mr.data)
    expected = sitk.ReadImage(sitk.ImageSeriesReader.GetGDCMSeriesFileNames(str(headers.parent / "dicom/ct")))
    assert ct.grid.matches(get_sitk_grid(expected))
    assert ct.grid.spacing[2] == 2
    np.testing.assert_array_equal(ct.numpy(), sitk.GetArrayFromImage(expected))
