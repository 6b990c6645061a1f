"""The paper's nearest-neighbour matchers, and the result type of all matchers."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from voxbook.geometry.image import Image
from voxbook.supervoxels.context import compute_context_features
from voxbook.supervoxels.partitions import Partition, compute_mean_pitch
from voxbook.supervoxels.spectral import MODE_COUNT, align_modes, compute_modes, match_nearest_centroids

_BIN_COUNT = 30
_FEATURES_PER_MODE, _INTENSITY_FEATURES = 35, 600  # context features per channel


@dataclass(frozen=True, eq=False)
class Matching:
    """For each fixed supervoxel a moving one (`forward`), and for each moving supervoxel a fixed one (`backward`)."""

    fixed: Partition
    moving: Partition
    forward: np.ndarray
    backward: np.ndarray

    def reversed(self) -> "Matching":
        return Matching(self.moving, self.fixed, self.backward, self.forward)

    @property
    def inconsistency(self) -> np.ndarray:
        """`|c(f) - c(backward(forward(f)))|` for each fixed supervoxel, in mm."""
        return np.linalg.norm(self.fixed.centroids - self.fixed.centroids[self.backward[self.forward]], axis=1)

    def propagate(self, labels: np.ndarray) -> Image:
        """Map `labels` from the moving to the fixed grid: each supervoxel gets the majority label of its match."""
        return self.fixed.painted(self.moving.majority(labels)[self.forward])


def find_nearest_rows(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Return, for each row of `first`, the index of the nearest row of `second`."""
    return (np.square(second).sum(1) - 2 * first @ second.T).argmin(1)


def compute_histograms(part: Partition) -> np.ndarray:
    counts = part.tally(np.minimum(part.tissue.values * _BIN_COUNT, _BIN_COUNT - 1).astype(np.uint8), _BIN_COUNT)
    return counts / counts.sum(1, keepdims=True)


@dataclass(frozen=True, eq=False)
class Features:
    """The paper's four matching methods for two partitions."""

    fixed: Partition
    moving: Partition

    @cached_property
    def raw_modes(self) -> tuple[np.ndarray, np.ndarray]:
        return compute_modes(self.fixed, MODE_COUNT), compute_modes(self.moving)

    @cached_property
    def modes(self) -> tuple[np.ndarray, np.ndarray]:
        return self.raw_modes[0], align_modes(*self.raw_modes, match_nearest_centroids(self.fixed, self.moving))

    def intensity(self) -> Matching:
        """sm-I: match by intensity histograms."""
        return self._match_nearest(compute_histograms(self.fixed), compute_histograms(self.moving))

    def spectral(self) -> Matching:
        """sm-S: match by Laplacian eigenvectors."""
        return self._match_nearest(*self.modes)

    def intensity_context(self) -> Matching:
        """sm-IC: match by context features of the mean intensities."""
        return self._match_context(self.fixed.means[:, None], self.moving.means[:, None], _INTENSITY_FEATURES)

    def spectral_context(self) -> Matching:
        """sm-SC, the paper's proposed method: match by context features of the Laplacian eigenvectors."""
        return self._match_context(*self.modes, _FEATURES_PER_MODE)

    def _match_context(self, first: np.ndarray, second: np.ndarray, per_channel: int) -> Matching:
        pitch = compute_mean_pitch(self.fixed, self.moving)
        return self._match_nearest(
            compute_context_features(self.fixed, first, per_channel, pitch),
            compute_context_features(self.moving, second, per_channel, pitch),
        )

    def _match_nearest(self, first: np.ndarray, second: np.ndarray) -> Matching:
        return Matching(self.fixed, self.moving, find_nearest_rows(first, second), find_nearest_rows(second, first))
