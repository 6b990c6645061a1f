"""Images to files, in the format that the suffix names."""

from collections.abc import Iterable
from dataclasses import replace
from itertools import chain
from pathlib import Path

import numpy as np
import SimpleITK as sitk

from voxbook.base.atomic import AnyPath, stage_file
from voxbook.base.errors import InputError, prefix_errors
from voxbook.base.memory import check_memory
from voxbook.base.paths import check_suffix
from voxbook.geometry.image import Image, Series, create_sitk_image
from voxbook.io import itk, nifti
from voxbook.io.grids import refresh_grid
from voxbook.io.images import ImageSource, as_image, open_image_file

_SERIES_SUFFIXES = (".nii", ".nii.gz", ".mgz", ".tif", ".tiff")
_IMAGE_SUFFIXES = (*_SERIES_SUFFIXES, ".mha", ".nrrd", ".png")


def save_image(image: ImageSource | Series, path: AnyPath) -> None:
    """Write an image or a series atomically, in the format that the suffix names."""
    series = image if isinstance(image, Series) else Series.of([as_image(image)])
    check_image_name(path, len(series))
    with stage_file(path) as scratch:
        write_volumes(scratch, series, len(series), series.seconds)


def check_image_name(path: AnyPath, volume_count: int) -> None:
    check_suffix(path, _IMAGE_SUFFIXES if volume_count == 1 else _SERIES_SUFFIXES)


def write_volumes(path: Path, volumes: Iterable[Image], volume_count: int, seconds: float) -> None:
    """Write images on one grid, not atomically. NIfTI takes them one at a time, and other formats all at once."""
    first = next(iterator := iter(volumes))
    arrays, grid, metadata = (
        (image.numpy() for image in chain([first], iterator)),
        refresh_grid(first.grid),
        first.metadata,
    )
    if path.name.endswith((".nii", ".nii.gz")):
        return nifti.write_nifti(path, arrays, volume_count, grid, seconds, metadata)
    check_memory(3 * volume_count * first.data.nbytes, f"writing {path} in one piece, unlike .nii.gz,")
    array = np.stack(list(arrays))
    with prefix_errors(f"cannot write {path}"):
        if path.suffix == ".mgz":
            nifti.write_mgz(path, array, grid, seconds)
        elif path.suffix in (".tif", ".tiff"):
            from voxbook.io.tiff import write_tiff  # slow to import

            write_tiff(path, array, grid, seconds, metadata)
        elif path.suffix == ".png":
            _write_png(path, first)
        elif grid.placement is not None:
            _write_with_itk(path, array, replace(first, data=first.data[None], grid=grid.to_volume()))
        else:
            _write_with_itk(path, array[0], first)


def _write_png(path: Path, image: Image) -> None:
    from voxbook.io.raster import convert_for_png, write_paletted_png

    if image.grid.dim != 2 or (image.has_channels and image.data.shape[-1] != 3):
        raise InputError("PNG holds only a 2D grey or RGB image: use .tif or .nii.gz")
    array = convert_for_png(image.numpy())
    if image.metadata.palette and array.dtype == np.uint8:
        write_paletted_png(path, array, image.metadata.palette)
    else:
        _write_with_itk(path, array, image)


def _write_with_itk(path: Path, array: np.ndarray, image: Image) -> None:
    if array.dtype.kind == "c" and path.suffix == ".mha":  # it would read back as two real channels
        raise InputError("MetaImage cannot hold complex values: use .nii.gz or .nrrd")
    array = array.astype(np.float32) if array.dtype == np.float16 else array
    message = f"that format cannot hold {array.dtype} voxels, as .nii.gz can; or else the disk is full"
    with itk.access_file(path, message) as (name, messages):
        sitk.WriteImage(create_sitk_image(array, image.grid), name)
        messages.clear()  # about the metadata that the format drops
    with prefix_errors("the disk may be full, since it does not read back"):  # ITK ignores some failed writes
        open_image_file(path).read()
