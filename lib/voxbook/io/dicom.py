"""One DICOM series as one volume, through pydicom. Only the geometry and the pixel values are kept."""

import threading
import warnings
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from math import prod
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import pydicom
from pydicom import pixels

from voxbook.base.errors import InputError, replace_errors
from voxbook.geometry.image import Metadata
from voxbook.io.image_file import ImageFile
from voxbook.io.itk import open_itk

_CONVERSION_ADVICE = "convert it with dcm2niix"
_MAX_SPACING_DEVIATION = 0.1  # of the spacing: more than rounded positions give, and less than a missing slice does
_MIN_SLICE_DISTANCE = 1e-3  # mm
_WARNINGS_LOCK = threading.Lock()  # catch_warnings changes the filters of all threads


@dataclass(frozen=True, eq=False)
class _Frame:
    """One slice: frame `index` of the file at `path`.

    Attributes:
        position: Of its first pixel in LPS mm, if the file gives one.
        plane: The directions of its rows and columns, the spacing between its rows and its columns, and its shape.
    """

    path: Path
    index: int
    position: np.ndarray | None
    plane: np.ndarray
    slope: float
    intercept: float


def is_dicom(path: Path) -> bool:
    return path.suffix.lower() in (".dcm", ".ima") or pydicom.misc.is_dicom(path)


def open_dicom(path: Path) -> ImageFile:
    """A file, or a directory of one series. Slices are sorted along their normal; gantry tilt gives a sheared grid."""
    paths = [path]
    if path.is_dir():
        paths = sorted(file for file in path.iterdir() if file.is_file() and not file.name.startswith("."))
    headers = {file: header for file in paths if is_dicom(file) and (header := _read_header(file)) is not None}
    if not headers:
        raise InputError(
            "it is a directory with no DICOM image in it: name a file, or the directory that holds the slices"
            if path.is_dir()
            else "it is a DICOM file, but holds no image"
        )
    _check_one_series(headers)
    frames = [frame for file, header in headers.items() for frame in _list_frames(file, header)]
    first_header, plane = next(iter(headers.values())), frames[0].plane
    row_direction, column_direction, (row_spacing, column_spacing), shape = np.split(plane, [3, 6, 8])
    normal = np.cross(row_direction, column_direction)
    step = normal * abs(float(first_header.get("SliceThickness") or 1) or 1)
    if len(frames) > 1:
        frames, step = _sort_frames(frames, first_header, normal)
    to_world, origin = np.eye(4), np.zeros(3) if frames[0].position is None else frames[0].position
    to_world[:3] = np.column_stack([row_direction * column_spacing, column_direction * row_spacing, step, origin])
    is_color = (
        first_header.get("SamplesPerPixel", 1) > 1 or first_header.get("PhotometricInterpretation") == "PALETTE COLOR"
    )

    def read_array() -> np.ndarray:
        stored = {file: _read_pixels(file) for file in headers}
        return _rescale(np.stack([stored[frame.path][frame.index] for frame in frames]), frames)

    return ImageFile(
        (len(frames), *shape.astype(int).tolist()),
        np.dtype(np.float32),
        to_world,
        read_array,
        channel_count=3 if is_color else 1,
        metadata=Metadata(is_color),
        data_paths=list(headers),
    )


@contextmanager
def _parse_file(path: Path) -> Iterator[None]:
    with replace_errors(f"{path.name} is damaged or truncated"), _WARNINGS_LOCK, warnings.catch_warnings():
        warnings.filterwarnings("ignore", r"Invalid value|The value length", module="pydicom")  # they quote tag values
        yield


def _read_header(path: Path) -> Any:
    """An image's tags, or None for a file that holds something else, such as a report."""
    with _parse_file(path):
        header = pydicom.dcmread(path, force=True, stop_before_pixels=True)
        sop_class = header.get("SOPClassUID") or header.file_meta.get("MediaStorageSOPClassUID")
        if "Rows" not in header and sop_class and "Image Storage" not in sop_class.name:
            return None
        if "Rows" not in header:
            raise InputError(f"{path.name} is damaged or truncated")
        if "MOSAIC" in (header.get("ImageType") or ()):
            raise InputError(f"{path.name} is a mosaic of slices: {_CONVERSION_ADVICE}")
        return header


