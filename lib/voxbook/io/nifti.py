"""NIfTI, Analyze and MGH files, through nibabel."""

import logging
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from math import prod
from pathlib import Path
from typing import Any

import nibabel
import numpy as np
from isal import igzip  # twice as fast as the standard library's gzip
from numpy.lib.recfunctions import structured_to_unstructured, unstructured_to_structured

from voxbook.base.errors import InputError, replace_errors
from voxbook.geometry.grid import Grid
from voxbook.geometry.image import Metadata
from voxbook.io.grids import refresh_grid
from voxbook.io.image_file import RAS, ImageFile
from voxbook.io.limits import DAMAGED, check_size
from voxbook.io.nifti_geometry import read_geometry

SUFFIXES = (".nii", ".nii.gz", ".mgz", ".mgh", ".hdr", ".img", ".hdr.gz", ".img.gz")
VECTOR_INTENT = 1007  # the only intent with which ITK reads channels
_VALUE_FIELDS = "intent_code", "intent_p1", "intent_p2", "intent_p3", "intent_name"
_SECONDS_CODE, _SECONDS_PER_CODE = 8, {16: 1e-3, 24: 1e-6}
_MAX_NIFTI1_AXIS_LENGTH = 2**15 - 1
_MAX_DEFLATE_RATIO = 1032  # the format's theoretical limit
_MAX_FINE_SLOPE = 0.01  # real-valued data is never this close to integers in every voxel
_MAX_LABEL_SLOPE = 0.5  # from here on, real-valued data can be within half a step of integers in every voxel
_HEADER_PRECISION = 2**-22  # relative error from the float32 slope and intercept
_MGH_TYPES = (np.uint8, np.int16, np.int32, np.float32)
_RGB24 = np.dtype([(channel, np.uint8) for channel in "RGB"])


def is_nibabel_path(path: Path) -> bool:
    return path.name.lower().endswith(SUFFIXES)


def open_nifti(path: Path) -> ImageFile:
    with replace_errors(DAMAGED):
        volume: Any = _load_header(path)
        if isinstance(volume, nibabel.Cifti2Image):
            raise InputError("it holds values on a surface, not a volume")
        check_size(volume.shape)
        paths = {kind: Path(holder.filename) for kind, holder in volume.file_map.items()}
        is_compressed = paths["image"].name.lower().endswith("gz")
        byte_count = int(volume.dataobj.offset) + prod(map(int, volume.shape)) * volume.get_data_dtype().itemsize
        if byte_count > paths["image"].stat().st_size * (_MAX_DEFLATE_RATIO if is_compressed else 1):
            raise InputError(f"it is truncated: its header declares {byte_count:,} bytes")
        raw_header = volume.header
        if isinstance(raw_header, nibabel.Nifti1Header):
            with volume.file_map.get("header", volume.file_map["image"]).get_prepare_fileobj() as file:
                raw_header = type(raw_header)(file.read(raw_header.sizeof_hdr), check=False)

    @contextmanager
    def open_data() -> Iterator[Any]:
        with replace_errors(DAMAGED), (igzip.open if is_compressed else open)(paths["image"], "rb") as stream:
            proxy = volume.dataobj
            layout = proxy.shape, proxy.dtype, proxy.offset, proxy.slope, proxy.inter
            yield type(proxy)(stream, layout, mmap=False)
            stream.read(2**20)  # gzip's checksum is verified only at the end

    with replace_errors(DAMAGED):
        return convert_nibabel(volume, str(path), raw_header, open_data, list(paths.values()))


def _load_header(path: Path) -> Any:
    def is_relevant(record: logging.LogRecord) -> bool:
        return "setting to abs of pixdim" not in record.getMessage()  # `read_geometry` keeps the signs

    nibabel.imageglobals.logger.addFilter(is_relevant)
    try:
        return nibabel.load(path, mmap=False)
    finally:
        nibabel.imageglobals.logger.removeFilter(is_relevant)


