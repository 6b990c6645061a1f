"""Voxels together with their grid."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import SimpleITK as sitk
import torch
from numpy.typing import DTypeLike
from torch import Tensor

from voxbook.base.errors import InputError
from voxbook.geometry.grid import Grid

_CHANNEL_SAMPLE_COUNT = 50_021  # a prime, so that the stride rarely divides a row's length


@dataclass(frozen=True)
class Metadata:
    """What a file says about the meaning of its values. It is kept through resampling and written again.

    Attributes:
        is_color: Whether the channels are red, green and blue.
        palette: For the indices of a paletted image, its flat list of RGB bytes.
        nifti_fields: The NIfTI header's intent, its parameters and the time offset.
    """

    is_color: bool = False
    palette: tuple[int, ...] | None = None
    nifti_fields: Mapping[str, Any] = field(default_factory=dict)


@dataclass(frozen=True, eq=False)
class Image:
    """One image. `data` is indexed `[z, y, x]` and has the grid's shape, plus a last axis if it has channels."""

    data: Tensor
    grid: Grid
    metadata: Metadata = field(default=Metadata(), repr=False)

    def __post_init__(self) -> None:
        if isinstance(self.data, np.ndarray):
            object.__setattr__(self, "data", as_tensor(self.data))
        if self.grid.shape not in (self.data.shape, self.data.shape[:-1]):
            raise InputError(f"voxels of shape {tuple(self.data.shape)} do not fit a grid of shape {self.grid.shape}")

    @property
    def has_channels(self) -> bool:
        return self.data.ndim > self.grid.dim

    def merge_channels(self) -> "Image":
        """One scalar per voxel: the mean of a colour's channels, or else of the standardized channels.

        A channel that is anticorrelated with the others is negated first, so that opposite contrasts do not cancel.
        """
        if not self.has_channels:
            return self
        data = as_float(self.data)
        if not self.metadata.is_color:
            samples = data.flatten(0, -2)[:: max(1, self.grid.voxels // _CHANNEL_SAMPLE_COUNT)].nan_to_num(0, 0, 0)
            deviations = torch.where(samples.var(0) > 0, samples.var(0), 1).sqrt()
            standardized = ((samples - samples.mean(0)) / deviations).detach()
            loadings = torch.linalg.eigh(standardized.T @ standardized).eigenvectors[:, -1]
            data = data * torch.where(loadings * loadings[loadings.abs().argmax()] < 0, -1, 1) / deviations
        return Image(data.mean(-1), self.grid)

    def __repr__(self) -> str:
        spacing = tuple(float(f"{length:.4g}") for length in self.grid.spacing)
        return f"Image(shape={tuple(self.data.shape)}, dtype={self.data.dtype}, spacing={spacing})"

    def _repr_html_(self) -> str:
        from voxbook.visualization.notebook import format_html

        return format_html(self)

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> np.ndarray:
        return np.asarray(self.numpy(), dtype, copy=copy)

    def numpy(self) -> np.ndarray:
        return self.data.numpy(force=True)

    def to_sitk(self) -> sitk.Image:
        return create_sitk_image(self.numpy(), self.grid)


@dataclass(frozen=True, eq=False)
class Series:
    """Images on one grid, `seconds` apart. `data` is indexed `[t, z, y, x]`, and `series[t]` is one of them."""

    data: Tensor
    grid: Grid
    seconds: float = 1.0
    metadata: Metadata = field(default=Metadata(), repr=False)

    @classmethod
    def of(cls, images: Sequence[Image], seconds: float = 1.0) -> "Series":
        first, *others = images
        if not all(first.grid.matches(image.grid) for image in others):
            raise InputError("the images of a series must share one grid")
        data = torch.stack([image.data for image in images]) if others else first.data[None]
        return cls(data, first.grid, seconds, first.metadata)

    def __len__(self) -> int:
        return len(self.data)

    def __getitem__(self, index: int) -> Image:
        return Image(self.data[index], self.grid, self.metadata)

    def __iter__(self) -> Iterator[Image]:
        return (self[index] for index in range(len(self)))


def as_float(data: Tensor) -> Tensor:
    """Float64 stays; every other dtype becomes float32."""
    return data if data.dtype == torch.float64 else data.float()


def as_tensor(array: np.ndarray) -> Tensor:
    """An array of any byte order and strides as a tensor, sharing its memory where torch can.

    The masked elements of a `numpy.ma` array become NaN, which marks a missing voxel.
    """
    if np.ma.is_masked(array):
        array = np.ma.filled(array.astype(np.result_type(array.dtype, np.float32)), np.nan)
    if array.dtype.kind not in "biufc" or array.dtype.char in "gG":
        raise InputError(f"values of type {array.dtype} are not supported")
    return torch.from_numpy(np.require(array, array.dtype.newbyteorder("="), ["C", "W", "E"]))


def create_sitk_image(array: np.ndarray, grid: Grid) -> sitk.Image:
    """A SimpleITK image from scalars `(*shape)` or vectors `(*shape, components)`."""
    image = sitk.GetImageFromArray(
        array.view(np.uint8) if array.dtype == bool else array, isVector=array.ndim > grid.dim
    )
    image.SetSpacing(grid.spacing.tolist())
    image.SetOrigin(grid.origin.tolist())
    image.SetDirection(grid.direction.ravel().tolist())
    return image


def get_sitk_grid(image: sitk.Image) -> Grid:
    return Grid.of(image.GetSize()[::-1], image.GetSpacing(), image.GetOrigin(), image.GetDirection())
