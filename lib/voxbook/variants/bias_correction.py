"""Intensity bias: its estimation as the exponential of a polynomial, and two preparations that use it."""

from dataclasses import dataclass
from itertools import product

import torch
from torch import Tensor

from voxbook.geometry.filters import get_sample_slices, smooth_image
from voxbook.geometry.image import Image
from voxbook.geometry.separable import multiply_axes

_BANDWIDTHS = (
    (0.1,) * 10 + (0.05,) * 10 + (0.025,) * 20
)  # in log intensity, per iteration: tissue classes are merged at first, and separate later
_BINS = 96
_MIN_RELATIVE_INTENSITY = 0.25  # of the 99th percentile; air and bone lie below, and their logarithm is noise


def estimate_log_bias(image: Tensor, degree: int = 3) -> Tensor:
    """The polynomial b for which `image / exp(b)` has the sharpest histogram, with mean zero over the bright voxels.

    That is the aim of N3 and N4. Each iteration shifts every log intensity towards the nearest peak of the smoothed
    histogram (a mean shift), and fits the shifts by least squares. A cubic has 10 coefficients in 2D, and 20 in 3D.
    """
    lattice, dim = get_sample_slices(image), image.ndim
    sampled = smooth_image(image, dim, 0.7)[lattice].double()
    bright = sampled > _MIN_RELATIVE_INTENSITY * sampled.flatten().quantile(0.99).clamp(min=0)
    powers = [power for power in product(range(degree + 1), repeat=dim) if sum(power) <= degree]
    if bright.sum() < 10 * len(powers):
        return torch.zeros_like(image)
    bases = [torch.linspace(-1, 1, n).to(sampled)[:, None] ** torch.arange(degree + 1).to(sampled) for n in image.shape]
    monomials = sampled.new_zeros(len(powers), *[degree + 1] * dim)
    monomials[(range(len(powers)), *zip(*powers, strict=True))] = 1
    design = multiply_axes(monomials, [basis[rows] for basis, rows in zip(bases, lattice, strict=True)])[:, bright].T
    fit, logs = torch.linalg.pinv(design), sampled[bright].log()
    peaks = logs.mean() + torch.linspace(-1.5, 1.5, _BINS).to(logs)
    coefficients = sampled.new_zeros(len(powers))
    for bandwidth in _BANDWIDTHS:
        corrected = logs - design @ coefficients
        affinity = (-0.5 * ((corrected[:, None] - peaks) / bandwidth).square()).exp()
        counts = affinity.sum(0)
        shift = corrected - (affinity @ (counts * peaks)) / (affinity @ counts + 1e-30)
        coefficients = coefficients + 2 * fit @ (shift - shift.mean())  # a mean shift covers under half the distance
    fitted = design @ coefficients
    field = multiply_axes(torch.tensordot(coefficients, monomials, 1), bases)
    return field.clamp(fitted.min(), fitted.max()).to(image)  # a polynomial diverges outside the head


@dataclass(frozen=True)
class CorrectBias:
    """Divide each image by its estimated bias before registering."""

    degree: int = 3

    def __call__(self, image: Image) -> tuple[Image, None]:
        return Image(image.data * (-estimate_log_bias(image.data, self.degree)).exp(), image.grid), None


@dataclass(frozen=True)
class DistrustBias:
    """Lower the weight of voxels under strong bias, and interpolate their cost from their neighbours.

    With `w = exp(-(b / tolerance)²)` and a blur G, a cost c becomes `w c + (1 - w) G(w c) / G(w)`. Summed over the
    image, that is the plain cost under the weights `w (1 + G((1 - w) / G(w)))`.

    Attributes:
        tolerance: The log bias at which a voxel's own weight is 1/e.
        context: The blur's standard deviation, in voxels.
    """

    tolerance: float = 0.2
    context: float = 8.0

    def __call__(self, image: Image) -> tuple[Image, Tensor]:
        weight = (-(estimate_log_bias(image.data) / self.tolerance).square()).exp()
        positions = [torch.arange(length).to(weight) / self.context for length in weight.shape]
        blur = [(-0.5 * (axis[:, None] - axis).square()).softmax(1) for axis in positions]
        neighbourhood = multiply_axes(weight, blur) + 1e-3  # without reliable neighbours, nothing is interpolated
        return image, weight * (1 + multiply_axes((1 - weight) / neighbourhood, [matrix.T for matrix in blur]))
