"""Validation and conversion of scans, labels, masks and probability maps."""

from dataclasses import dataclass
from math import ceil, prod
from pathlib import Path

import numpy as np

from voxbook.base.atomic import AnyPath
from voxbook.base.errors import InputError
from voxbook.io.tiff_stacks import read_stack

type VolumeSource = AnyPath | np.ndarray

BACKGROUND, SHEET, IGNORE = 0, 1, 2
_MAX_INSTANCE_COUNT = 64  # more distinct byte values under 128 indicate probabilities, not instance labels
_PERCENTILES = 0.5, 99.5
_SAMPLE_COUNT = 2**20  # enough to estimate those percentiles within one grey level


def as_volume(source: VolumeSource, role: str) -> np.ndarray:
    volume = read_stack(source) if isinstance(source, str | Path) else np.asarray(source)
    if volume.ndim != 3 or not volume.size:
        raise InputError(f"{_describe_source(source, role)} must be a nonempty 3D volume, got shape {volume.shape}")
    if volume.dtype.kind not in "buif" or (volume.dtype.kind == "f" and not np.isfinite(volume).all()):
        raise InputError(f"{_describe_source(source, role)} has voxels that are not finite real numbers")
    return np.ascontiguousarray(volume)


def as_label(source: VolumeSource, shape: tuple[int, ...], reference_name: str) -> np.ndarray:
    label, name = as_volume(source, "the label"), _describe_source(source, "the label")
    if label.shape != shape:
        raise InputError(f"{name} has shape {label.shape}, but {reference_name} has {shape}")
    if label.min() < BACKGROUND or label.max() > IGNORE or _has_fractions(label):
        invalid_value = label[~np.isin(label, (BACKGROUND, SHEET, IGNORE))][0]
        raise InputError(f"{name} must contain only 0 (background), 1 (surface) and 2 (ignore), got {invalid_value:g}")
    return label.astype(np.uint8, copy=False)


def as_mask(source: VolumeSource, role: str) -> np.ndarray:
    """Return `volume != 0` for an integer-valued volume. Probabilities, as floats or bytes, raise `InputError`."""
    volume, name = as_volume(source, role), _describe_source(source, role)
    if _has_fractions(volume):
        raise InputError(f"{name} must be a mask, got non-integer values: clean or threshold it first")
    if volume.dtype == np.uint8 and (high := volume.max()) > IGNORE:
        level_count = len(np.unique(volume[(volume != 0) & (volume != high)]))
        if level_count > (0 if high >= 128 else _MAX_INSTANCE_COUNT):
            raise InputError(
                f"{name} must be a mask, got {level_count + 1} nonzero byte values, which may be probabilities: "
                "clean or threshold it first"
            )
    return volume != 0


def as_confidence(source: VolumeSource) -> np.ndarray:
    """Convert a mask or probabilities to uint8, where 255 is probability 1 and 128 or more is over 0.5."""
    volume, name = as_volume(source, "the prediction"), _describe_source(source, "the prediction")
    low, high = volume.min(), volume.max()
    if low >= 0 and high <= 1 and volume.dtype.kind == "f":
        return np.stack([np.ceil(np.float32(256) * plane - 1).clip(0).astype(np.uint8) for plane in volume])
    if low >= 0 and np.count_nonzero(volume == high) >= np.count_nonzero(volume):
        return (volume != 0) * np.uint8(255)
    if volume.dtype != np.uint8 or high <= IGNORE:
        raise InputError(
            f"{name} must be a binary mask or probabilities (floats in [0, 1] or uint8), "
            f"got {volume.dtype} values from {low:g} to {high:g}"
        )
    return volume


def _has_fractions(volume: np.ndarray) -> bool:
    return volume.dtype.kind == "f" and bool((volume != np.rint(volume)).any())


def _describe_source(source: VolumeSource, role: str) -> str:
    return f"{role} {source}" if isinstance(source, str | Path) else role


@dataclass(frozen=True)
class Normalisation:
    """`(clip(x, low, high) - mean) / deviation`, with the 0.5th and 99.5th percentiles and the clipped moments.

    They are estimated on a regular subsample. Zeros are excluded, since they mask the exterior of a scroll.
    """

    low: float
    high: float
    mean: float
    deviation: float

    @staticmethod
    def compute_sample_stride(shape: tuple[int, ...]) -> int:
        return ceil((prod(shape) / _SAMPLE_COUNT) ** (1 / 3))

    @classmethod
    def from_volume(cls, volume: np.ndarray) -> "Normalisation":
        step = cls.compute_sample_stride(volume.shape)
        return cls.from_samples(volume[::step, ::step, ::step])

    @classmethod
    def from_samples(cls, samples: np.ndarray) -> "Normalisation":
        values = np.sort(samples[samples != 0]).astype(np.float64)  # sorted, so that the sums are order-independent
        if not values.size:
            return cls(0, 0, 0, 1)
        low, high = np.percentile(values, _PERCENTILES).tolist()
        values = values.clip(low, high)
        return cls(low, high, float(values.mean()), float(values.std()) or 1.0)

    def __call__(self, voxels: np.ndarray) -> np.ndarray:
        return (voxels.astype(np.float32).clip(self.low, self.high) - self.mean) / self.deviation
