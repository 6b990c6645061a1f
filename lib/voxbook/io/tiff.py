"""TIFF files as images, with the axes and the spacing of their ImageJ or OME metadata."""

from math import prod
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

import numpy as np
import tifffile

from voxbook.base.errors import InputError, emit_warning
from voxbook.geometry.grid import Grid
from voxbook.geometry.image import Metadata
from voxbook.io.image_file import ImageFile, get_millimetres, get_seconds
from voxbook.io.tiff_stacks import open_tiff_series, read_tiff_series

_MAX_MICROSCOPE_PIXEL = 0.02  # mm, or 1270 dpi: no print resolution is finer
_MAX_UNNAMED_CHANNELS = 8  # tifffile labels the first axis of a bare stack as channels in ImageJ and OME files


def open_tiff(path: Path, labels: bool = False) -> ImageFile:
    """Declared alpha is dropped. A paletted image gives its indices if `labels` is set, and otherwise its colours."""
    with open_tiff_series(path) as (file, axes, source_shape):
        series, page = file.series[0], file.series[0].keyframe
        dtype, scales, units = series.dtype, series.coord_scales, series.coord_units
        # ImageJ stores its display lookup table as a palette, over intensities.
        colormap = page.colormap if page.photometric == tifffile.PHOTOMETRIC.PALETTE and not file.is_imagej else None
        is_rgb = page.photometric in (tifffile.PHOTOMETRIC.RGB, tifffile.PHOTOMETRIC.YCBCR) and "S" in axes
        is_from_tifffile = page.software == "tifffile.py"
        has_alpha = "S" in axes and len(page.extrasamples) == 1 and bool(page.extrasamples[0])
        if is_from_tifffile and is_rgb and page.extrasamples == (tifffile.EXTRASAMPLE.UNASSALPHA,):
            has_alpha = False  # tifffile's default for the last of any four samples
        parts = [part for item in file.series if item.is_multifile for part in item if part is not None]
        data_paths = sorted({Path(part.parent.filehandle.path) for part in parts})
        spacing = np.array([scales.get(axis, 1) * get_millimetres(units.get(axis, "")) for axis in "XYZ"])
        if not (file.is_imagej or file.is_ome or page.software.startswith("InsightToolkit") or series.mpp):
            is_microscopic = units.get("X") == "centimeter" and spacing[0] < _MAX_MICROSCOPE_PIXEL
            spacing = spacing if is_microscopic else np.ones(3)
        if "Z" not in scales and (file.is_imagej or file.is_ome):  # both default to one length unit
            unit = str(file.imagej_metadata.get("unit", "")) if file.is_imagej else units.get("X", "")
            spacing[2] = get_millimetres(unit)
        if is_from_tifffile and axes in ("CYX", "SYX") and not _has_declared_channels(file):
            is_stack = axes == "CYX" and source_shape[0] > _MAX_UNNAMED_CHANNELS
            emit_warning(
                f"{path} declares {source_shape[0]} unnamed channels and no z axis, which is also tifffile's default "
                f"for a stack: they are read as {'slices' if is_stack else 'channels'}; to choose, name the channels "
                "in OME metadata, or write it with photometric='minisblack' and metadata={'axes': 'ZYX'}"
            )
            axes = "ZYX" if is_stack else axes
    kept_shape = [length - (has_alpha and axis == "S") for axis, length in zip(axes, source_shape, strict=True)]
    roles = ["C" if axis in "CS" else axis if axis in "TYX" else "Z" for axis in axes]
    lengths = {
        role: [n for n, axis_role in zip(kept_shape, roles, strict=True) if axis_role == role] for role in "TZYXC"
    }
    if len(lengths["Z"]) > 1:
        if lengths["T"] or len(lengths["Z"]) > 2:
            raise InputError(f"its axes are {axes}, but only time, z, y, x and channels are read")
        lengths["T"], roles[roles.index("Z")] = [lengths["Z"].pop(0)], "T"
    shape = tuple(prod(lengths[role]) for role in ("TZYX" if lengths["T"] else "ZYX" if lengths["Z"] else "YX"))
    is_expanded = colormap is not None and not labels
    is_color = is_expanded or (is_rgb and len(lengths["C"]) == 1)
    channel_count = 3 if is_expanded else prod(lengths["C"])
    colors = None if colormap is None else (colormap.T >> 8 * int(colormap.max() > 255)).astype(np.uint8)

    def read_array() -> np.ndarray:
        with open_tiff_series(path) as (file, _, _):
            array = read_tiff_series(file).reshape(source_shape)[tuple(map(slice, kept_shape))]
        order = sorted(range(len(roles)), key=lambda axis: "TZYXC".index(roles[axis]))
        array = array.transpose(order).reshape(*shape, -1)
        if is_expanded and colors is not None:
            return colors[array[..., 0]]
        return array if channel_count > 1 else array[..., 0]

    palette = tuple(colors.ravel().tolist()) if labels and colors is not None and len(colors) <= 256 else None
    return ImageFile(
        shape,
        np.dtype(dtype),
        np.diag([*spacing[: min(len(shape), 3)], 1]),
        read_array,
        channel_count=channel_count,
        seconds=scales.get("T", 1.0) * get_seconds(units.get("T", "")),
        metadata=Metadata(is_color, palette),
        data_paths=data_paths,
    )


def _has_declared_channels(file: Any) -> bool:
    """Whether the metadata says more about the channels than tifffile writes for a bare array."""
    if file.is_ome:
        channels = ElementTree.fromstring(file.ome_metadata).iterfind(".//{*}Channel")
        return any(set(channel.attrib) - {"ID", "SamplesPerPixel"} for channel in channels)
    if file.is_imagej:
        return "LUTs" in file.imagej_metadata or "Ranges" in file.imagej_metadata
    return not file.shaped_metadata or "axes" in file.shaped_metadata[0]


def write_tiff(path: Path, array: np.ndarray, grid: Grid, seconds: float, metadata: Metadata) -> None:
    """Write `(t, *grid.shape[, channels])` as OME-TIFF, which keeps the spacing but not the origin or the direction."""
    array = array.astype({"?": np.uint8, "e": np.float32}.get(array.dtype.char, array.dtype), copy=False)
    if array.dtype.kind in "iu" and array.itemsize == 8:  # OME has no 64-bit integers
        array, original = array.astype(f"{array.dtype.kind}4"), array
        if (array != original).any():
            raise InputError("TIFF cannot hold these values: use .nii.gz")
    array = array.reshape(len(array), *(1, *grid.shape)[-3:], -1)
    is_color = metadata.is_color and array.shape[-1] == 3
    description: dict[str, Any] = {"axes": "TZYXS" if is_color else "TZCYX"}
    if not is_color and array.shape[-1] > 1:  # names distinguish channels from the slices of a bare stack
        description["Channel"] = {"Name": [f"Channel {index}" for index in range(array.shape[-1])]}
    if len(array) > 1:
        description["TimeIncrement"] = seconds
    for axis, millimetres in zip("XYZ", grid.spacing.tolist(), strict=False):
        description[f"PhysicalSize{axis}"] = 1000 * millimetres  # in OME's default unit
    tifffile.imwrite(
        path,
        array if is_color else np.moveaxis(array, -1, 2),
        ome=True,
        photometric="rgb" if is_color else "minisblack",
        metadata=description,
        resolution=tuple(10 / grid.spacing[:2]),  # for ITK, which does not read OME metadata
        resolutionunit="centimeter",
    )
