"""TIFF files as bare arrays, through tifffile. Importing this does not load torch, which scoring does not need."""

import logging
import struct
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from math import prod
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import tifffile

from voxbook.base.atomic import AnyPath, stage_file
from voxbook.base.errors import InputError, prefix_errors, replace_errors
from voxbook.base.paths import check_suffix, require_file
from voxbook.io.limits import DAMAGED, check_read_memory, check_size

SUFFIXES = ".tif", ".tiff"


@contextmanager
def open_tiff_series(path: Path) -> Iterator[tuple[Any, str, tuple[int, ...]]]:
    """Yield the open file with the axes and the shape of its one series, if none of its pages is missing.

    tifffile reads what is left of a truncated file. Its log is shown only if the block succeeds.
    """
    records, thread = [], threading.get_ident()

    def defer_record(record: logging.LogRecord) -> bool:
        if record.thread == thread:
            records.append(record)
        return record.thread != thread

    tifffile.logger().addFilter(defer_record)
    try:
        with replace_errors(f"it is not a TIFF file, or {DAMAGED}"), tifffile.TiffFile(path) as file:
            series = file.series[0]
            if _is_page_per_series(file):
                axes, shape = f"Z{series.axes}", (len(file.series), *series.shape)
            elif not all(_is_thumbnail(other, series) for other in file.series[1:]):
                raise InputError(f"it holds {len(file.series)} images or stacks: save each in a file of its own")
            else:
                axes, shape = series.axes, series.shape
            check_size(shape)
            if not _is_complete(file):
                raise InputError(DAMAGED)
            kept_axes = [index for index, axis in enumerate(axes) if shape[index] > 1 or axis in "YX"]
            yield file, "".join(axes[index] for index in kept_axes), tuple(shape[index] for index in kept_axes)
    finally:
        tifffile.logger().removeFilter(defer_record)
    for record in records:
        tifffile.logger().handle(record)


def read_tiff_series(file: Any) -> np.ndarray:
    return file.asarray(key=slice(None) if _is_page_per_series(file) else None)


def _is_page_per_series(file: Any) -> bool:
    """Whether the file is a stack that was written one page at a time."""
    layouts = {(series.shape, series.dtype) for series in file.series}
    return len(file.series) > 1 and len(layouts) == 1 and len(file.series) == len(file.pages)


def _is_thumbnail(other: Any, series: Any) -> bool:
    """Whether `other` is much smaller than `series`, and has smaller pages or is flagged as reduced."""
    area, full_area = (item.keyframe.imagewidth * item.keyframe.imagelength for item in (other, series))
    return bool(other.size <= series.size / 4 and (area < full_area or other.keyframe.is_reduced))


def _is_complete(file: Any) -> bool:
    series, page = file.series[0], file.pages.first
    file.filehandle.seek(page.offset)
    (tag_count,) = struct.unpack(file.tiff.tagnoformat, file.filehandle.read(file.tiff.tagnosize))
    if tag_count > len(page.tags) and not page.description:  # OME's description comes last, and holds the axes
        return False
    if file.is_imagej and file.imagej_metadata.get("images", 1) * series.keyframe.size > series.size:
        return False
    if series.kind == "shaped" and prod(file.shaped_metadata[0]["shape"]) > series.size:
        return False
    if series.kind == "ome" and any(page is None for page in series):  # tifffile would fill them with zeros
        return False
    if series.kind == "shaped" and len(file.series) == 1:  # the description has confirmed the page count
        return True
    file.filehandle.seek(file.pages.next_page_offset)  # an intact chain of pages ends with a null offset
    return file.filehandle.read(file.tiff.offsetsize) == bytes(file.tiff.offsetsize)


def read_stack(path: AnyPath) -> np.ndarray:
    path = require_file(path)
    with prefix_errors(f"cannot read {path}"), open_tiff_series(path) as (file, axes, shape):
        if axes == "YXS":
            raise InputError("it is a colour image, but a grey stack is needed")
        check_read_memory(shape, file.series[0].dtype)
        stack = read_tiff_series(file)
    return stack.squeeze() if stack.ndim > 3 else stack


def write_stack(volume: np.ndarray, file: Path | BinaryIO) -> None:
    """A mask becomes bytes of 0 and 1. Bytes are deflated, which every TIFF reader can undo."""
    volume = volume.view(np.uint8) if volume.dtype == bool else volume
    deflate: dict[str, Any] = {"compression": "zlib", "compressionargs": {"level": 1}} if volume.itemsize == 1 else {}
    tifffile.imwrite(file, volume, photometric="minisblack", **deflate)


def save_stack(volume: np.ndarray, path: AnyPath) -> None:
    check_suffix(path, SUFFIXES)
    with stage_file(path) as scratch:
        write_stack(volume, scratch)
