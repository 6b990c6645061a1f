"""`resample` for every kind of image and transform that `register` takes."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import overload

import torch

from voxbook.base.errors import InputError
from voxbook.base.memory import check_memory
from voxbook.geometry import resampling
from voxbook.geometry.freeform import FreeFormTransform
from voxbook.geometry.grid import Grid
from voxbook.geometry.image import Image, Series
from voxbook.geometry.missing import estimate_background
from voxbook.geometry.transforms import AffineTransform, Transform
from voxbook.io.grids import match_reference_dimension, refresh_grid
from voxbook.io.images import ImageSource, as_grid, as_image
from voxbook.io.transforms import TransformSource, as_transform

Reference = ImageSource | Series | Grid

_BYTES_PER_OUTPUT_VOXEL = 12  # the values, their validity weights, and one copy


@overload
def resample(
    image: Series,
    transform: TransformSource | None,
    like: Reference,
    interpolation: str = ...,
    fill: float | None = ...,
) -> Series: ...
@overload
def resample(
    image: ImageSource,
    transform: TransformSource | None,
    like: Reference,
    interpolation: str = ...,
    fill: float | None = ...,
) -> Image: ...
def resample(
    image: ImageSource | Series,
    transform: TransformSource | None,
    like: Reference,
    interpolation: str = "linear",
    fill: float | None = None,
) -> Image | Series:
    """`image(T(x))` at each voxel x of `like`. No transform means the identity, and a `Series` gives a `Series`.

    Args:
        interpolation: `"nearest"` keeps the values and the dtype, so it suits labels. `"linear"` and `"cubic"` give
            floats, from the finite neighbours only.
        fill: The value outside the image. By default it is the image's own background, such as air in a CT.

    Raises:
        InputError: If no voxel of `like` maps into the image.
    """
    series = image if isinstance(image, Series) else Series.of([as_image(image, labels=interpolation == "nearest")])
    grid, transform = as_grid(like), None if transform is None else as_transform(transform)
    volumes = resample_volumes(series, len(series), transform, grid, interpolation, fill)
    first = next(volumes)
    if not isinstance(image, Series):
        return first
    check_memory(len(series) * first.data.nbytes, "the resampled series")
    data = first.data.new_empty(len(series), *first.data.shape)
    data[0] = first.data
    for index, volume in enumerate(volumes, 1):
        data[index] = volume.data
    return replace(series, data=data, grid=grid)


def resample_volumes(
    volumes: Iterable[Image],
    volume_count: int,
    transform: Transform | None,
    grid: Grid,
    interpolation: str,
    fill: float | None,
) -> Iterator[Image]:
    """`resample` for each volume, as it arrives. A transform that is costly to evaluate is evaluated once."""
    for index, volume in enumerate(volumes):
        if index == 0:
            check_memory(
                _BYTES_PER_OUTPUT_VOXEL * grid.voxels * volume.data[(0,) * volume.grid.dim].numel(), "resampling"
            )
            transform = transform or AffineTransform(torch.eye(max(grid.dim, volume.grid.dim) + 1))
            source = _match_dimension(refresh_grid(volume.grid), transform.dim)
            target = match_reference_dimension(grid, transform.dim)
            resampling.check_dimensions(source, transform, target)
            if not resampling.has_overlap(source, transform, target):
                raise InputError("the image and the reference do not overlap under this transform: check its direction")
            if volume_count > 1 and transform.to_separable(target) is None:
                transform = FreeFormTransform.tabulate(transform, target)
        channel_shape = volume.data.shape[volume.grid.dim :]
        background = estimate_background(volume, allow_bright=interpolation != "nearest") if fill is None else fill
        volume = replace(volume, data=volume.data.reshape(*source.shape, *channel_shape), grid=source)
        output = resampling.resample(volume, transform, target, interpolation, background)
        yield replace(output, data=output.data.reshape(*grid.shape, *channel_shape), grid=grid)


def _match_dimension(grid: Grid, dim: int) -> Grid:
    """Under a 3D transform, a slice that has a position in space is a volume of one slice."""
    return grid.to_volume() if grid.dim < dim and grid.placement is not None else grid
