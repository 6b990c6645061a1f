"""The initial pose: the best of several rigid candidates, compared on the coarsest level.

A candidate is a rotation and a pair of points that it maps onto each other. Poses are homogeneous matrices, and are
ranked by `DescribedPair.similarity` after a short rigid solve from the best few.
"""

from collections.abc import Iterable
from itertools import product
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from voxbook.base.errors import InputError
from voxbook.geometry.grid import Grid, map_points
from voxbook.geometry.image import Image
from voxbook.geometry.transforms import AffineTransform, Transform
from voxbook.registration.descriptors.self_similarity import is_flat
from voxbook.registration.objectives.descriptor_distance import Descriptors
from voxbook.registration.objectives.similarity import DescribedPair
from voxbook.registration.optimizers.levenberg_marquardt import Solver
from voxbook.registration.optimizers.protocol import Problem, minimize
from voxbook.registration.pyramid.fixed import FixedLevel
from voxbook.registration.pyramid.levels import Level
from voxbook.registration.transform_models.linear import LinearModel

_ROTATION_STEP = np.radians(35)  # between candidates; the coarsest level recovers from about two thirds of this
_TRANSLATION_COUNT = 15  # about two coarse voxels apart
_NEARBY_REFINED_COUNT, _GLOBAL_REFINED_COUNT = 4, 8
_MAX_UNSCREENED_VOXELS, _SCREENED_COUNT = 12_000, 64  # below that size, the overhead per pose is most of its cost
_HEADER_ACCEPTANCE_FACTOR = 1.1  # without this margin over the headers' pose, symmetric anatomy could be rotated
_GLOBAL_ACCEPTANCE_FACTOR = 1.02  # enough to tell a new pose from the failed one found again

Candidate = tuple[tuple[np.ndarray, np.ndarray], np.ndarray]


class _ScoredPose(NamedTuple):
    pose: Tensor
    score: float


def search_nearby_poses(level: Level) -> Tensor:
    """Try small rotations, with the edge centroids aligned, as the headers give, or with the centres aligned."""
    anchors = [centroids := _compute_centroids(level)]
    for source, target in (centroids[0], centroids[0]), (level.grid.centre, level.moving.grid.centre):
        if all(np.linalg.norm(target - source - (b - a)) > level.grid.spacing.max() for a, b in anchors):
            anchors.append((source, target))
    header = _refine_pose(level, torch.eye(level.grid.dim + 1, dtype=torch.float64, device=level.device))
    refined = [header]
    poses = _build_poses(product(anchors, _sample_rotations(level.grid.dim)), level.device)
    for pose in _rank_poses(level, poses)[:_NEARBY_REFINED_COUNT]:
        refined.append(_refine_pose(level, pose))
        best = max(refined, key=lambda one: one.score)
        if sum(_is_same_pose(level, best.pose, other.pose) for other in refined) > 1:  # found from two starts
            break
    return best.pose if best.score > _HEADER_ACCEPTANCE_FACTOR * max(header.score, 0) else header.pose


def search_all_poses(level: Level, coarser: Level, failed: Tensor) -> Tensor | None:
    """Try every orientation, and every position of a slab. Returns None if no pose is better than `failed`.

    If `level` is large, the `coarser` one discards most candidates first.
    """
    (fixed, moving), dim = _compute_centroids(level), level.grid.dim
    anchors = [(fixed, moving + translation) for translation in _sample_translations(level.grid, level.moving.grid)]
    candidates = [
        *product([(fixed, moving)], _sample_octahedral_rotations(dim)),
        *product(anchors, _sample_rotations(dim)),
    ]
    poses = _build_poses(candidates, level.device)
    if level.grid.voxels > _MAX_UNSCREENED_VOXELS:
        poses = _rank_poses(coarser, poses)[:_SCREENED_COUNT]
    shortlist = _rank_poses(level, poses)[:_GLOBAL_REFINED_COUNT]
    best = max((_refine_pose(level, pose) for pose in shortlist), key=lambda one: one.score)
    return best.pose if best.score > _GLOBAL_ACCEPTANCE_FACTOR * max(_score_pose(level, failed), 0) else None


def fit_linear_transform(transform: Transform, grid: Grid, is_rigid: bool) -> Tensor:
    """The rigid or affine matrix nearest to `transform` over `grid`, by least squares."""
    if transform.dim != grid.dim:
        raise InputError(f"the initial transform is {transform.dim}D but the images are {grid.dim}D")
    matrix = transform.nearest_affine(grid).matrix
    left, singular_values, right = np.linalg.svd(matrix[:-1, :-1].numpy())
    if singular_values[-1] < 1e-6 * singular_values[0] or not singular_values[0]:
        raise InputError("the initial transform is singular")
    if not is_rigid:
        return matrix
    return AffineTransform.from_point_pair(
        grid.centre, matrix[:-1].numpy() @ np.append(grid.centre, 1), left @ right
    ).matrix


