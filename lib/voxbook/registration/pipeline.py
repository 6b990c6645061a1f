"""The solve: search for an initial pose, choose the model on the coarse levels, and then solve the fine ones.

Every deformable model starts with a B-spline, whose descriptors have the widest capture range.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import islice
from math import inf

import numpy as np
import torch
from torch import Tensor

from voxbook.base.memory import check_memory
from voxbook.geometry.transforms import AffineTransform, CompositeTransform, Transform
from voxbook.registration.config import (
    DENSE_BYTES_PER_VOXEL,
    DENSE_ROOT_BYTES_PER_VOXEL,
    Settings,
    Stage,
    build_dense_stages,
    build_stages,
)
from voxbook.registration.initialization.search import fit_linear_transform, search_all_poses, search_nearby_poses
from voxbook.registration.model_selection.evidence import (
    MAX_EARLY_AGREEMENT,
    MIN_SIMILARITY,
    Evidence,
    compute_evidence,
    describe_similarities,
    find_reason_for_dense,
    find_reason_for_rigid,
    has_same_contrast,
    is_dense_trial_needed,
)
from voxbook.registration.model_selection.local_change import LocalChange, fit_local_change, has_local_motion
from voxbook.registration.objectives.similarity import DescribedPair
from voxbook.registration.optimizers.protocol import StopReason
from voxbook.registration.pyramid.levels import Level, PairPyramid
from voxbook.registration.quality_control.agreement import MIN_AGREEMENT, QualityMetrics, compute_quality_metrics
from voxbook.registration.stages import Fit, run_stages

_DENSE_MODELS = "auto", "diffeomorphic"
# The global search scores about 500 poses, which inflates the best score. Its result is accepted only above this
# multiple of the threshold.
_RESTART_ACCEPTANCE_FACTOR = 1.3
_MIN_RESTART_GAIN = 0.05  # in similarity; two people's abdomens gain 0.09 or more over being upside down
_MIN_REFINEMENT_GAIN = 0.02  # in similarity; ultrasound that is 5 mm off gains 0.025 or more, and 1 mm off under 0.012
_MIN_DENSE_AGREEMENT = 0.35  # a dense field brings even a brain that is upside down to 0.24


@dataclass
class Attempt:
    """A registration from one initial pose.

    Attributes:
        quality_level: The coarse level on which attempts and models are compared.
        pending: Solves the remaining, finer levels.
        local_change: A deformation that precedes the last fit's rigid transform.
    """

    fits: list[Fit]
    quality_level: Level
    pending: Iterator[Fit]
    selection_reason: str | None = None
    local_change: LocalChange | None = None

    @property
    def model(self) -> str:
        return self.fits[-1].record.stage if self.local_change is None else "bspline"

    @property
    def transform(self) -> Transform:
        last = self.fits[-1].transform
        return last if self.local_change is None else CompositeTransform([last, self.local_change.spline])

    @property
    def has_structure(self) -> bool:
        return self.fits[-1].solution.stop != StopReason.NO_STRUCTURE

    @cached_property
    def pair(self) -> DescribedPair:
        return DescribedPair(self.quality_level, self.transform)

    @cached_property
    def quality(self) -> QualityMetrics:
        return compute_quality_metrics(self.pair)

    @cached_property
    def evidence(self) -> Evidence:
        return compute_evidence(self.pair)

    @property
    def final_fits(self) -> list[Fit]:
        """The last fit of each stage that `transform` depends on, other than as a starting point."""
        fits: list[Fit] = []
        for fit in {id(fit.stage): fit for fit in self.fits}.values():
            fits = [kept for kept in fits if not (kept.stage.is_approximate and kept.record.stage == fit.record.stage)]
            fits = [*fits, fit] if fit.data.model.composes_initial else [fit]
        return fits

    def finish(self) -> "Attempt":
        fits = list(self.pending)
        return replace(self, fits=self.fits + fits) if fits else self


@torch.no_grad()
def solve_pair(pyramid: PairPyramid, settings: Settings, initial: Transform | None) -> Attempt:
    attempt = _start_from_best_pose(pyramid, settings, initial).finish()
    if settings.model not in _DENSE_MODELS or attempt.model == "diffeomorphic" or not attempt.has_structure:
        return attempt
    if settings.model == "diffeomorphic":
        attempt.selection_reason = "the descriptors do not confirm a dense field, so the B-spline is kept"
        return (_try_dense_field(pyramid, settings, attempt) or attempt).finish()
    rigid = _fit_rigid_alternative(pyramid, settings, attempt)
    is_trial_needed = is_dense_trial_needed(rigid.evidence, attempt.evidence) or (
        has_same_contrast(attempt.evidence) and has_local_motion(rigid.quality_level, rigid.transform)
    )
    if is_trial_needed and (dense := _try_dense_field(pyramid, settings, attempt)):
        return dense.finish()
    if reason := find_reason_for_rigid(rigid.evidence, attempt.evidence):
        return _solve_rigid(pyramid, replace(settings, model="rigid"), rigid, reason, initial)
    attempt.selection_reason = describe_similarities(rigid.evidence, attempt.evidence)
    return attempt


def _start_from_best_pose(pyramid: PairPyramid, settings: Settings, initial: Transform | None) -> Attempt:
    """Start from `initial`, or else from the best nearby pose. If the agreement is then low, search all orientations.

    High sharpness does not cancel the second search, since an oval scalp also fits itself sharply upside down.
    """
    grid = pyramid.fixed.scan.grid
    if initial is not None:
        return _start_from_pose(pyramid, settings, fit_linear_transform(initial, grid, settings.model == "rigid"))
    coarsest = pyramid.select_levels(np.eye(grid.dim))[0]
    first = _start_from_pose(pyramid, settings, start := search_nearby_poses(coarsest))
    threshold = _MIN_DENSE_AGREEMENT if first.model == "diffeomorphic" else MIN_AGREEMENT
    if first.quality.agreement >= threshold or not first.has_structure:
        return first
    if (restart := search_all_poses(coarsest, pyramid.coarsen_level(coarsest), start)) is None:
        return first
    second = _start_from_pose(pyramid, settings, restart)
    is_confirmed = second.quality.passes(_RESTART_ACCEPTANCE_FACTOR) or (
        second.model == "diffeomorphic" and second.pair.similarity > first.pair.similarity + _MIN_RESTART_GAIN
    )
    return second if is_confirmed and second.quality.agreement > first.quality.agreement else first


def _start_from_pose(pyramid: PairPyramid, settings: Settings, start: Tensor) -> Attempt:
    """Solve the coarse levels, with a dense field if the model allows one and the images clearly need it."""
    allows_dense = settings.model in _DENSE_MODELS
    first_settings = replace(settings, model="bspline", stiffness=None) if allows_dense else settings
    levels = pyramid.select_levels(start[:-1, :-1].cpu().numpy())
    stages, pose = build_stages(first_settings, levels, pyramid.fixed.scan.grid), start.to(levels[0].device)
    attempt = _start_stages([], stages, first_settings, AffineTransform(pose), levels[min(1, len(levels) - 1)])
    # The field keeps the B-spline's affine part, so an implicit gradient needs the B-spline solved on every level.
    if not allows_dense or settings.needs_root or not attempt.has_structure:
        return attempt
    if attempt.quality.agreement < MAX_EARLY_AGREEMENT:
        rigid = _fit_rigid_alternative(pyramid, settings, attempt)
        if is_dense_trial_needed(rigid.evidence, attempt.evidence):
            return _try_dense_field(pyramid, settings, attempt) or attempt
    return attempt


def _start_stages(
    earlier: list[Fit], stages: Sequence[Stage], settings: Settings, start: Transform, quality_level: Level
) -> Attempt:
    """Solve up to the last level that is no finer than `quality_level`, and at least the first."""
    voxel_counts = [level.grid.voxels for stage in stages for level in stage.levels]
    coarse_count = max((i for i, count in enumerate(voxel_counts, 1) if count <= quality_level.grid.voxels), default=1)
    pending = run_stages(stages, settings, start)
    return Attempt([*earlier, *islice(pending, coarse_count)], quality_level, pending)


def _try_dense_field(pyramid: PairPyramid, settings: Settings, spline: Attempt) -> Attempt | None:
    """Continue with a dense field. It must improve on `spline`, unless its stiffness is given."""
    pose = fit_linear_transform(spline.transform, pyramid.fixed.scan.grid, is_rigid=True)
    levels = pyramid.select_levels(pose[:-1, :-1].numpy(), max_anisotropy=inf)
    stages = build_dense_stages(settings, levels)
    dense = _start_stages(spline.fits, stages, settings, spline.transform, spline.quality_level)
    if settings.stiffness is None:
        dense.selection_reason = find_reason_for_dense(spline.evidence, dense.evidence)
        if dense.selection_reason is None:
            return None
    bytes_per_voxel = DENSE_ROOT_BYTES_PER_VOXEL if settings.needs_root else DENSE_BYTES_PER_VOXEL
    check_memory(bytes_per_voxel * levels[-1].grid.voxels, "a dense field, which the model bspline avoids,")
    return dense


def _fit_rigid_alternative(pyramid: PairPyramid, settings: Settings, attempt: Attempt) -> Attempt:
    """A rigid fit on the quality level alone, from the pose nearest to the deformable `attempt`."""
    level, grid = attempt.quality_level, pyramid.fixed.scan.grid
    pose = AffineTransform(fit_linear_transform(attempt.transform, grid, is_rigid=True).to(level.device))
    settings = replace(settings, model="rigid", progress=None)
    return _start_stages([], build_stages(settings, [level], grid)[:1], settings, pose, level)


def _solve_rigid(
    pyramid: PairPyramid, settings: Settings, coarse: Attempt, reason: str, initial: Transform | None
) -> Attempt:
    """Refine the rigid fit `coarse`, and within one contrast look for a local change of volume."""
    attempt = _start_from_pose(pyramid, settings, coarse.fits[-1].solution.parameters).finish()
    if attempt.quality.is_uninformative and attempt.pair.similarity < MIN_SIMILARITY:
        return _refine_initial_pose(pyramid, settings, initial, attempt.quality_level)
    finest = attempt.fits[-1].stage.levels[-1]
    if has_same_contrast(coarse.evidence) and (change := fit_local_change(finest, attempt.transform)):
        attempt = replace(attempt, local_change=change)
        reason = f"the motion is rigid apart from a local change of volume, of {change.score:.0f} standard deviations"
    attempt.selection_reason = reason
    return attempt


def _refine_initial_pose(
    pyramid: PairPyramid, settings: Settings, initial: Transform | None, quality_level: Level
) -> Attempt:
    """Refine the headers' or the `initial` pose on the finest level alone, if that clearly raises the similarity."""
    grid = pyramid.fixed.scan.grid
    pose = torch.eye(grid.dim + 1) if initial is None else fit_linear_transform(initial, grid, is_rigid=True)
    start, finest = AffineTransform(pose.to(quality_level.device)), pyramid.select_levels(pose[:-1, :-1].numpy())[-1]
    attempt = _start_stages([], build_stages(settings, [finest], grid)[1:], settings, start, quality_level)
    reason = "the coarse levels support no alignment, so the initial pose is"
    if attempt.pair.similarity >= DescribedPair(quality_level, start).similarity + _MIN_REFINEMENT_GAIN:
        return replace(attempt, selection_reason=f"{reason} only refined")
    (fit,) = attempt.fits
    kept = replace(fit, solution=replace(fit.solution, parameters=start.matrix))
    return replace(attempt, fits=[kept], selection_reason=f"{reason} kept")
