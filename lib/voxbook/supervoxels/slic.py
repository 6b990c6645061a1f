"""Simple linear iterative clustering (SLIC), in millimetres and within a mask.

Each voxel joins the centre that minimises `(distance / S)² + (intensity difference / compactness)²`, where S³ is the
mask's volume per supervoxel. The centres are iterated on a regular subsample, so only the last pass visits every voxel.
"""

import numpy as np
from numba import float32

from voxbook.base.jit import choose_thread_count, kernel, launch_kernel
from voxbook.supervoxels.tissue import Tissue

_ITERATIONS = 10
_SAMPLES_PER_SIDE = 5  # of a supervoxel, so that a centre is the mean of over 100 samples
_SEARCH_RADIUS = 1.3  # in units of S


def compute_slic_clusters(tissue: Tissue, count: int, compactness: float) -> np.ndarray:
    """Return each voxel's cluster as int32, or -1 outside the mask or the search radii. They may be disconnected."""
    side = (np.count_nonzero(tissue.mask) * tissue.grid.voxel**3 / count) ** (1 / 3)
    samples = tissue.thinned(side / _SAMPLES_PER_SIDE)
    samples = samples if np.count_nonzero(samples.mask) >= 8 * count else tissue
    positions = np.argwhere(samples.mask)
    features = np.column_stack([positions, samples.values[samples.mask]]).T.copy()
    centres = _initialise_centres(features, samples.grid.spacing[::-1] / side, count)
    for _ in range(_ITERATIONS):
        clusters = _assign_clusters(samples, centres, side, compactness)[samples.mask] + 1
        sizes, means = _compute_group_means(clusters, features, len(centres) + 1)
        # A seed across an edge has an intermediate intensity and gets no voxel, so reset it to its voxel's intensity.
        centres[:, 3] = samples.values[tuple(centres[:, :3].round().astype(int).T)]
        centres = np.where(sizes[1:, None] > 0, means[1:], centres)
    to_voxels = tissue.grid.to_index @ samples.grid.to_world
    centres[:, :3] = centres[:, :3] * to_voxels.diagonal()[2::-1] + to_voxels[2::-1, 3]
    return _assign_clusters(tissue, centres, side, compactness)


def _compute_group_means(groups: np.ndarray, features: np.ndarray, count: int) -> tuple[np.ndarray, np.ndarray]:
    sizes = np.bincount(groups, minlength=count)
    return sizes, np.stack([np.bincount(groups, row, count) for row in features], 1) / np.maximum(sizes, 1)[:, None]


def _initialise_centres(features: np.ndarray, cells_per_voxel: np.ndarray, count: int) -> np.ndarray:
    """Return the means of the `count` most populated cells of a lattice, refined until that many are nonempty."""
    while True:
        cells = (features[:3] * cells_per_voxel[:, None]).astype(int)
        sizes, means = _compute_group_means(np.ravel_multi_index(tuple(cells), cells.max(1) + 1), features, 0)
        if np.count_nonzero(sizes) >= min(count, features.shape[1]):
            return means[np.sort(np.argsort(-sizes, kind="stable")[: min(count, np.count_nonzero(sizes))])]
        cells_per_voxel = cells_per_voxel * 1.03


def _assign_clusters(tissue: Tissue, centres: np.ndarray, side: float, compactness: float) -> np.ndarray:
    clusters = np.empty(tissue.grid.shape, np.int32)
    scales = np.array([*tissue.grid.spacing[::-1] / side, 1 / compactness], np.float32)
    arguments = tissue.values, tissue.mask, centres.astype(np.float32), scales, clusters
    launch_kernel(_assign_slices, choose_thread_count(clusters.size), *arguments)
    return clusters


@kernel
def _assign_slices(
    worker: int,
    workers: int,
    values: np.ndarray,
    mask: np.ndarray,
    centres: np.ndarray,
    scales: np.ndarray,
    out: np.ndarray,
) -> None:
    """Assign slice by slice, so that `min_costs` stays in cache. A centre is `(z, y, x, intensity)` in voxels."""
    depth, height, width = values.shape
    min_costs = np.empty((height, width), np.float32)
    radius_y, radius_x = max(_SEARCH_RADIUS / scales[1], 1.0), max(_SEARCH_RADIUS / scales[2], 1.0)
    for z in range(worker, depth, workers):
        for y in range(height):
            for x in range(width):
                min_costs[y, x], out[z, y, x] = float32(1e30) if mask[z, y, x] else float32(-1), -1
        for index in range(len(centres)):
            centre_z, centre_y, centre_x, intensity = centres[index]
            dz = (float32(z) - centre_z) * scales[0]
            if abs(dz) > max(_SEARCH_RADIUS, scales[0]):
                continue
            left, right = max(0, int(centre_x - radius_x + 1)), min(width, int(centre_x + radius_x) + 1)
            x_offset, x_scale, value_scale = float32(left) - centre_x, scales[2], scales[3]
            for y in range(max(0, int(centre_y - radius_y + 1)), min(height, int(centre_y + radius_y) + 1)):
                base = dz**2 + ((float32(y) - centre_y) * scales[1]) ** 2
                row, costs, labels = values[z, y, left:right], min_costs[y, left:right], out[z, y, left:right]
                for x in range(right - left):
                    cost = base + ((float32(x) + x_offset) * x_scale) ** 2 + ((row[x] - intensity) * value_scale) ** 2
                    labels[x] = index if cost < costs[x] else labels[x]
                    costs[x] = min(cost, costs[x])