def _score_pose(level: Level, pose: Tensor, epsilon: float | None = None) -> float:
    return DescribedPair(level, AffineTransform(pose), epsilon).similarity


def _refine_pose(level: Level, pose: Tensor) -> _ScoredPose:
    model = level.fixed.get_cached(_build_rigid_model)
    term, tol, max_iterations = Descriptors().build_term(level, model, pose), 0.05 * level.grid.voxel, 12
    if term.has_structure:
        pose = minimize(Solver(), Problem(term, model, tol), pose, max_iterations).parameters
    return _ScoredPose(pose, _score_pose(level, pose))


def _build_rigid_model(fixed: FixedLevel) -> LinearModel:
    return LinearModel(fixed.grid, True, fixed.image.data.device)


def _build_poses(candidates: Iterable[Candidate], device: torch.device) -> list[Tensor]:
    return [AffineTransform.from_point_pair(*anchor, rotation).matrix.to(device) for anchor, rotation in candidates]


def _rank_poses(level: Level, poses: list[Tensor]) -> list[Tensor]:
    """From best to worst. All share the ε of the first, whose estimate costs as much as the rest of a score."""
    epsilon = level.estimate_moving_epsilon(*level.warp_by(AffineTransform(poses[0])))
    return sorted(poses, key=lambda pose: -_score_pose(level, pose, None if is_flat(epsilon) else epsilon))


def _is_same_pose(level: Level, first: Tensor, second: Tensor) -> bool:
    """Whether they differ by under a voxel at every corner of the grid."""
    distances = map_points(first - second, level.grid.lattice(2).points().to(first.device)).norm(dim=-1)
    return float(distances.max()) < level.grid.voxel


def _sample_translations(fixed: Grid, moving: Grid) -> list[np.ndarray]:
    """Translations along the shortest axis of the thinner field of view, over the extent of the other one."""
    slab, other = sorted((fixed, moving), key=lambda grid: grid.extent.min())
    axis = slab.direction[:, slab.extent.argmin()]
    half_extent = np.abs(axis @ other.direction) @ other.extent / 2
    return [distance * axis for distance in np.linspace(-half_extent, half_extent, _TRANSLATION_COUNT)]


def _sample_octahedral_rotations(dim: int) -> list[np.ndarray]:
    """`_sample_rotations` after each rotation that permutes the axes, as a header with swapped axes needs."""
    from scipy.spatial.transform import Rotation  # slow to import, and needed only after a failure

    group = Rotation.create_group("O").as_matrix() if dim == 3 else Rotation.create_group("C4").as_matrix()[1:, :2, :2]
    return [permutation.round() @ rotation for permutation, rotation in product(group, _sample_rotations(dim))]


def _sample_rotations(dim: int) -> list[np.ndarray]:
    """In 2D, half steps up to ±70°. In 3D, the identity and one step about each of an icosahedron's 12 axes."""
    if dim == 2:
        generators = [np.array([[0, -angle], [angle, 0]]) for angle in np.arange(-4, 5) * _ROTATION_STEP / 2]
    else:
        golden_ratio = (1 + 5**0.5) / 2
        axes = [np.roll([0, a, b * golden_ratio], shift) for a, b, shift in product((-1, 1), (-1, 1), range(3))]
        generators = [np.zeros((3, 3))]
        generators += [np.cross(np.eye(3), axis * _ROTATION_STEP / np.linalg.norm(axis)) for axis in axes]
    return list(torch.linalg.matrix_exp(torch.from_numpy(np.stack(generators))).numpy())


def _compute_centroids(level: Level) -> tuple[np.ndarray, np.ndarray]:
    pairs = (level.fixed.image, level.fixed.mask), (level.moving, level.moving_mask)
    return _compute_edge_centroid(*pairs[0]), _compute_edge_centroid(*pairs[1])


def _compute_edge_centroid(image: Image, mask: Tensor | None) -> np.ndarray:
    """The centroid of the gradient magnitude in mm, which does not depend on the intensities' sign and offset."""
    edges = torch.stack(torch.gradient(image.data)).norm(dim=0).double()
    edges = edges.clamp(max=3 * edges.mean())  # one contrast's brightest outline must not outweigh the rest
    edges = (edges if mask is None else edges * mask).cpu() + 1e-30
    return ((image.grid.points() * edges[..., None]).flatten(0, -2).sum(0) / edges.sum()).numpy()
