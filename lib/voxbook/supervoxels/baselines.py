"""The paper's two baselines. Each returns, for each supervoxel of `first`, the index of one of `second`."""

import numpy as np
from scipy.ndimage import uniform_filter
from scipy.spatial.distance import cdist

from voxbook.base.extras import require_extra
from voxbook.base.jit import kernel
from voxbook.supervoxels.context import MAX_OFFSET_MM, sample_ball
from voxbook.supervoxels.paper import compute_histograms
from voxbook.supervoxels.partitions import Partition, compute_mean_pitch

_Superpatches = tuple[np.ndarray, np.ndarray, np.ndarray]  # CSR: row pointers, members, and their offsets in pitches
_ITERATIONS, _SEARCH_RADIUS_COUNT = 6, 5
_BOX_SIZES, _FEATURE_COUNT = (3, 5, 7, 9), 600
_TRAINING_VOXELS, _VOTING_VOXELS = 8, 4  # per supervoxel


def match_by_superpatches(first: Partition, second: Partition, seed: int = 0) -> np.ndarray:
    """spm-I: PatchMatch on superpatches of intensity histograms.

    From a random initialisation, each iteration propagates the neighbours' matches, and then searches at random within
    a shrinking radius of the best match.
    """
    rng, pitch, nodes = np.random.default_rng(seed), compute_mean_pitch(first, second), np.arange(len(first))
    patches = _build_superpatches(first, pitch), _build_superpatches(second, pitch)
    distances, (node, neighbour) = cdist(compute_histograms(first), compute_histograms(second)), first.neighbours.T
    matches, costs = np.zeros(len(first), int), np.full(len(first), np.inf)

    def try_candidates(indices: np.ndarray, candidates: np.ndarray) -> None:
        _update_matches(indices, candidates, patches, distances, matches, costs)

    try_candidates(nodes, rng.integers(len(second), size=len(first)))
    for _ in range(_ITERATIONS):
        # Sequential chunks propagate a good match across many supervoxels in one iteration.
        for chunk in np.array_split(np.arange(len(node)), 20)[:: rng.choice([1, -1])]:
            step = first.centroids[node[chunk]] - first.centroids[neighbour[chunk]]
            try_candidates(node[chunk], second.at(second.centroids[matches[neighbour[chunk]]] + step))
        for radius in np.geomspace(np.ptp(second.centroids, axis=0).max(), pitch, _SEARCH_RADIUS_COUNT):
            try_candidates(nodes, second.at(second.centroids[matches] + sample_ball(rng, nodes.shape, radius)))
    return matches


def _build_superpatches(part: Partition, pitch: float) -> _Superpatches:
    centre, member = np.nonzero(cdist(part.centroids, part.centroids) <= 1.5 * pitch)
    offsets = (part.centroids[member] - part.centroids[centre]) / pitch
    return np.searchsorted(centre, np.arange(len(part) + 1)), member, offsets


@kernel
def _update_matches(
    nodes: np.ndarray,
    candidates: np.ndarray,
    patches: tuple[_Superpatches, ...],
    distances: np.ndarray,
    matches: np.ndarray,
    costs: np.ndarray,
) -> None:
    """Replace the match of each of `nodes` by its candidate where that has a lower cost.

    The cost is the mean histogram distance over pairs of members, weighted by the similarity and centrality of their
    offsets.
    """
    (starts, members, offsets), (other_starts, other_members, other_offsets) = patches
    for node, candidate in zip(nodes, candidates):  # noqa: B905 (numba has no strict)
        if candidate == matches[node] and costs[node] < 1e30:
            continue
        total, weights = 0.0, 0.0
        for i in range(starts[node], starts[node + 1]):
            for j in range(other_starts[candidate], other_starts[candidate + 1]):
                exponent = 0.0
                for axis in range(3):
                    a, b = offsets[i, axis], other_offsets[j, axis]
                    exponent += 4 * (a - b) ** 2 + (a * a + b * b) / 4.5  # Gaussian widths: half a pitch, √2 radii
                if exponent < 8:
                    total += np.exp(-exponent) * distances[members[i], other_members[j]]
                    weights += np.exp(-exponent)
        if total / weights < costs[node]:
            matches[node], costs[node] = candidate, total / weights


def match_by_forest(first: Partition, second: Partition, trees: int = 12, seed: int = 0) -> np.ndarray:
    """uvm-C: a random forest is trained on the voxels of `second`, and the voxels of `first` vote for its supervoxels.

    The trees regress the supervoxel centroids, since scikit-learn's classifier stores and scans all 2,000 classes at
    each node. Each leaf votes for the supervoxel of one of its training voxels.
    """
    with require_extra("book"):
        from sklearn.ensemble import RandomForestRegressor

    training_features, classes = _sample_voxel_features(second, _TRAINING_VOXELS, seed)
    query_features, voters = _sample_voxel_features(first, _VOTING_VOXELS, seed)
    forest = RandomForestRegressor(trees, max_features="sqrt", bootstrap=False, random_state=seed)
    votes = np.zeros((len(first), len(second)), int)
    for tree in forest.fit(training_features, second.centroids[classes]).estimators_:
        leaf_classes = np.zeros(tree.tree_.node_count, int)
        leaf_classes[tree.apply(training_features)] = classes
        np.add.at(votes, (voters, leaf_classes[tree.apply(query_features)]), 1)
    return votes.argmax(1)


def _sample_voxel_features(part: Partition, per_supervoxel: int, seed: int) -> tuple[np.ndarray, np.ndarray]:
    """Return box means at random offsets, or their differences, for random voxels, and those voxels' supervoxels."""
    rng, grid = np.random.default_rng(seed), part.tissue.grid
    offsets = sample_ball(rng, (2, _FEATURE_COUNT), MAX_OFFSET_MM)
    boxes = rng.integers(len(_BOX_SIZES), size=(2, _FEATURE_COUNT))
    subtracts, centred = rng.random(_FEATURE_COUNT) < 0.5, slice(len(_BOX_SIZES))
    offsets[0, centred], boxes[0, centred], subtracts[centred] = 0, np.arange(len(_BOX_SIZES)), False
    means = np.stack([uniform_filter(part.tissue.values, size) for size in _BOX_SIZES])
    voxels = np.sort(rng.choice(np.flatnonzero(part.ids >= 0), per_supervoxel * len(part)))
    steps, flat = (offsets @ grid.to_index[:3, :3].T)[..., ::-1].round().astype(np.int32), boxes.astype(np.int64)
    for axis, positions in enumerate(np.unravel_index(voxels, grid.shape)):
        flat = flat * grid.shape[axis] + (positions[:, None, None] + steps[..., axis]).clip(0, grid.shape[axis] - 1)
    minuend, subtrahend = np.moveaxis(means.ravel()[flat], 1, 0)
    return minuend - subtracts * subtrahend, part.ids.ravel()[voxels]
