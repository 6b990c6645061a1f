"""Connected components of clusters, and the merging of orphan components. Volumes are run-length encoded along x."""

from typing import NamedTuple

import numpy as np

from voxbook.base.jit import kernel
from voxbook.base.union_find import find_root


class ConnectedComponents(NamedTuple):
    """The 6-connected components of a volume of clusters. Each run outside the mask is isolated, with cluster -1.

    Attributes:
        run_lengths, run_components: Each run's voxel count and component, in raster order.
        clusters: Each component's cluster.
        sums: `(5, components)`: the sums of 1, x, y, z and the intensity over its voxels.
        adjacent_pairs: `(pairs, 2)` components that share a face, with duplicates.
    """

    run_lengths: np.ndarray
    run_components: np.ndarray
    clusters: np.ndarray
    sums: np.ndarray
    adjacent_pairs: np.ndarray

    @classmethod
    def from_clusters(cls, clusters: np.ndarray, values: np.ndarray) -> "ConnectedComponents":
        is_run_start = np.ones(clusters.shape, bool)
        np.not_equal(clusters[..., 1:], clusters[..., :-1], out=is_run_start[..., 1:])
        starts = np.append(np.flatnonzero(is_run_start), clusters.size)
        run_clusters = clusters.ravel()[starts[:-1]]
        rows = np.searchsorted(starts, range(0, starts[-1] + 1, values.shape[2]))
        run_components, adjacent_pairs = _label_runs(starts, run_clusters, rows, *clusters.shape[1:])
        component_clusters = np.empty(run_components.max() + 1, np.int32)
        component_clusters[run_components] = run_clusters
        sums = _sum_components(starts, run_components, values)
        return cls(np.diff(starts), run_components, component_clusters, sums, adjacent_pairs)


@kernel
def _label_runs(
    starts: np.ndarray, run_clusters: np.ndarray, rows: np.ndarray, height: int, width: int
) -> tuple[np.ndarray, np.ndarray]:
    """Return each run's component, and the adjacent component pairs. `rows` holds each row's first run.

    Each row's runs are merged with those of the previous row and of the previous slice.
    """
    parent = np.arange(len(run_clusters), dtype=np.int32)
    pairs, count = np.empty((5 * len(run_clusters), 2), np.int32), 0
    for row in range(len(rows) - 1):
        for run in range(rows[row] + 1, rows[row + 1]):
            pairs[count, 0], pairs[count, 1] = run - 1, run
            count += min(run_clusters[run - 1], run_clusters[run]) >= 0
        for row_offset in (1 if row % height else 0, height if row >= height else 0):
            run, other = rows[row], rows[row - row_offset]
            while row_offset and run < rows[row + 1]:
                if min(run_clusters[run], run_clusters[other]) >= 0:
                    if run_clusters[run] == run_clusters[other]:
                        root, other_root = find_root(parent, run), find_root(parent, other)
                        parent[max(root, other_root)] = min(root, other_root)
                    else:
                        pairs[count, 0], pairs[count, 1], count = other, run, count + 1
                end_difference = starts[run + 1] - starts[other + 1] - row_offset * width
                run, other = run + (end_difference <= 0), other + (end_difference >= 0)
    label = 0
    for run in range(len(parent)):  # a parent precedes its children, so it is already numbered
        parent[run], label = (label, label + 1) if parent[run] == run else (parent[parent[run]], label)
    for pair in range(count):
        pairs[pair, 0], pairs[pair, 1] = parent[pairs[pair, 0]], parent[pairs[pair, 1]]
    return parent, pairs[:count]


@kernel
def _sum_components(starts: np.ndarray, run_components: np.ndarray, values: np.ndarray) -> np.ndarray:
    sums, run = np.zeros((5, run_components.max() + 1)), 0
    for z in range(values.shape[0]):
        for y in range(values.shape[1]):
            x = 0
            while x < values.shape[2]:
                component, length, intensity_sum = run_components[run], starts[run + 1] - starts[run], 0.0
                for column in range(x, x + length):
                    intensity_sum += values[z, y, column]
                sums[0, component] += length
                sums[1, component] += length * (x + (length - 1) / 2)
                sums[2, component] += length * y
                sums[3, component] += length * z
                sums[4, component] += intensity_sum
                run, x = run + 1, x + length
    return sums


@kernel
def merge_orphans(ids: np.ndarray, adjacent_pairs: np.ndarray, intensities: np.ndarray) -> None:
    """Give each component with id -1 the id of its labelled neighbour of nearest intensity, until none changes."""
    pending, count, min_difference = adjacent_pairs.copy(), len(adjacent_pairs), np.full(len(ids), np.inf)
    while count:
        new_ids, previous_count, count = ids.copy(), count, 0
        for pair in range(previous_count):
            a, b = pending[pair, 0], pending[pair, 1]
            if max(ids[a], ids[b]) < 0:
                pending[count, 0], pending[count, 1], count = a, b, count + 1
            elif min(ids[a], ids[b]) < 0:
                orphan, difference = a if ids[a] < 0 else b, abs(intensities[a] - intensities[b])
                if difference < min_difference[orphan]:
                    min_difference[orphan], new_ids[orphan] = difference, max(ids[a], ids[b])
        for component in range(len(ids)):
            ids[component] = new_ids[component]
        count *= count < previous_count


@kernel
def mark_neighbours(ids: np.ndarray, adjacent_pairs: np.ndarray, adjacent: np.ndarray) -> None:
    for pair in range(len(adjacent_pairs)):
        a, b = ids[adjacent_pairs[pair, 0]], ids[adjacent_pairs[pair, 1]]
        if a != b and min(a, b) >= 0:
            adjacent[a, b] = adjacent[b, a] = True
