"""The mask of voxels to partition, and their intensities scaled to [0, 1]."""

from dataclasses import dataclass
from typing import Literal

import numpy as np
import torch

from voxbook.base.errors import InputError
from voxbook.geometry.grid import Grid
from voxbook.geometry.image import Image
from voxbook.io.images import ImageSource
from voxbook.registration.descriptors.self_similarity import get_sample_slices
from voxbook.registration.pyramid.preprocessing import find_missing_voxels, find_usable_voxels

Window = tuple[float, float] | Literal["auto"] | None
SOFT_TISSUE = (-200.0, 200.0)  # Hounsfield units
_MIN_VOXEL_COUNT = 1000


@dataclass(frozen=True, eq=False)
class Tissue:
    """A windowed scan: float32 `values` with the window scaled and clipped to [0, 1], and the `mask` inside it."""

    values: np.ndarray
    mask: np.ndarray
    grid: Grid

    @classmethod
    def of(cls, image: Image, window: Window = None, mask: ImageSource | None = None, role: str = "given") -> "Tissue":
        """Apply `window` to `image`. `None` is CT soft tissue; `"auto"` is all that is brighter than the background."""
        if image.grid.dim != 3:
            raise InputError(f"the {role} image is 2D, but supervoxels require 3D")
        if image.data.is_complex():
            raise InputError(f"the {role} image's voxels are complex: take their magnitude first")
        image = image.merge_channels()
        usable, data = find_usable_voxels(image, mask, role), image.numpy().astype(np.float32)
        lattice = get_sample_slices(image.data)
        samples = data[lattice]
        if usable is not None and (missing := find_missing_voxels(torch.from_numpy(data))) is not None:
            samples = samples[~missing.numpy(force=True)[lattice]]
        robust_min, robust_max = np.nanpercentile(samples, [0.5, 99.5])
        if window is None and (robust_min > -30 or robust_max - robust_min < 100):  # even fat lies near -100 HU
            raise InputError(
                f"the {role} image ranges from {robust_min:.4g} to {robust_max:.4g}, "
                "so it is not a CT in Hounsfield units: set window to LOW HIGH or auto"
            )
        if isinstance(window, str):
            low, high = robust_min + 0.08 * (robust_max - robust_min), robust_max
            inside = data > low
        else:
            low, high = SOFT_TISSUE if window is None else window
            if not -np.inf < low < high < np.inf:
                raise InputError(f"window must be finite with low < high, got {low:g} and {high:g}")
            inside = (data >= low) & (data <= high)
        if usable is not None:
            inside &= usable.numpy(force=True)
        if np.count_nonzero(inside) < _MIN_VOXEL_COUNT or not high > low:
            raise InputError(
                f"the {role} image's mask is empty or nearly so: {np.count_nonzero(inside)} voxels lie between "
                f"{low:.4g} and {high:.4g}, and 99% of all lie between {robust_min:.4g} and {robust_max:.4g}. "
                "Use another window"
            )
        data -= low
        data /= high - low
        return cls(np.nan_to_num(data, copy=False).clip(0, 1, out=data), inside, image.grid)

    def thinned(self, spacing: float) -> "Tissue":
        """Subsample with integer strides to a voxel spacing of about `spacing` mm."""
        strides = np.maximum(np.round(spacing / self.grid.spacing), 1).astype(int).clip(max=self.grid.size // 2)
        first = (self.grid.size - 1) % strides // 2
        slices = tuple(slice(start, None, stride) for start, stride in zip(first[::-1], strides[::-1], strict=True))
        values, mask = (np.ascontiguousarray(array[slices]) for array in (self.values, self.mask))
        return Tissue(values, mask, self.grid.window(first, strides, values.shape[::-1]))
