"""The default matcher: coarse to fine, with each level's consistent matches initialising the next."""

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
from scipy.optimize import linear_sum_assignment
from scipy.spatial.distance import cdist

from voxbook.geometry.transforms import Transform
from voxbook.supervoxels.context_features import ContextFeatureSampler, compute_masked_ncc, refine_matches
from voxbook.supervoxels.fitting import fit_robust_transform
from voxbook.supervoxels.partitions import MIN_COUNT, Partition, compute_mean_pitch, partition

_SEARCH_RADIUS = 2.0  # pitches, around the position that the previous fit predicts
_MAX_ASSIGNMENT_COST = 0.8  # pitches²
_PSEUDO_COUNT_FRACTION = 0.05  # pseudo-count of outliers, as a fraction, which penalises a small overlap
_INTENSITY_SCALE = 0.25  # the intensity difference, as a fraction of the window, that costs as much as one pitch


class DirectedMatch(NamedTuple):
    """For each supervoxel of one scan, the index of its match in the other, and the fitted transform.

    Attributes:
        support: The fraction of supervoxels, of those mapped inside the other scan, whose most similar partner
            lies within one pitch of the mapped position.
    """

    matches: np.ndarray
    transform: Transform
    support: float


def build_partition_pyramid(part: Partition, levels: int, compactness: float) -> list[Partition]:
    """Return up to `levels` partitions, ending in `part`, each with a quarter of the next one's supervoxels."""
    tissue = part.tissue.thinned(part.pitch / 3)
    counts = [len(part) // 4**level for level in range(levels - 1, 0, -1)]
    return [*(partition(tissue, count, compactness) for count in counts if count >= MIN_COUNT), part]


def match_coarse_to_fine(
    first: Sequence[Partition], second: Sequence[Partition], samplers: Sequence[ContextFeatureSampler]
) -> DirectedMatch:
    """Match the last partition of `first` to that of `second`, given each scan's pyramid and feature sampler.

    On each level, and twice on the last, supervoxels are matched by their context features near the position that the
    previous fit predicts. Matches that are inverse-consistent to within one pitch are refined, and give the next fit.
    The result is independent of the opposite direction's, so the two can be compared.
    """
    levels, grid = list(zip(first[::-1], second[::-1], strict=False))[::-1], first[-1].tissue.grid
    transform: Transform | None = None
    for source, target in *levels, levels[-1]:
        pitch = compute_mean_pitch(source, target)
        linear = np.eye(3) if transform is None else transform.nearest_affine(grid).matrix[:3, :3].numpy()
        sample_target = partial(samplers[1].sample, pitch=pitch, linear=linear)
        features = samplers[0].sample(source.centroids, pitch, np.eye(3))
        scores = local_scores = compute_masked_ncc(features, sample_target(target.centroids))
        if transform is not None:
            distances = cdist(transform(source.centroids), target.centroids) / pitch
            local_scores = scores - np.maximum(distances - _SEARCH_RADIUS, 0)
        forward, backward = local_scores.argmax(1), local_scores.argmax(0)
        consistent = np.linalg.norm(source.centroids[backward[forward]] - source.centroids, axis=1) < pitch
        reference = features[0][consistent], features[1][consistent]
        refined = refine_matches(reference, sample_target, target.centroids[forward[consistent]], pitch)
        bspline_grid = grid if transform is not None and source is first[-1] else None
        transform = fit_robust_transform(source.centroids[consistent], refined, pitch, bspline_grid)
    assert transform is not None
    distances = cdist(transform(source.centroids), target.centroids) / pitch
    differences = cdist(*((part.means[:, None] - part.means.mean()) for part in (source, target))) / _INTENSITY_SCALE
    is_inlier = distances[np.arange(len(source)), scores.argmax(1)] < 1
    support = is_inlier.sum() / (np.sum(distances.min(1) < 1) + _PSEUDO_COUNT_FRACTION * len(source))
    return DirectedMatch(solve_assignment(distances**2 + differences**2), transform, float(support))


def solve_assignment(costs: np.ndarray) -> np.ndarray:
    """Return a column for each row: one to one where the cost is under `_MAX_ASSIGNMENT_COST`, else the cheapest."""
    matches, (rows, columns) = costs.argmin(1), linear_sum_assignment(np.minimum(costs, _MAX_ASSIGNMENT_COST))
    paired = costs[rows, columns] < _MAX_ASSIGNMENT_COST
    matches[rows[paired]] = columns[paired]
    return matches
