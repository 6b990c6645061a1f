"""Alternatives to `above_noise`. Each maps the ratio of a voxel's local variance to the noise floor to a weight."""

from dataclasses import dataclass

import torch
from torch import Tensor


def uniform(ratio: Tensor) -> Tensor:
    """Every voxel has weight 1."""
    return torch.ones_like(ratio)


def inverse_local_variance(ratio: Tensor) -> Tensor:
    """`1 / (1 + ratio)`, which assumes that the residual's variance is the image's local variance."""
    return 1 / (1 + ratio)


@dataclass(frozen=True)
class InverseDescriptorVariance:
    """`1 / (1 + knee / ratio)`. Noise gives a descriptor a variance in proportion to `1 / ratio`, and the modalities'
    differences add a constant. The two are assumed equal at a ratio of `knee`."""

    knee: float = 1.0

    def __call__(self, ratio: Tensor) -> Tensor:
        return 1 - 1 / (1 + ratio / self.knee)
