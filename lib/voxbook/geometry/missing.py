"""Values for voxels that have no data: those marked as missing, and those outside an image."""

from math import ceil

import numpy as np
import torch
from torch import Tensor

from voxbook.geometry.image import Image, as_float

_MAX_SEARCH_VOXELS = (
    2**21
)  # beyond this, neighbours are searched on a lattice, since a full search would take longer than a registration
_SAMPLE_COUNT = 50_000  # enough for a 1st percentile
_AIR, _AIR_TOLERANCE = -1000, 50  # Hounsfield units
_MIN_AIR_FRACTION = 0.002  # of all voxels: a scan cropped to the body still has some gas in it
_MIN_AIR_PEAK_RATIO = 3  # of air to the mirrored band at +1000 and to the band at -500, which a signed map also fills
_EXTREME_FRACTION = 0.15  # of the intensity range: a border this close to either end is a background


def estimate_background(image: Image, allow_bright: bool = True) -> Tensor:
    """The value, per channel, that continues an image beyond its border.

    That is air for a CT. It is the border's median if that is NaN, the darkest level of an image with negative values,
    or, with `allow_bright`, the brightest level, as on a microscope slide. Otherwise it is 0.
    """
    if image.data.is_complex():
        return torch.zeros(())
    step = max(1, round((image.grid.voxels / _SAMPLE_COUNT) ** (1 / image.grid.dim)))
    data = image.data.detach() if image.has_channels else image.data.detach()[..., None]
    lattice = [slice(None, None, step)] * image.grid.dim
    faces = [data[(*lattice[:axis], end, *lattice[axis + 1 :])] for axis in range(image.grid.dim) for end in (0, -1)]
    border, samples = (
        torch.cat([as_float(part.flatten(0, -2)) for part in parts]).numpy(force=True)
        for parts in (faces, [data[tuple(lattice)]])
    )
    values = [_estimate_channel_background(*pair, allow_bright) for pair in zip(border.T, samples.T, strict=True)]
    return torch.tensor(values if image.has_channels else values[0], dtype=torch.float64)


def _estimate_channel_background(border: np.ndarray, samples: np.ndarray, allow_bright: bool) -> float:
    samples = samples[np.isfinite(samples)]
    if np.isfinite(border).mean() < 0.5 or not len(samples):
        return np.nan
    air, *controls = (samples[np.abs(samples - level) < _AIR_TOLERANCE] for level in (_AIR, -_AIR, _AIR / 2))
    if len(air) > max(_MIN_AIR_FRACTION * len(samples), _MIN_AIR_PEAK_RATIO * max(map(len, controls))):
        return float(np.quantile(air, 0.5, method="lower"))
    median = float(np.quantile(border[np.isfinite(border)], 0.5, method="lower"))
    low, high = np.percentile(samples, [1, 99])
    tolerance = _EXTREME_FRACTION * (high - low)
    is_dark = median < -tolerance / 2 and median < low + tolerance  # noise around 0 is not a negative background
    is_bright = allow_bright and median > high - tolerance and len(np.unique(samples)) > 2  # a mask is not a slide
    return median if is_dark or is_bright else 0.0


def fill_missing(data: Tensor, missing: Tensor | None) -> Tensor:
    """Give each missing voxel a near neighbour's value, so that no filter reads a NaN or a false edge."""
    if missing is None or not missing.any():
        return data
    from scipy.ndimage import distance_transform_edt  # slow to import, and rarely needed

    stride = ceil((missing.numel() / _MAX_SEARCH_VOXELS) ** (1 / data.ndim))
    stride = 1 if missing[(slice(None, None, stride),) * data.ndim].all() else stride
    lattice = (slice(None, None, stride),) * data.ndim
    nearest = distance_transform_edt(missing[lattice].cpu().numpy(), return_distances=False, return_indices=True)
    values = data[lattice][tuple(torch.from_numpy(nearest).to(data.device))]
    for axis, length in enumerate(data.shape):
        values = values.index_select(axis, torch.arange(length, device=data.device) // stride)
    return torch.where(missing, values, data)
