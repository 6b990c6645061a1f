"""Resampling an image on another grid."""

from itertools import chain

import numpy as np
import torch
from torch import Tensor

from voxbook.base.dispatch import is_differentiating, with_kernels
from voxbook.base.errors import InputError
from voxbook.geometry.fields import warp_linear
from voxbook.geometry.grid import Grid, map_points
from voxbook.geometry.image import Image, as_float
from voxbook.geometry.missing import fill_missing
from voxbook.geometry.sampling import (
    Interpolator,
    is_separable_float32,
    normalize_indices,
    sample_at,
    sample_field_on_cpu,
)
from voxbook.geometry.separable import SeparableField
from voxbook.geometry.transforms import AffineTransform, Transform

_DEGREES = {"nearest": 0, "linear": 1, "cubic": 3}
_BORDER_TOLERANCE = 1e-4  # voxels, so that points on the border itself are inside
_MIRROR_PADDING = 2  # voxels of a cubic spline's support beyond the border


def resample(
    image: Image, transform: Transform | None, grid: Grid, interpolation: str = "linear", fill: Tensor | float = 0.0
) -> Image:
    """`image(T(x))` at each voxel x of a grid, and `fill` beyond the image's half-voxel border.

    `"nearest"` keeps the values and the dtype, so it suits labels. `"linear"` and `"cubic"` give floats. They use only
    finite neighbours, and a voxel is NaN or infinite exactly where its nearest one is. Linear resampling carries
    gradients to the image and the transform. No transform means the identity. `fill` may have one value per channel.
    """
    if interpolation not in _DEGREES:
        raise InputError(f"unknown interpolation {interpolation!r}: choose one of {', '.join(_DEGREES)}")
    transform = transform or AffineTransform(torch.eye(grid.dim + 1, device=image.data.device))
    check_dimensions(image.grid, transform, grid)

    def resample_channel(data: Tensor, value: float) -> Tensor:
        def interpolate(values: Tensor, degree: int, outside: float) -> Tensor:
            return _interpolate(Image(values, image.grid), transform, grid, degree, outside)

        if (degree := _DEGREES[interpolation]) == 0:
            return interpolate(data, 0, value)
        if data.is_complex():
            return torch.complex(resample_channel(data.real, value), resample_channel(data.imag, 0))
        data = as_float(data)
        if data.detach().sum().isfinite():
            return interpolate(data, degree, value)
        is_finite, nearest = data.isfinite(), interpolate(data.detach(), 0, value)
        if degree == 3:  # the prefilter has infinite support
            values = interpolate(fill_missing(data, ~is_finite), 3, value) if is_finite.any() else nearest
        else:  # normalized convolution; the nearest voxel alone has a weight of at least 1/8
            weights = interpolate(is_finite.to(data.dtype), 1, 1).clamp(min=0.1)
            values = interpolate(data.nan_to_num(0, 0, 0), 1, value) / weights
        return torch.where(nearest.isfinite(), values, nearest)

    if not image.has_channels:
        return Image(resample_channel(image.data, float(fill)), grid, image.metadata)
    fills = torch.as_tensor(fill, dtype=torch.float64).expand(image.data.shape[-1]).tolist()
    return Image(torch.stack(list(map(resample_channel, image.data.unbind(-1), fills)), -1), grid, image.metadata)


def check_dimensions(source: Grid, transform: Transform, target: Grid) -> None:
    if not source.dim == transform.dim == target.dim:
        raise InputError(
            f"the image is {source.dim}D, the transform is {transform.dim}D and the reference is {target.dim}D"
        )


@torch.no_grad()
def has_overlap(source: Grid, transform: Transform, target: Grid) -> bool:
    """Whether any voxel of `target` maps into `source`. A coarse lattice usually decides it."""
    parts = chain([target.window(0, np.ceil(target.size / 16), np.minimum(target.size, 8))], target.slabs())
    return any(source.holds(map_points(source.to_index, transform(part.points()))).any() for part in parts)


def _interpolate(image: Image, transform: Transform, grid: Grid, degree: int, fill: float) -> Tensor:
    """For one channel, which must be finite and floating-point unless `degree` is 0."""
    data, field = image.data, transform.to_separable(grid)
    field = field and field.apply_matrix(image.grid.to_index)
    if field is not None and degree == 1:
        step_fade = np.tile([-2 * _BORDER_TOLERANCE, -_BORDER_TOLERANCE], (data.ndim, 1))
        return _interpolate_linear(Interpolator(data, 1, step_fade), field, fill)
    stored = transform.to_field(grid)
    is_fused = degree == 1 and data.dtype == torch.float32 and min(data.shape) > 1
    if is_fused and stored is not None and not is_differentiating(stored[0]):
        to_index = image.grid.to_index @ stored[0].numpy(force=True)
        (values,), overlap = warp_linear(data[None], to_index, grid, stored[1].to(data))
        return values.masked_fill(overlap < 0.5, fill)
    source = _compute_cubic_coefficients(data) if degree == 3 else data.double() if degree == 1 else data
    outside = torch.tensor(fill, dtype=torch.float64).to(data)
    if not (data.is_floating_point() or data.is_complex() or outside.item() == fill):
        raise InputError(f"fill is {fill:g}, which an image of {data.dtype} cannot hold")
    output, first, slabs = data.new_empty(grid.shape), 0, transform.map_slabs(grid, data.device)
    for slab in grid.slabs():
        if field is not None:
            index = (
                field.select([slice(first, first + slab.shape[0]), *[slice(None)] * (grid.dim - 1)])
                .to_dense()
                .to(data.device)
            )
        else:
            index = map_points(image.grid.to_index, next(slabs)[1])
        inside = image.grid.holds(index)
        index = index * inside[..., None]
        if degree == 0:
            values = source[(index + 0.5).long().unbind(-1)[::-1]]
        else:
            values = sample_at(source[None], index + _MIRROR_PADDING * (degree == 3), degree)[0].to(data.dtype)
        output[first : first + slab.shape[0]] = torch.where(inside, values, outside)
        first += slab.shape[0]
    return output


def _interpolate_linear_on_cpu(interpolator: Interpolator, index: SeparableField, fill: float) -> Tensor:
    values, overlap = sample_field_on_cpu(interpolator, index)
    return values.masked_fill_(overlap == 0, fill)


@with_kernels(is_separable_float32, cpu=_interpolate_linear_on_cpu)
def _interpolate_linear(interpolator: Interpolator, index: SeparableField, fill: float) -> Tensor:
    """`grid_sample` saves only the coordinates for the backward pass; `evaluate_spline` would save every tap."""
    data = interpolator.data
    points, size = index.to_dense(data.dtype).to(data.device), data.new_tensor(data.shape[::-1])
    points = normalize_indices(points, size)
    is_inside = (points.detach().abs() <= 1 + 2 * _BORDER_TOLERANCE / size).all(-1)
    values = torch.nn.functional.grid_sample(data[None, None], points[None], "bilinear", "border", False)
    return torch.where(is_inside, values[0, 0], fill)


def _compute_cubic_coefficients(data: Tensor) -> Tensor:
    """The spline that passes through the voxels, mirrored at the border as ITK's is."""
    from scipy.ndimage import spline_filter  # slow to import, and needed only here

    coefficients = spline_filter(data.numpy(force=True), order=3, mode="mirror")
    return torch.from_numpy(np.pad(coefficients, _MIRROR_PADDING, mode="reflect")).to(data.device)
