"""Multi-frame and compressed DICOM files."""

import imagecodecs
import numpy as np
import pydicom
import pytest
from pydicom import uid

from voxbook import InputError, load_image

FRAMES = (100 * np.arange(1, 7)[:, None, None] + np.arange(80).reshape(8, 10)).astype(np.uint16)
DOSE = {"PixelSpacing": [2, 2], "ImagePositionPatient": [0, 0, 5], "DoseGridScaling": 0.01}


def create_dataset(**tags):
    dataset = pydicom.Dataset()
    dataset.update(tags)
    return dataset


def write_file(path, frames, storage_class, **tags):
    dataset = create_dataset(SOPClassUID=storage_class, SOPInstanceUID=uid.generate_uid(), **tags)
    dataset.file_meta = pydicom.dataset.FileMetaDataset()
    dataset.set_pixel_data(frames, "MONOCHROME2", 16)
    dataset.save_as(path, enforce_file_format=True)
    return path


def write_enhanced(path, order, tilt=0, slopes=(1,) * 6):
    shared = create_dataset(
        PixelMeasuresSequence=[create_dataset(PixelSpacing=[0.5, 0.8], SliceThickness=3)],
        PlaneOrientationSequence=[create_dataset(ImageOrientationPatient=[1, 0, 0, 0, 1, 0])],
    )
    groups = [
        create_dataset(
            PlanePositionSequence=[create_dataset(ImagePositionPatient=[0, tilt * index, 2 * index])],
            PixelValueTransformationSequence=[create_dataset(RescaleSlope=slopes[index], RescaleIntercept=-3)],
        )
        for index in order
    ]
    tags = {"SharedFunctionalGroupsSequence": [shared], "PerFrameFunctionalGroupsSequence": groups}
    return write_file(path, FRAMES[order], uid.EnhancedMRImageStorage, **tags)


@pytest.mark.parametrize("is_compressed", [False, True])
def test_frames_are_sorted_sheared_and_individually_rescaled(tmp_path, is_compressed):
    order, slopes = [0, 2, 4, 1, 3, 5], np.array([1, 2, 0.5, 4, 5, 6])
    path = write_enhanced(tmp_path / "a.dcm", order, tilt=1, slopes=slopes.tolist())
    if is_compressed:
        dataset = pydicom.dcmread(path)
        encoded = [
            imagecodecs.jpeg8_encode(frame, lossless=True, bitspersample=16, predictor=1) for frame in FRAMES[order]
        ]
        dataset.PixelData = pydicom.encaps.encapsulate(list(map(bytes, encoded)))
        dataset.file_meta.TransferSyntaxUID = uid.JPEGLosslessSV1
        dataset.save_as(path)
    image = load_image(path)
    np.testing.assert_array_equal(image.numpy(), FRAMES * slopes[:, None, None] - 3)
    np.testing.assert_allclose(image.grid.points()[-1, 1, 1], [0.8, 5.5, 10])


def test_dose_is_placed_by_its_offsets_and_scaled(tmp_path):
    image = load_image(
        write_file(
            tmp_path / "a.dcm", FRAMES, uid.RTDoseStorage, GridFrameOffsetVector=[0, -3, -6, -9, -12, -15], **DOSE
        )
    )
    np.testing.assert_allclose(image.numpy(), FRAMES[::-1] / 100, rtol=1e-6)
    np.testing.assert_allclose([image.grid.origin, image.grid.spacing], [[0, 0, -10], [2, 2, 3]])


@pytest.mark.parametrize(
    ("storage_class", "tags", "message"),
    [
        (uid.RTDoseStorage, DOSE | {"GridFrameOffsetVector": [0, 2, 4, 10, 16, 22]}, "unevenly spaced, 2 to 6 mm"),
        (uid.UltrasoundMultiFrameImageStorage, {"FrameTime": 33}, "cine loop"),
        (uid.MultiFrameGrayscaleWordSecondaryCaptureImageStorage, {}, "do not each give one slice's position"),
    ],
)
def test_non_volumetric_frames_are_refused_with_cause(tmp_path, storage_class, tags, message):
    with pytest.raises(InputError, match=message):
        load_image(write_file(tmp_path / "a.dcm", FRAMES, storage_class, **tags))


def test_empty_frame_time_is_not_a_cine_loop(tmp_path):
    for z, frame in enumerate(FRAMES):
        write_file(tmp_path / f"{z}.dcm", frame, uid.CTImageStorage, ImagePositionPatient=[0, 0, z], FrameTime=None)
    np.testing.assert_array_equal(load_image(tmp_path).numpy(), FRAMES)


@pytest.mark.parametrize(
    ("syntax", "encode"),
    [
        (
            uid.JPEGLosslessSV1,
            lambda array: imagecodecs.jpeg8_encode(array, lossless=True, predictor=1, outcolorspace="RGB"),
        ),
        (uid.JPEGLSLossless, imagecodecs.jpegls_encode),
        (uid.JPEG2000Lossless, lambda array: imagecodecs.jpeg2k_encode(array, codecformat="j2k", mct=False)),
    ],
)
def test_compressed_color_is_decoded(tmp_path, rng, syntax, encode):
    array = rng.integers(0, 255, (32, 40, 3), np.uint8)
    dataset = pydicom.dcmread(path := write_file(tmp_path / "a.dcm", FRAMES[0], uid.SecondaryCaptureImageStorage))
    dataset.set_pixel_data(array, "RGB", 8)
    dataset.PixelData = pydicom.encaps.encapsulate([bytes(encode(array))])
    dataset.file_meta.TransferSyntaxUID = syntax
    dataset.save_as(path)
    np.testing.assert_array_equal(load_image(path).numpy(), array)