def _check_one_series(headers: dict[Path, Any]) -> None:
    series = [header.get("SeriesInstanceUID") for header in headers.values()]
    counts, example = Counter(series), dict(zip(series[::-1], reversed(headers), strict=True))
    if len(counts) > 1:
        description = "; ".join(f"{count} files like {example[uid].name}" for uid, count in counts.most_common(5))
        raise InputError(
            f"it holds {len(counts)} DICOM series ({description}): give one a directory to itself, "
            f"or {_CONVERSION_ADVICE}"
        )


def _list_frames(path: Path, header: Any) -> list[_Frame]:
    def get_value(index: int, sequence: str, keyword: str, default: Any = None) -> Any:
        """From the frame's own functional group, then the shared one, then the top level."""
        groups = [
            *header.get("PerFrameFunctionalGroupsSequence", [])[index : index + 1],
            *header.get("SharedFunctionalGroupsSequence", []),
        ]
        datasets = [*(item for group in groups for item in group.get(sequence, [])), header]
        return next(
            (dataset[keyword].value for dataset in datasets if keyword in dataset and not dataset[keyword].is_empty),
            default,
        )

    frames = []
    with _parse_file(path):
        spacing = header.get("ImagerPixelSpacing") or header.get("NominalScannedPixelSpacing") or (1, 1)
        offsets = np.atleast_1d(np.array(header.get("GridFrameOffsetVector") or [], float))  # of an RT dose
        is_tomogram = "DetectorInformationSequence" in header and "SliceVector" in header  # of nuclear medicine
        if is_tomogram:
            header.update(header.DetectorInformationSequence[0].group_dataset(0x20))
            offsets = np.atleast_1d(header.SliceVector) * float(header.SpacingBetweenSlices)
        for index in range(int(header.get("NumberOfFrames") or 1)):
            orientation = get_value(index, "PlaneOrientationSequence", "ImageOrientationPatient", (1, 0, 0, 0, 1, 0))
            plane = [*orientation, *get_value(index, "PixelMeasuresSequence", "PixelSpacing", spacing)]
            position = get_value(index, "PlanePositionSequence", "ImagePositionPatient")
            position = None if position is None else np.array(position, float).reshape(3)
            if position is not None and len(offsets):
                position += (offsets[index] - offsets[0]) * np.cross(*np.array(orientation, float).reshape(2, 3))
            slope, intercept = (
                float(get_value(index, "PixelValueTransformationSequence", keyword, default))
                for keyword, default in (("RescaleSlope", header.get("DoseGridScaling") or 1), ("RescaleIntercept", 0))
            )
            geometry = np.array([*plane, header.Rows, header.Columns], float).reshape(10)
            frames.append(_Frame(path, index, position, geometry, slope, intercept))
    return frames


def _sort_frames(frames: list[_Frame], header: Any, normal: np.ndarray) -> tuple[list[_Frame], np.ndarray]:
    """The frames in order along `normal`, and the vector from each to the next."""
    if any(frame.index for frame in frames) and (header.get("FrameTime") or header.get("FrameTimeVector")):
        raise InputError("it is a cine loop, whose frames are points in time and not slices: extract one frame")
    if any(frame.position is None for frame in frames):
        raise InputError(
            f"its files or frames do not each give one slice's position: name one file, or {_CONVERSION_ADVICE}"
        )
    if np.ptp([frame.plane for frame in frames], axis=0).max() > 1e-3:
        raise InputError(f"its slices differ in direction or size: remove any localiser, or {_CONVERSION_ADVICE}")
    positions = np.array([frame.position for frame in frames])
    order = np.argsort(positions @ normal, kind="stable")
    positions = positions[order]
    gaps = np.diff(positions @ normal)
    if gaps.min() < _MIN_SLICE_DISTANCE:
        raise InputError(
            "several of its slices lie at one position, as in a 4D or multi-echo series or with copied files: "
            f"{_CONVERSION_ADVICE} and extract one volume"
        )
    step = (positions[-1] - positions[0]) / (len(positions) - 1)
    deviations = np.linalg.norm(positions - positions[0] - np.arange(len(positions))[:, None] * step, axis=1)
    if deviations.max() > _MAX_SPACING_DEVIATION * np.linalg.norm(step):
        raise InputError(
            f"its slices are unevenly spaced, {gaps.min():.3g} to {gaps.max():.3g} mm apart: "
            f"restore any that are missing, or {_CONVERSION_ADVICE}, which resamples them"
        )
    return [frames[index] for index in order], step


