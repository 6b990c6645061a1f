"""The fixed image's pyramid, which registrations of several moving images can share, one at a time."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from voxbook.base.dispatch import collect_tensors
from voxbook.base.quantization import quantize_log_scale
from voxbook.geometry.filters import crop_border, pad_replicate, smooth_image
from voxbook.geometry.image import Image
from voxbook.registration.descriptors.custom import CustomDescriptor
from voxbook.registration.descriptors.self_similarity import MIN_EPSILON, SelfSimilarity
from voxbook.registration.pyramid.preprocessing import Scan
from voxbook.registration.pyramid.voxel_weights import Weighting, above_noise

# Both images are interpolated with the same quadratic spline. Its blur is the same at every sub-voxel position, so no
# shift is favoured, and its derivative is continuous at whole voxels, which is where an aligned pair is evaluated.
SPLINE_DEGREE = 2
_SPLINE_BLUR = 0.5  # its standard deviation in voxels
_NOISE_FLOOR = 2.5  # in units of the noise's variance; the V of smoothed noise is about 0.45 and rarely reaches this
_MIN_RELATIVE_VARIANCE = 0.01  # of the typical V: the noise floor of an image without noise


def apply_spline_blur(data: Tensor) -> Tensor:
    """Evaluate the quadratic spline of an image at its own voxels."""
    return smooth_image(data, data.ndim, _SPLINE_BLUR)


@dataclass(frozen=True, eq=False)
class FixedPyramid:
    """The fixed scan, how to describe it, and its levels, which are built on demand and cached.

    Attributes:
        custom: Describes the images in place of `descriptor`, which then only measures the local variance V.
    """

    scan: Scan
    descriptor: SelfSimilarity
    custom: CustomDescriptor | None = None
    weighting: Weighting = above_noise
    _levels: dict[tuple[tuple[int, ...], float], "FixedLevel"] = field(default_factory=dict)

    def get_level(self, halvings: tuple[int, ...], blur: float) -> "FixedLevel":
        if (halvings, blur) not in self._levels:
            self._levels[halvings, blur] = FixedLevel(self, halvings, blur)
        return self._levels[halvings, blur]


class FixedLevel:
    """The fixed image at one resolution, blurred by `blur` voxels, and everything that is derived from it alone.

    Attributes:
        mask: Each voxel's mask weight, or None if all are 1.
        margin: The padding, in voxels, of images that are described: the descriptor's support and one voxel more.
    """

    def __init__(self, pyramid: FixedPyramid, halvings: tuple[int, ...], blur: float) -> None:
        self.scan, self.custom, self.weighting = pyramid.scan, pyramid.custom, pyramid.weighting
        image, self.mask = self.scan.get_level(halvings)
        self.grid, dim = image.grid, image.grid.dim
        self.image = Image(smooth_image(image.data, dim, blur), self.grid)
        self.descriptor, self.margin = pyramid.descriptor.for_spacing(self.grid.spacing), pyramid.descriptor.margin + 1
        attenuation = (1 + (blur / _SPLINE_BLUR) ** 2) ** (-(dim + 1) / 2)  # of the noise's V by the blur, roughly
        self._noise_variance = self.scan.get_noise_variance(halvings) * attenuation
        self.tensors, self._cache = collect_tensors(self.image.data, self.mask), dict[Callable[..., Any], Any]()

    def get_cached[T](self, build: Callable[["FixedLevel"], T]) -> T:
        """Return `build(self)`, which is computed once for all stages and moving images."""
        if build not in self._cache:
            self._cache[build] = build(self)
        return self._cache[build]

    @cached_property
    def padded_image(self) -> Tensor:
        return pad_replicate(apply_spline_blur(self.image.data), self.grid.dim, self.margin)

    @cached_property
    def padded_mask(self) -> Tensor:
        mask = torch.ones_like(self.image.data) if self.mask is None else self.mask
        return torch.nn.functional.pad(mask, [self.margin] * 2 * self.grid.dim)

    @cached_property
    def typical_variance(self) -> float:
        return self.descriptor.estimate_image_variance(self.padded_image, self.padded_mask)

    @cached_property
    def epsilon(self) -> float:
        return self.compute_epsilon(self.typical_variance)

    @cached_property
    def voxel_weights(self) -> Tensor:
        """The mask times the `weighting`, without padding."""
        variance = self.descriptor.compute_distances(crop_border(self.padded_image, self.grid.dim, 1)).mean(0)
        weights = self.compute_weights(variance, self.typical_variance)
        return weights if self.mask is None else self.mask * weights

    def compute_epsilon(self, typical_variance: float) -> float:
        return quantize_log_scale(self.descriptor.compute_epsilon(typical_variance, self.scan.unit))

    def compute_weights(self, variance: Tensor, typical_variance: float) -> Tensor:
        """Apply the `weighting` to the ratio of each V to the largest V that noise alone would give."""
        noise = min(_NOISE_FLOOR * self._noise_variance, typical_variance / 2)  # fine texture is estimated as noise
        floor = max(_MIN_RELATIVE_VARIANCE * typical_variance, MIN_EPSILON) + noise
        return self.weighting(variance / quantize_log_scale(floor))

    def describe(self, padded: Tensor, epsilon: float) -> Tensor:
        """The descriptors `(channels, *shape)` of an image that is padded by `margin`, with one voxel of padding."""
        if self.custom is None:
            return self.descriptor.describe_padded(padded, epsilon)
        return crop_border(self.custom(padded), self.grid.dim, self.descriptor.margin)
