"""Partition of a scan into connected supervoxels."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import torch
from scipy.spatial import KDTree

from voxbook.base.errors import InputError
from voxbook.geometry.grid import map_points
from voxbook.geometry.image import Image
from voxbook.supervoxels.connected_components import ConnectedComponents, mark_neighbours, merge_orphans
from voxbook.supervoxels.slic import compute_slic_clusters
from voxbook.supervoxels.tissue import Tissue

MIN_COUNT, MAX_COUNT = 50, 10_000  # supervoxels; all pairs are compared, so memory is quadratic
_MIN_MEAN_VOXELS = 20  # mean voxels per supervoxel


@dataclass(frozen=True, eq=False)
class Partition:
    """The 6-connected supervoxels of a scan.

    Attributes:
        ids: Each voxel's supervoxel index; -1 outside the mask, and in mask components adjacent to no supervoxel.
        centroids: `(count, 3)` in LPS mm.
        means: `(count,)` mean intensities, in [0, 1].
        neighbours: `(pairs, 2)` supervoxels that share a face, listed in both orders.
    """

    tissue: Tissue
    ids: np.ndarray
    centroids: np.ndarray
    means: np.ndarray
    neighbours: np.ndarray

    def __len__(self) -> int:
        return len(self.centroids)

    @cached_property
    def pitch(self) -> float:
        """The paper's κ: the mean distance between adjacent centroids, in mm."""
        if not len(self.neighbours):
            raise InputError("no two supervoxels are adjacent, since the mask is too fragmented: use a wider window")
        return float(np.linalg.norm(np.diff(self.centroids[self.neighbours], axis=1), axis=-1).mean())

    def at(self, points: np.ndarray) -> np.ndarray:
        """Return the supervoxel that contains each point `(..., 3)` or, if none does, that of the nearest centroid."""
        index = map_points(self.tissue.grid.to_index, torch.from_numpy(points))
        inside, result = self.tissue.grid.holds(index).numpy(), np.full(points.shape[:-1], -1)
        result[inside] = self.ids[tuple((index.numpy()[inside] + 0.5).astype(int).T[::-1])]
        result[result < 0] = KDTree(self.centroids).query(points[result < 0])[1]
        return result

    def tally(self, classes: np.ndarray, count: int) -> np.ndarray:
        """Return the `(supervoxels, count)` histograms of `classes`, a volume of integers in `[0, count)`."""
        inside = self.ids >= 0
        cells = self.ids[inside].astype(np.int64) * count + classes[inside]
        return np.bincount(cells, minlength=len(self) * count).reshape(-1, count)

    def majority(self, labels: np.ndarray) -> np.ndarray:
        """Return each supervoxel's most frequent value in the volume `labels`."""
        values = np.unique(labels)
        return values[self.tally(np.searchsorted(values, labels), len(values)).argmax(1)]

    def painted(self, values: np.ndarray, outside: float = 0) -> Image:
        """Return an image with `values[i]` in supervoxel `i`, and `outside` elsewhere."""
        return Image(torch.from_numpy(np.append(values, values.dtype.type(outside))[self.ids]), self.tissue.grid)


def compute_mean_pitch(first: Partition, second: Partition) -> float:
    return (first.pitch + second.pitch) / 2


def partition(
    tissue: Tissue, count: int = 2000, compactness: float = 0.2, prior: np.ndarray | None = None
) -> Partition:
    """Partition `tissue` into about `count` supervoxels, or fewer if they would average under 20 voxels.

    With `prior`, a boolean organ mask, the organ and its complement are partitioned separately, with counts
    proportional to their volumes.
    """
    if not MIN_COUNT <= count <= MAX_COUNT:
        raise InputError(f"count must be from {MIN_COUNT} to {MAX_COUNT:,}, got {count}")
    if not 0 < compactness < np.inf:
        raise InputError(f"compactness must be positive and finite, got {compactness}")
    voxel_count = int(np.count_nonzero(tissue.mask))
    count = min(count, voxel_count // _MIN_MEAN_VOXELS)
    if prior is None:
        return _enforce_connectivity(tissue, compute_slic_clusters(tissue, count, compactness), None)
    clusters = np.full(tissue.grid.shape, -1, np.int32)
    for region in tissue.mask & prior, tissue.mask & ~prior:
        if region.any():
            region_count = max(1, round(count * np.count_nonzero(region) / voxel_count))
            region_clusters = compute_slic_clusters(replace(tissue, mask=region), region_count, compactness)
            clusters = np.where(region_clusters < 0, clusters, region_clusters + (clusters.max() + 1))
    return _enforce_connectivity(tissue, clusters, prior)


def _enforce_connectivity(tissue: Tissue, clusters: np.ndarray, prior: np.ndarray | None) -> Partition:
    """Keep each cluster's largest component, and merge the others into similar neighbours, respecting `prior`."""
    cluster_count, unassigned = clusters.max() + 1, tissue.mask & (clusters < 0)
    clusters[unassigned] = cluster_count if prior is None else cluster_count + prior[unassigned]
    components = ConnectedComponents.from_clusters(clusters, tissue.values)
    sizes, mergeable_pairs = components.sums[0], components.adjacent_pairs
    largest = np.zeros(cluster_count + 3, np.int64)  # size << 31 | index, so that one maximum finds both
    np.maximum.at(largest, components.clusters, sizes.astype(np.int64) << 31 | np.arange(len(sizes)))
    kept, ids = largest[:cluster_count][largest[:cluster_count] > 0] & 2**31 - 1, np.full(len(sizes), -1, np.int32)
    ids[kept] = np.arange(len(kept))
    if prior is not None:
        in_prior = np.isin(components.clusters, clusters[prior])
        mergeable_pairs = mergeable_pairs[np.equal(*in_prior[mergeable_pairs.T])]
    merge_orphans(ids, mergeable_pairs, components.sums[4] / sizes)
    totals = np.stack([np.bincount(ids + 1, sums)[1:] for sums in components.sums], 1)
    means, adjacent = totals[:, 1:] / totals[:, :1], np.zeros((len(kept),) * 2, bool)
    mark_neighbours(ids, components.adjacent_pairs, adjacent)
    centroids = map_points(tissue.grid.to_world, torch.from_numpy(means[:, :3])).numpy()
    voxels = ids[components.run_components].repeat(components.run_lengths).reshape(clusters.shape)
    neighbours = np.stack(np.divmod(np.flatnonzero(adjacent), len(kept)), 1)
    return Partition(tissue, voxels, centroids, means[:, 3], neighbours)
