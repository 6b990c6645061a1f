"""Robust losses, which keep regions where the modalities disagree from dominating the fit."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

from voxbook.base.errors import InputError
from voxbook.base.quantization import quantize_log_scale

_MAD_TO_SIGMA = 1.4826  # makes the median absolute deviation of Gaussian noise its standard deviation
_SSC_DEVIATION = 0.25  # the standard deviation of an SSC channel over a head
_LEAST_SQUARES_WIDTH = 100.0  # a width that no residual comes near, so that Huber's loss is least squares
_MIN_WIDTH = 1e-3  # for images that already agree exactly


@dataclass(frozen=True)
class Loss:
    """`ρ(s)` of a voxel's squared residual `s = Σ_k r_k²`, which is `s/2` for small s.

    Cauchy's is `c²/2 · ln(1 + s/c²)`. Huber's is `s/2` up to `c²`, and `c √s - c²/2` beyond. `width` is c.
    """

    huber: bool
    width: float

    def __call__(self, squares: Tensor) -> tuple[Tensor, Tensor]:
        """`ρ`, and the weight `ω = 2 ρ'` that reweighted least squares gives each voxel."""
        relative = squares / self.width**2
        if not self.huber:
            return relative.log1p() * (self.width**2 / 2), 1 / (1 + relative)
        excess = relative.clamp(min=1).sqrt()
        return (relative.clamp(max=1) + 2 * (excess - 1)) * (self.width**2 / 2), 1 / excess

    def compute_total(self, residuals: Tensor, weight: Tensor) -> Tensor:
        """`Σ w ρ` in float64, for residuals `(channels, *weight.shape)`."""
        return (weight * self(residuals.square().sum(0))[0]).sum(dtype=torch.float64)


@dataclass(frozen=True)
class Robust:
    """The kind of loss, and its width.

    Attributes:
        kind: `"cauchy"`, `"huber"`, or `"squares"` for plain least squares.
        width: The RMS residual per channel at which the loss stops being quadratic, for a descriptor that varies as
            much as SSC does.
        in_mads: Take `width` in units of `1.4826 · MAD` of the residuals at the start of each level instead.
        growth: The width's factor per coarser level. 2 anneals it as the pyramid is descended.
    """

    kind: Literal["cauchy", "huber", "squares"] = "cauchy"
    width: float = 0.17
    in_mads: bool = False
    growth: float = 1.0

    def __post_init__(self) -> None:
        if self.kind not in ("cauchy", "huber", "squares") or not (self.width > 0 and self.growth > 0):
            raise InputError("kind must be 'cauchy', 'huber' or 'squares', and width and growth must be positive")

    def build_loss(
        self, channel_count: int, unit: float, octaves: int, compute_residuals: Callable[[], Tensor]
    ) -> Loss:
        """The loss on a level that lies `octaves` above the finest. `unit` is from `estimate_descriptor_scale`.

        `compute_residuals` returns those of the voxels with weight, and is called only if the width depends on them.
        """
        width = self.width * unit * self.growth**octaves
        if self.kind == "squares":
            width = _LEAST_SQUARES_WIDTH * unit
        elif self.in_mads and (values := compute_residuals()).numel():
            deviation = _MAD_TO_SIGMA * float((values - values.median()).abs().median())
            width *= quantize_log_scale(max(deviation / unit, _MIN_WIDTH))
        return Loss(self.kind != "cauchy", width * channel_count**0.5)


@torch.no_grad()
def estimate_descriptor_scale(descriptors: Tensor, weight: Tensor) -> float:
    """The standard deviation of descriptors `(channels, *shape)` relative to SSC's, by which the loss is scaled."""
    values, fraction = descriptors.flatten(1).double(), weight.flatten().double() / (weight.sum() + 1e-30)
    deviation = float(((values - (values @ fraction)[:, None]).square() @ fraction).mean().sqrt())
    return quantize_log_scale(deviation / _SSC_DEVIATION) if deviation > 1e-6 * float(values.abs().max()) else 1.0
