"""Images from files and from other libraries' objects."""

import os
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np
import SimpleITK as sitk
import torch
from nibabel.spatialimages import SpatialImage

from voxbook.base.atomic import AnyPath
from voxbook.base.errors import InputError, prefix_errors
from voxbook.geometry.grid import Grid
from voxbook.geometry.image import Image, Series, as_tensor
from voxbook.io import itk, nifti
from voxbook.io.grids import build_grid, refresh_grid
from voxbook.io.image_file import ImageFile

type ImageSource = AnyPath | Image | sitk.Image | SpatialImage | np.ndarray | torch.Tensor


def as_image(source: ImageSource, name: str = "the image", labels: bool = False) -> Image:
    """Anything that `register` accepts, as an `Image`. A bare array or tensor has 1 mm spacing at the origin."""
    if isinstance(source, str | os.PathLike):
        return load_image(source, labels=labels)
    with prefix_errors(f"cannot use {name}"):
        image = _convert(source, name)
        if image.grid.dim not in (2, 3) or min(image.grid.shape) < 2:
            raise InputError(
                f"its shape is {image.grid.shape}, but one 2D or 3D image is needed, with no axis of length 1"
            )
    return image


def as_grid(source: ImageSource | Series | Grid, name: str = "the reference") -> Grid:
    """The grid of an image or of a series. Of a file, only the header is read."""
    if isinstance(source, Grid):
        return refresh_grid(source)
    if isinstance(source, str | os.PathLike):
        return ImageReader(source).grid
    return refresh_grid((source if isinstance(source, Series) else as_image(source, name)).grid)


def load_image(path: AnyPath, *, labels: bool = False) -> Image:
    """Read a 2D or 3D image: NIfTI, Analyze, MGZ, NRRD, MetaImage, TIFF, PNG, JPEG, or one DICOM series.

    Args:
        labels: Whether a paletted image gives its indices instead of its colours.
    """
    return ImageReader(path, labels).read_image()


def load_series(path: AnyPath, *, labels: bool = False) -> Series:
    """Read a 4D file, such as a functional or diffusion scan. Any other image is a series of one."""
    return ImageReader(path, labels).read_series()


class ImageReader:
    """An image file whose header has been read. Its errors name the path.

    Attributes:
        paths: Every file that the image is read from.
    """

    def __init__(self, path: AnyPath, labels: bool = False) -> None:
        self._error_prefix = f"cannot read {path}"
        with prefix_errors(self._error_prefix):
            self.file = open_image_file(Path(path), labels)
            self.grid = _build_grid(self.file)
        self.paths = [Path(path), *self.file.data_paths]

    def read_image(self) -> Image:
        with prefix_errors(self._error_prefix):
            return _read_single_volume(self.file)

    def read_series(self) -> Series:
        with prefix_errors(self._error_prefix):
            return _build_series(self.file, self.file.read())

    def read_volumes(self) -> Iterator[Image]:
        """Each time point. Only one is in memory at a time, if the format allows that."""
        with prefix_errors(self._error_prefix):
            for array in self.file.read_volumes() if self.file.read_volumes else [self.file.read()]:
                yield from _build_series(self.file, array)


def open_image_file(path: Path, labels: bool = False) -> ImageFile:
    """The header, by the library made for the format. Each library is slow to import, and loaded on demand."""
    suffix = path.suffix.lower()
    if not path.exists():
        raise InputError("no such file")
    if path.is_file() and nifti.is_nibabel_path(path):
        return nifti.open_nifti(path)
    if path.is_file() and suffix in (".nrrd", ".nhdr"):
        from voxbook.io.nrrd import open_nrrd

        return open_nrrd(path)
    if path.is_file() and suffix in (".tif", ".tiff", ".btf", ".lsm"):
        from voxbook.io.tiff import open_tiff

        return open_tiff(path, labels)
    if path.is_file() and suffix in (".png", ".jpg", ".jpeg", ".bmp"):
        from voxbook.io.raster import open_raster

        return open_raster(path, labels)
    if path.is_dir() or suffix not in (".mha", ".mhd"):
        from voxbook.io.dicom import is_dicom, open_dicom

        if path.is_dir() or is_dicom(path):
            return open_dicom(path)
    return itk.open_itk(path)


def _convert(source: object, name: str) -> Image:
    if isinstance(source, Image):
        return source
    if isinstance(source, sitk.Image):
        return _read_single_volume(itk.convert_sitk(source))
    if isinstance(source, SpatialImage):
        return _read_single_volume(nifti.convert_nibabel(source, name))
    if isinstance(source, np.ndarray):
        source = as_tensor(source)
    if not isinstance(source, torch.Tensor):
        raise InputError(
            f"expected a path, an array, a tensor, or a SimpleITK or nibabel image, not {type(source).__name__}"
        )
    return Image(source, Grid.of(source.shape))


def _read_single_volume(file: ImageFile) -> Image:
    if file.volume_count > 1:
        raise InputError(
            f"it is a 4D series of size {' × '.join(map(str, file.shape[::-1]))}: extract one volume, as "
            "voxbook.load_series(path)[0] does, register that, and resample the series with voxbook apply"
        )
    return _build_series(file, file.read())[0]


def _build_series(file: ImageFile, array: np.ndarray) -> Series:
    """Reduces a colour image with equal channels to grey. The readers have already dropped any declared alpha."""
    grid, metadata = _build_grid(file), file.metadata
    array = array.reshape(-1, *grid.shape, *[file.channel_count] * (file.channel_count > 1))
    if metadata.is_color and file.channel_count > 3:  # the extra channels are data
        metadata = replace(metadata, is_color=False)
    is_rgb = metadata.is_color and file.channel_count == 3 and array.dtype.kind == "u"
    if is_rgb and all(np.array_equal(array[..., 0], array[..., channel]) for channel in (1, 2)):
        array, metadata = array[..., 0], replace(metadata, is_color=False, nifti_fields={})
    return Series(as_tensor(array), grid, file.seconds, metadata)


def _build_grid(file: ImageFile) -> Grid:
    return build_grid(file.shape, file.to_world, file.nifti)
