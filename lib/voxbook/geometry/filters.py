"""Shifts, padding, smoothing and finite differences on the last `dim` axes of a tensor."""

from itertools import product
from math import ceil, prod

import numpy as np
import torch
from torch import Tensor

Offset = tuple[int, ...]

_SAMPLE_COUNT = 20_000  # estimates a scale to 3%, which is finer than `quantize_log_scale`


def get_shifted_view(values: Tensor, offset: Offset, margin: int) -> Tensor:
    """A view of `values(x + offset)` that omits `margin` voxels on every side of the last axes."""
    lengths = values.shape[-len(offset) :]
    window = [slice(margin + step, length - margin + step) for step, length in zip(offset, lengths, strict=True)]
    return values[tuple([slice(None)] * (values.ndim - len(offset)) + window)]


def crop_border(values: Tensor, dim: int, margin: int) -> Tensor:
    return get_shifted_view(values, (0,) * dim, margin)


def get_sample_slices(image: Tensor, dim: int | None = None) -> tuple[slice, ...]:
    """An index that selects about 20,000 evenly spaced voxels along the last `dim` axes, by default all axes."""
    dim = dim or image.ndim
    step = max(1, round((prod(image.shape[-dim:]) / _SAMPLE_COUNT) ** (1 / dim)))
    return (slice(None),) * (image.ndim - dim) + (slice(None, None, step),) * dim


def pad_replicate(values: Tensor, dim: int, margin: int) -> Tensor:
    """Repeat the border voxels `margin` times."""
    padded = torch.nn.functional.pad(values.reshape(1, -1, *values.shape[-dim:]), [margin] * 2 * dim, mode="replicate")
    return padded.view(*values.shape[:-dim], *padded.shape[-dim:])


def design_three_tap_filter(sigma: float) -> tuple[int, float]:
    """Return the number of passes of `(side, 1 - 2·side, side)` that blur by `sigma` voxels, and `side`."""
    pass_count = ceil(2 * sigma**2 - 1e-9)  # each adds a variance of at most ½
    return pass_count, sigma**2 / (2 * max(pass_count, 1))


def compute_patch_mean(values: Tensor, dim: int, radius: int, side: float) -> Tensor:
    """Apply `radius` passes of `(side, 1 - 2·side, side)` along each axis, which loses `radius` voxels on each side.

    Every output is a short sum, so float32 has no cancellation error, unlike in a running sum.
    """
    for axis, _ in product(range(-dim, 0), range(radius)):
        low, middle, high = (values.narrow(axis, tap, values.shape[axis] - 2) for tap in range(3))
        values = (middle * (1 - 2 * side)).add(low + high, alpha=side)
    return values


def smooth_image(values: Tensor, dim: int, sigma: float) -> Tensor:
    """A nearly Gaussian blur with a standard deviation of `sigma` voxels."""
    radius, side = design_three_tap_filter(sigma)
    return compute_patch_mean(pad_replicate(values, dim, radius), dim, radius, side) if radius else values


def compute_spatial_gradient(values: Tensor, dim: int) -> Tensor:
    """Central differences along x, y and z, on a new first axis. Each side loses one voxel."""
    steps = np.eye(dim, dtype=int)[::-1]
    differences = [get_shifted_view(values, tuple(s), 1) - get_shifted_view(values, tuple(-s), 1) for s in steps]
    return torch.stack(differences).div_(2)