def convert_nibabel(
    volume: Any,
    name: str,
    raw_header: Any = None,
    open_data: Callable[[], AbstractContextManager[Any]] | None = None,
    data_paths: Iterable[Path] = (),
) -> ImageFile:
    """A nibabel image, whose voxels are read through `open_data` if that is given. Warnings begin with `name`."""
    header, stored_type = volume.header, volume.dataobj.dtype
    size = tuple(map(int, (*volume.shape, 1, 1, 1)[:4]))
    channel_count = prod(volume.shape[4:]) * (3 if stored_type.names else 1)
    to_world, geometry, fields, seconds_per_unit = (
        RAS @ (np.eye(4) if volume.affine is None else volume.affine),
        None,
        {},
        1e-3,
    )
    if isinstance(header, nibabel.Nifti1Header):
        if volume.affine is not None and not np.allclose(volume.affine, header.get_best_affine()):
            header = type(volume)(volume.dataobj, volume.affine, header).header  # the affine was edited in memory
        to_world, geometry = read_geometry(header, (header if raw_header is None else raw_header)["pixdim"], name)
        seconds_per_unit = _SECONDS_PER_CODE.get(int(header["xyzt_units"]) & 56, 1.0)
        fields = {key: header[key].item() for key in _VALUE_FIELDS}
        fields["toffset"] = float(header["toffset"]) * seconds_per_unit
    elif isinstance(header, nibabel.AnalyzeHeader):
        seconds_per_unit = 1.0
    slope = getattr(volume.dataobj, "slope", 1)

    def convert_values(array: Any) -> np.ndarray:
        """From nibabel's `[x, y, z, t, c]` to `[t, z, y, x, c]`."""
        array = np.asanyarray(array)
        if stored_type.names:
            array = structured_to_unstructured(array)[..., :3]
        elif stored_type.kind in "iu" and array.dtype.kind == "f":  # nibabel applies scl_slope in float64
            array = _restore_integers(array, abs(slope), stored_type)
            array = array.astype(np.float32) if np.can_cast(stored_type, np.float32) else array
        elif array.dtype == np.float64 and stored_type.itemsize == 4:
            array = array.astype(np.float32)
        array = array.reshape((*size[:3], -1, channel_count), order="F").transpose(3, 2, 1, 0, 4)
        return array if channel_count > 1 else array[..., 0]

    def read_array() -> np.ndarray:
        with open_data() if open_data else nullcontext(volume.dataobj) as data:
            return convert_values(data)

    def read_volumes() -> Iterator[np.ndarray]:
        with open_data() if open_data else nullcontext(volume.dataobj) as data:
            yield from (convert_values(data[..., index]) for index in range(size[3]))

    return ImageFile(
        size[::-1],
        stored_type.base
        if slope == 1 and not stored_type.names
        else np.dtype(np.uint8 if stored_type.names else float),
        to_world,
        read_array,
        read_volumes if volume.ndim == 4 else None,
        channel_count,
        float(header.get_zooms()[3]) * seconds_per_unit if volume.ndim > 3 else 1.0,
        Metadata(is_color=bool(stored_type.names) or fields.get("intent_name") == b"RGB", nifti_fields=fields),
        geometry,
        list(data_paths),
    )


def _restore_integers(array: np.ndarray, slope: float, stored_type: np.dtype) -> np.ndarray:
    """Round labels that a writer rescaled to the range of `stored_type`, which leaves a quantization error."""
    if slope >= _MAX_LABEL_SLOPE:
        return array
    for sample in array.ravel("K")[::1009], array:  # the sparse sample rejects most images quickly
        tolerance = 0.51 * slope + _HEADER_PRECISION * np.abs(sample).max()  # half a quantization step
        if np.abs(sample - sample.round()).max() > tolerance:
            return array
    values = np.unique(array)
    is_rescaled = slope <= _MAX_FINE_SLOPE or np.ptp(values) / slope > np.iinfo(stored_type).max - 2
    is_lossless = len(np.unique(values.round())) == len(values) > 1
    return array.round() + 0.0 if is_rescaled and is_lossless else array