def _read_pixels(path: Path) -> np.ndarray:
    """The stored values `(frames, rows, columns[, 3])`."""
    with _parse_file(path):
        dataset = pydicom.dcmread(path, force=True)
        if "TransferSyntaxUID" not in dataset.file_meta:  # a file without a preamble
            is_implicit = dataset.original_encoding[0]
            syntaxes = pydicom.uid.ExplicitVRLittleEndian, pydicom.uid.ImplicitVRLittleEndian
            dataset.file_meta.TransferSyntaxUID = syntaxes[bool(is_implicit)]
        if dataset.file_meta.TransferSyntaxUID.is_compressed:
            array = _decompress(dataset)
        else:
            array = pixels.pixel_array(dataset)
        if dataset.PhotometricInterpretation == "PALETTE COLOR":
            array = pixels.apply_color_lut(array, dataset)[..., :3]
        elif "ModalityLUTSequence" in dataset:
            array = pixels.apply_modality_lut(array, dataset)
        shape = int(dataset.get("NumberOfFrames") or 1), dataset.Rows, dataset.Columns
        return array.reshape(*shape, *[3] * (array.size > prod(shape)))


def _decompress(dataset: Any) -> np.ndarray:
    """pydicom resolves colour spaces from the codestream, so it is preferred for colour where it has a decoder."""
    if dataset.get("SamplesPerPixel", 1) > 1:
        with suppress(RuntimeError, ValueError):
            return pixels.pixel_array(dataset)
    return _decompress_with_itk(dataset)


def _decompress_with_itk(dataset: Any) -> np.ndarray:
    """ITK includes the JPEG decoders that pydicom lacks. It gets the pixels alone, so that it rescales nothing."""
    pixel_dataset = dataset.group_dataset(0x28)
    for keyword in "RescaleSlope", "RescaleIntercept", "ModalityLUTSequence", "FrameIncrementPointer":
        pixel_dataset.pop(keyword, None)
    if dataset.get("SamplesPerPixel", 1) == 1:
        pixel_dataset.PhotometricInterpretation = "MONOCHROME2"
    pixel_dataset.add(dataset["PixelData"])
    pixel_dataset.SOPClassUID = pydicom.uid.MultiFrameGrayscaleWordSecondaryCaptureImageStorage
    pixel_dataset.SOPInstanceUID, pixel_dataset.file_meta = (
        pydicom.uid.generate_uid(),
        pydicom.dataset.FileMetaDataset(),
    )
    pixel_dataset.file_meta.TransferSyntaxUID = dataset.file_meta.TransferSyntaxUID
    with TemporaryDirectory() as directory:
        pixel_dataset.save_as(path := Path(directory, "pixels.dcm"), enforce_file_format=True)
        return open_itk(path, "GDCMImageIO").read_array()


def _rescale(stored: np.ndarray, frames: list[_Frame]) -> np.ndarray:
    """Apply each frame's slope and intercept. Integral results keep an integer type."""
    coefficients = np.array([(frame.slope, frame.intercept) for frame in frames])
    if (coefficients == (1, 0)).all():
        return stored
    is_integral = stored.dtype.kind in "iu" and stored.itemsize < 4 and (coefficients == coefficients.round()).all()
    values = np.empty(stored.shape, np.int32 if is_integral and np.abs(coefficients).max() < 2**14 else np.float32)
    for index, (slope, intercept) in enumerate(coefficients):
        values[index] = stored[index] * slope + intercept
    return values
