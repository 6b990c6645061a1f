"""Masks, missing voxels, intensity standardization and noise estimation."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from voxbook.base.errors import InputError
from voxbook.geometry.filters import get_sample_slices, get_shifted_view
from voxbook.geometry.grid import Grid
from voxbook.geometry.image import Image, as_float
from voxbook.geometry.missing import fill_missing
from voxbook.geometry.pyramid import Pyramid
from voxbook.geometry.resampling import resample
from voxbook.io.images import ImageSource, as_image

_BELOW_AIR, _BELOW_TISSUE = -1200, -500  # Hounsfield units; air is -1000
_NOISE_FACTOR_PER_HALVING = 0.35  # of white noise's variance, per axis
_MIN_PADDING_FRACTION, _PADDING_RATIO = 0.2, 4  # of voxels that are 0, and its ratio to the other image's
_MAX_PROBABILITY = 1.001  # a mask up to this is a map of probabilities, whose stored scale factor may be rounded up
_MIN_MASK_VOXELS = 50  # about four per parameter of a 3D affine transform

Preparation = Callable[[Image], tuple[Image, Tensor | None]]
"""Maps an input image to the image to register, and optionally a weight for each voxel."""


@dataclass(frozen=True)
class Scan:
    """An image of zero mean and unit variance, at any resolution.

    Attributes:
        weights: Of each voxel, unless all are 1.
        noise_variance: At full resolution.
        unit: The user's intensity that has become 1.
    """

    grid: Grid
    intensities: Pyramid
    weights: Pyramid | None
    noise_variance: float
    unit: float

    @classmethod
    def build(cls, image: Image, mask: Tensor | None, dtype: torch.dtype, prepare: Preparation | None = None) -> "Scan":
        """`mask` selects the usable voxels, and must exclude any that are missing."""
        grid, data = image.grid, as_float(image.data)
        data = data if mask is None else fill_missing(data, find_missing_voxels(data.detach()))
        data = data.to(torch.promote_types(data.dtype, dtype))
        if prepare is not None:
            prepared, weight = prepare(Image(data, grid))
            data = prepared.data
            if weight is not None:
                mask = weight if mask is None else weight * mask
        data, unit = _standardize_intensities(data)
        data = data.to(dtype).contiguous()
        weights = None if mask is None else Pyramid(Image(mask.to(dtype), grid))
        return cls(
            grid, Pyramid(Image(data, grid)), weights, _estimate_noise_variance(Image(data.detach(), grid)), unit
        )

    def get_noise_variance(self, halvings: tuple[int, ...]) -> float:
        return self.noise_variance * _NOISE_FACTOR_PER_HALVING ** sum(halvings)

    def get_level(self, halvings: tuple[int, ...]) -> tuple[Image, Tensor | None]:
        return self.intensities[halvings], None if self.weights is None else self.weights[halvings].data


def find_usable_voxels(image: Image, mask: ImageSource | None, role: str) -> Tensor | None:
    """Which voxels hold data and lie inside the mask, or None for all. The mask may lie on any grid."""
    data = as_float(image.data.detach())
    missing = find_missing_voxels(data)
    usable = None if missing is None else ~missing
    if usable is not None and not usable.any():
        raise InputError(f"the {role} image has no finite voxel")
    if mask is None:
        return usable
    given = as_image(mask, f"the {role} mask", labels=True)
    if given.grid.dim != image.grid.dim:
        raise InputError(f"the {role} mask is {given.grid.dim}D but its image is {image.grid.dim}D")
    values = as_float(given.data.detach()).nan_to_num().to(data.device)
    low, high = values.aminmax()
    inside = values >= high / 2 if low >= 0 and 0 < high <= _MAX_PROBABILITY else values != 0
    inside = inside.any(-1) if given.has_channels else inside
    if isinstance(mask, np.ndarray | Tensor):  # a bare array shares its image's grid
        if inside.shape != data.shape:
            raise InputError(f"the {role} mask has shape {tuple(inside.shape)} but its image has {tuple(data.shape)}")
    elif not given.grid.shares_voxels(image.grid):
        inside = resample(Image(inside, given.grid), None, image.grid, "nearest").data
    inside = inside if usable is None else inside & usable
    if not inside.any():
        raise InputError(f"the {role} mask is empty, or covers no part of its image")
    if (voxel_count := int(inside.sum())) < _MIN_MASK_VOXELS:
        raise InputError(
            f"the {role} mask covers only {voxel_count} voxels of its image, but {_MIN_MASK_VOXELS} are needed"
        )
    return inside


def exclude_zero_padding(
    images: tuple[Image, Image], masks: tuple[Tensor | None, Tensor | None]
) -> tuple[Tensor | None, Tensor | None]:
    """If only one image has many voxels of exactly 0, mask them out, unless that image has a mask already.

    They are then padding, the outside of an ultrasound fan, or what was stripped from a brain, and the other image has
    anatomy there. If both images have them, their outlines correspond and are useful.
    """
    fractions = [float((as_float(image.data[get_sample_slices(image.data)]) == 0).float().mean()) for image in images]
    first, second = (
        as_float(image.data.detach()) != 0
        if mask is None and max(_MIN_PADDING_FRACTION, _PADDING_RATIO * other) < own < 0.98
        else mask
        for image, mask, own, other in zip(images, masks, fractions, fractions[::-1], strict=True)
    )
    return first, second


def _estimate_noise_variance(image: Image) -> float:
    """From the median response to (1, -2, 1) along each of the two finest axes, which smooth anatomy barely excites."""
    if min(image.grid.shape) < 3:
        return 0.0
    first, second = np.eye(image.grid.dim, dtype=int)[np.argsort(image.grid.spacing[::-1].round(6), kind="stable")[:2]]
    taps, lattice = ((-1, 1.0), (0, -2.0), (1, 1.0)), get_sample_slices(image.data)
    parts = [
        a * b * get_shifted_view(image.data, tuple(i * first + j * second), 1)[lattice]
        for i, a in taps
        for j, b in taps
    ]
    response = torch.stack(parts).sum(0).abs() / 6  # white noise keeps its standard deviation
    response = response[response > 1e-3]  # leaves out air that the scanner set to zero
    median_of_half_normal = 0.6745
    return float(response.median() / median_of_half_normal) ** 2 if len(response) else 0.0


def find_missing_voxels(data: Tensor) -> Tensor | None:
    """Voxels that are not finite, or that pad a CT's round field of view; None if there are none.

    Padding is one value far below air, such as -2048 or -3024, with almost no values between the two.
    """
    missing = None if data.sum().isfinite() else ~data.isfinite()
    sample = data[get_sample_slices(data)]
    sample = sample[sample.isfinite()]
    padding, air = sample[sample < _BELOW_AIR], ((sample >= _BELOW_AIR) & (sample < _BELOW_TISSUE)).sum()
    if len(padding) > 0.005 * len(sample) and air and (padding == padding.min()).float().mean() > 0.9:
        return data < _BELOW_AIR if missing is None else missing | (data < _BELOW_AIR)
    return missing


def _standardize_intensities(data: Tensor) -> tuple[Tensor, float]:
    """Cap hot voxels and scale to zero mean and unit variance, both differentiably. Also returns the total divisor.

    The first offset and scale only keep the numbers within float32's precision and range. The result does not depend
    on them, so they are treated as constants.
    """
    low, middle, high = data[get_sample_slices(data)].flatten().quantile(data.new_tensor([0.001, 0.5, 0.999]))
    minimum, maximum = data.detach().aminmax()
    margin = 3 * (high - low)  # a value further out would dominate a whole region of a coarse level
    if margin > 0 and (minimum < low - margin or maximum > high + margin):
        data = data.clamp(low - margin, high + margin)
        minimum, maximum = data.detach().aminmax()
    if not maximum > minimum:
        return data - middle.detach(), 1.0
    data = (data - middle.detach()).div_(maximum - minimum)
    deviation = data.std()
    mean = data.mean()
    centred = data - mean if data.requires_grad else data.sub_(mean)
    return centred.div_(deviation), float((maximum - minimum) * deviation.detach())
