"""The paper's context-rich features: means over superpatches at random offsets."""

import numpy as np
from scipy.sparse import csr_array
from scipy.spatial.distance import cdist

from voxbook.supervoxels.partitions import Partition

MAX_OFFSET_MM = 125.0  # mm: the paper's ε
_RADIUS_COUNT = 4  # the paper's Q


def sample_ball(rng: np.random.Generator, shape: tuple[int, ...], radius: float) -> np.ndarray:
    """Sample offsets `(*shape, 3)` uniformly from a ball of `radius`."""
    directions = rng.standard_normal((*shape, 3))
    return radius * rng.random((*shape, 1)) ** (1 / 3) * directions / np.linalg.norm(directions, axis=-1, keepdims=True)


def compute_context_features(part: Partition, values: np.ndarray, per_channel: int, pitch: float) -> np.ndarray:
    """`Φ[P_r(N_Δ)] - b Φ[P_r'(N_Δ')]` for values `Φ (supervoxels, channels)`: `(supervoxels, channels · per_channel)`.

    `N_Δ` is the supervoxel at an offset from the centroid, and `P_r` the mean over those within `r = q · pitch / 2` of
    it. Each channel's first four features are the supervoxel's own superpatches. Two scans must share `pitch`.
    """
    rng, distances, channels = np.random.default_rng(0), cdist(part.centroids, part.centroids), values.shape[1]
    patches = (csr_array(distances <= q * pitch / 2) for q in range(1, _RADIUS_COUNT + 1))
    means = np.stack([patch @ values / patch.sum(1)[:, None] for patch in patches])
    shape = (2, channels, per_channel - _RADIUS_COUNT)
    offsets, radii = sample_ball(rng, shape, MAX_OFFSET_MM), rng.integers(_RADIUS_COUNT, size=shape)
    subtracts = rng.random(shape[1:]) < 0.5
    targets = part.at(part.centroids[:, None, None, None] + offsets)
    minuend, subtrahend = np.moveaxis(means[radii, targets, np.arange(channels)[:, None]], 1, 0)
    return np.concatenate([np.moveaxis(means, 0, -1), minuend - subtracts * subtrahend], -1).reshape(len(part), -1)