def write_nifti(
    path: Path, volumes: Iterable[np.ndarray], volume_count: int, grid: Grid, seconds: float, metadata: Metadata
) -> None:
    """Write volumes `(*grid.shape[, channels])` as they arrive. A grid that came from NIfTI keeps its forms and codes.

    Any other grid is stored exactly in the sform, and without its shear in the qform.
    """
    with ExitStack() as stack:
        stream: Any = stack.enter_context(path.open("wb"))
        if path.name.endswith("gz"):
            stream = stack.enter_context(igzip.IGzipFile("", "wb", fileobj=stream, mtime=0))
        later_channels: list[np.ndarray] = []  # the channel axis is the slowest, so these must wait for the last volume
        for index, array in enumerate(volumes):
            if metadata.is_color and array.dtype == np.uint8 and array.shape[grid.dim :] == (3,):
                array = unstructured_to_structured(array, _RGB24)
            array = array.astype({"?": np.uint8, "e": np.float32}.get(array.dtype.char, array.dtype), copy=False)
            channels = np.moveaxis(array.reshape(*grid.shape, -1), -1, 0)
            if index == 0:
                header = _create_header(refresh_grid(grid), volume_count, len(channels), array.dtype, seconds, metadata)
                header.write_to(stream)
            stream.write(np.ascontiguousarray(channels[0]).view(np.uint8).data)
            later_channels += [channels[1:]] * (len(channels) > 1)
        if later_channels:
            stream.write(np.ascontiguousarray(np.stack(later_channels, 1)).view(np.uint8).data)


def _create_header(
    grid: Grid, volume_count: int, channel_count: int, dtype: np.dtype, seconds: float, metadata: Metadata
) -> Any:
    volume_grid = grid.to_volume() if grid.dim == 2 else grid
    size = grid.nifti.size if grid.nifti else tuple((grid if grid.placement is None else volume_grid).size)
    if volume_count > 1 or channel_count > 1:
        size = (*(*size, 1)[:3], volume_count, *[channel_count] * (channel_count > 1))
    header: Any = (nibabel.Nifti1Header if max(size) <= _MAX_NIFTI1_AXIS_LENGTH else nibabel.Nifti2Header)()
    header.set_data_dtype(dtype)
    header.set_data_shape(size)
    header.set_sform(RAS @ volume_grid.to_world, "scanner")
    header.set_qform(RAS @ volume_grid.to_world, "scanner")
    header.set_xyzt_units("mm")
    fields = dict(metadata.nifti_fields) | dict(grid.nifti.fields if grid.nifti else {})
    if channel_count > 1 and (metadata.is_color or not fields.get("intent_code")):
        fields |= {"intent_code": VECTOR_INTENT, "intent_name": b"RGB" * metadata.is_color}
    header["pixdim"][:5] = *fields.pop("pixdim", header["pixdim"][:4]), seconds
    for key, value in fields.items():
        header[key] = value
    header["xyzt_units"] |= _SECONDS_CODE
    return header


def write_mgz(path: Path, array: np.ndarray, grid: Grid, seconds: float) -> None:
    """Write `(t, *grid.shape)` in one of the format's four types. Integers are never rounded."""
    if array.ndim > grid.dim + 1 or array.dtype.kind == "c":
        raise InputError("MGZ cannot hold channels or complex values: use .nii.gz")
    dtype: Any = array.dtype.type
    if dtype not in _MGH_TYPES:
        is_float = array.dtype.kind == "f"
        with np.errstate(invalid="ignore", over="ignore"):
            candidates = (np.float32, np.int32) if is_float else _MGH_TYPES
            dtype = next((kind for kind in candidates if _is_representable(array, kind)), None)
        if dtype is None and not (is_float and (array != array.round()).any()):
            raise InputError("MGZ cannot hold these values: use .nii.gz")
    volume_grid = grid.to_volume() if grid.dim == 2 else grid
    array = array.reshape(len(array), *volume_grid.shape).T.astype(dtype or np.float32)
    volume: Any = nibabel.MGHImage(array if array.shape[3] > 1 else array[..., 0], RAS @ volume_grid.to_world)
    volume.header["tr"] = 1000 * seconds * (array.shape[3] > 1)
    path.write_bytes(igzip.compress(volume.to_bytes(), mtime=0))


def _is_representable(array: np.ndarray, dtype: type) -> bool:
    """The first comparison catches wraparound, and the second rounding that a comparison in float64 would hide."""
    converted: np.ndarray = array.astype(dtype)
    return np.array_equal(converted, array, True) and np.array_equal(converted.astype(array.dtype), array, True)
