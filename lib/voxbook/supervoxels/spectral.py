"""Spectral embedding of supervoxels by the eigenvectors of their graph Laplacian."""

import numpy as np
from scipy.optimize import linear_sum_assignment
from scipy.sparse.linalg import eigsh
from scipy.spatial import KDTree
from scipy.spatial.distance import pdist, squareform
from scipy.stats import rankdata

from voxbook.supervoxels.partitions import Partition

MODE_COUNT = 17
_EXTRA_MODE_COUNT = 5  # extra modes of the second scan, since the order can change at the cut-off


def compute_affinity(part: Partition, alpha: float = 0.1, gamma: float = 0.1) -> np.ndarray:
    """`A = exp(-γ (|Xᵢ - Xⱼ| / S_X + α |Iᵢ - Iⱼ| / S_I))`, where each S is its distances' standard deviation."""
    spatial, intensity = pdist(part.centroids), pdist(part.means[:, None])
    return np.exp(-gamma * squareform(spatial / spatial.std() + alpha * intensity / (intensity.std() or 1)))


def compute_modes(part: Partition, count: int = MODE_COUNT + _EXTRA_MODE_COUNT) -> np.ndarray:
    """`(supervoxels, count)`: the lowest eigenvectors of `L = I - D^-½ A D^-½` after the trivial one.

    Each is equalised, by mapping its ranks to [-1, 1]. The eigenvalues lie as close as 1e-4, so this is float64.
    """
    matrix = compute_affinity(part)
    scale = matrix.sum(1) ** -0.5
    initial_vector = np.random.default_rng(0).standard_normal(len(part))
    _, vectors = eigsh(scale[:, None] * matrix * scale, min(count + 1, len(part) - 1), which="LA", v0=initial_vector)
    return 2 * (rankdata(vectors[:, -2::-1], axis=0) - 1) / (len(part) - 1) - 1


def standardise_centroids(part: Partition) -> np.ndarray:
    """Return the centroids with zero mean and unit standard deviation along each axis."""
    return (part.centroids - part.centroids.mean(0)) / part.centroids.std(0)


def match_nearest_centroids(first: Partition, second: Partition) -> np.ndarray:
    """Return, for each supervoxel of `first`, the nearest of `second` by standardised centroid."""
    return KDTree(standardise_centroids(second)).query(standardise_centroids(first))[1]


def align_modes(first: np.ndarray, second: np.ndarray, partners: np.ndarray) -> np.ndarray:
    """Reorder and flip the signs of the modes `second` to match the modes `first`.

    The graphs have different nodes, so modes are correlated through `partners`, which holds a node of `second` for each
    node of `first`. The Hungarian method then maximises the sum of absolute correlations.
    """
    correlations = np.corrcoef(first.T, second[partners].T)[: first.shape[1], first.shape[1] :]
    rows, columns = linear_sum_assignment(np.abs(correlations), maximize=True)
    return second[:, columns] * np.where(correlations[rows, columns] < 0, -1, 1)
