"""What a registration does: its settings, and the list of stages that follows from them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from math import inf

import torch

from voxbook.base.errors import InputError
from voxbook.geometry.grid import Grid
from voxbook.geometry.transforms import Transform
from voxbook.registration.differentiation.implicit import Adjoint, implicit
from voxbook.registration.initialization.static_regions import restore_static_regions
from voxbook.registration.model_selection.stiffness import MaximumMarginalLikelihood, StiffnessRule
from voxbook.registration.objectives.data_term import Measure
from voxbook.registration.objectives.descriptor_distance import Descriptors
from voxbook.registration.objectives.exact_correlation import ExactCorrelation
from voxbook.registration.objectives.local_correlation import LocalCorrelation
from voxbook.registration.objectives.protocol import MeasureSum, Objective
from voxbook.registration.optimizers.adam import Adam
from voxbook.registration.optimizers.levenberg_marquardt import Solver
from voxbook.registration.optimizers.protocol import Optimizer
from voxbook.registration.pyramid.levels import Level
from voxbook.registration.pyramid.preprocessing import Preparation
from voxbook.registration.pyramid.voxel_weights import Weighting, above_noise
from voxbook.registration.result import LevelRecord
from voxbook.registration.transform_models.bending import BendingEigenbasis
from voxbook.registration.transform_models.bspline import BSplineModel
from voxbook.registration.transform_models.diffeomorphic import DiffeomorphicModel
from voxbook.registration.transform_models.linear import LinearModel
from voxbook.registration.transform_models.protocol import ModelBuilder
from voxbook.registration.transform_models.smooth_field import SmoothFieldModel

DENSE_BYTES_PER_VOXEL = 150  # the peak of a dense stage, as measured
DENSE_ROOT_BYTES_PER_VOXEL = 5000  # an estimate for 3D with gradients, where autograd keeps 27 spline taps per voxel
_ADAM_ITERATION_SCALE = 2000  # gives 11 iterations on a 1 mm brain, and 21 on its next level
_ROOT_ITERATIONS = 2000  # two people's head slices need 200 to 500
_MAX_LEVEL_PIXELS = 5e6  # a B-spline then has over 60 pixels between knots, and a level takes under 1 GB
_SPAN_COUNT = 16  # knot spans across the longest side of the field of view: 14 mm for a head
_MIN_SPAN_VOXELS = 6  # by default; closer knots would have too few voxels between them


@dataclass(frozen=True)
class Stage:
    """One transform model, fitted on each of `levels` from coarse to fine, starting from the previous stage's result.

    Attributes:
        model: Builds the model on each level.
        objective: Builds the data terms on each level.
        is_approximate: Whether the result is only a start for the next stage, and need not reach the tolerance.
        stiffness: The regularizer's weight. By default it is `register`'s, or else estimated on each level.
        max_iterations: Per solve. By default it follows from the tolerance.
        edit_start: Maps the previous stage's transform to the one that this stage starts from.
    """

    model: ModelBuilder
    objective: Objective
    optimizer: Optimizer
    levels: Sequence[Level]
    is_approximate: bool = False
    stiffness: float | None = None
    max_iterations: int | None = None
    edit_start: Callable[[Transform], Transform] | None = None


@dataclass(frozen=True, kw_only=True)
class Method:
    """How to register. The defaults measured best; the alternatives exist to be compared with them.

    Attributes:
        prepare: Applied to each image first, such as `CorrectBias()`. It may also give weights for the voxels.
        smoothing: A further Gaussian blur of each level, in its voxels. By default it is chosen from the noise.
        dropped_levels: How many of the coarsest and of the finest levels to leave out.
        weighting: Computes the weight of each voxel of the fixed image.
        measures: The data terms, which are summed.
        stiffness_rule: Chooses the stiffness, unless `register` is given one.
        least_jacobian: A level is solved again, four times stiffer, until the spline's Jacobian determinant stays above
            this. The default leaves a margin, since the determinant is only sampled. `-inf` allows folds.
        voxel_dtype: The precision of voxel-level computation. By default float32, unless `tol` asks for more.
        solver: The optimizer of every stage.
        adjoint: Differentiates the solution.
        edit_stages: Maps the default list of `Stage` objects to the list to run, such as with another model.
    """

    prepare: Preparation | None = None
    smoothing: float | None = None
    dropped_levels: tuple[int, int] = (0, 0)
    weighting: Weighting = above_noise
    measures: Sequence[Measure] = (Descriptors(),)
    stiffness_rule: StiffnessRule = field(default_factory=MaximumMarginalLikelihood)
    least_jacobian: float = 0.1
    voxel_dtype: torch.dtype | None = None
    solver: Optimizer = field(default_factory=Solver)
    adjoint: Adjoint = implicit
    edit_stages: Callable[[list[Stage]], list[Stage]] = list


@dataclass(frozen=True, kw_only=True)
class Settings:
    """The arguments of `register` that the solve needs, with `tol` in mm RMS.

    `needs_root` is true if `tol` was given or gradients are required, and makes it apply to a dense field too.
    """

    model: str
    tol: float
    needs_root: bool = False
    stiffness: float | None = None
    knot_spacing: float | None = None
    method: Method = field(default_factory=Method)
    progress: Callable[[LevelRecord], None] | None = None


def build_stages(settings: Settings, pyramid: list[Level], domain: Grid) -> list[Stage]:
    """Rigid on the coarsest level, then rigid or affine, then for a deformable model a B-spline over the grid `domain`.

    On the coarsest level the difference between modalities resembles a change of scale, so if there are enough levels
    only the rigid stage uses it. The spline can correct the affine transform, which then needs no fine level.
    """
    method = settings.method
    pyramid = pyramid[: max(1, len(pyramid) - method.dropped_levels[1])]
    pyramid = pyramid[min(method.dropped_levels[0], len(pyramid) - 1) :]
    finer_levels, objective = _omit_coarsest_level(pyramid), MeasureSum(method.measures, pyramid)
    rigid, linear = (partial(LinearModel.build, is_rigid) for is_rigid in (True, settings.model == "rigid"))
    stages = [Stage(rigid, objective, method.solver, pyramid[:1], is_approximate=True)]
    if settings.model not in ("rigid", "affine"):
        spacing = _choose_knot_spacing(settings.knot_spacing, domain, pyramid[-1].grid.voxel)
        spline = partial(BSplineModel.build, BendingEigenbasis.build(domain, spacing, pyramid[0].device))
        stages.append(Stage(linear, objective, method.solver, finer_levels[:1]))
        stages.append(Stage(spline, objective, method.solver, finer_levels))
    else:
        stages.append(Stage(linear, objective, method.solver, finer_levels))
    return method.edit_stages(stages)


def build_dense_stages(settings: Settings, pyramid: list[Level]) -> list[Stage]:
    """One stage per level of `pyramid`: a dense field under the local correlation, by Adam with smoothed steps.

    Adam ends after a fixed number of steps, so with `needs_root` a last stage continues to a stationary point.
    """
    stages, levels, stiffness = [], _omit_coarsest_level(pyramid), settings.stiffness or 1.0
    for index, level in enumerate(levels):
        octaves = len(levels) - 1 - index
        model = partial(DiffeomorphicModel, level_factor=2.0**octaves)
        iterations = round(min(max(_ADAM_ITERATION_SCALE / level.grid.voxels ** (1 / 3), 10), 30))
        adam = Adam(iterations, first_step=0.85, last_step=0.2, smoothing=1.0)
        is_approximate = octaves > 0 or settings.needs_root
        stages.append(Stage(model, LocalCorrelation(), adam, [level], is_approximate, stiffness, iterations))
    if len(levels) > 1:  # earlier, the stiffer coarse levels would smooth the boundary of such a region away
        stages[-1] = replace(stages[-1], edit_start=partial(restore_static_regions, levels[-2], levels[0]))
    if settings.needs_root:
        root = Stage(
            SmoothFieldModel,
            ExactCorrelation(),
            Solver(),
            levels[-1:],
            stiffness=stiffness,
            max_iterations=_ROOT_ITERATIONS,
        )
        stages.append(root)
    return stages


def choose_max_voxel_count(grid: Grid, knot_spacing: float | None = None) -> float:
    """Of a pyramid level. Volumes are sampled on a subgrid instead, and a given `knot_spacing` may need every pixel."""
    return _MAX_LEVEL_PIXELS if grid.dim == 2 and knot_spacing is None else inf


def _omit_coarsest_level(pyramid: list[Level]) -> list[Level]:
    return pyramid[-max(2, len(pyramid) - 1) :]


def _choose_knot_spacing(requested: float | None, domain: Grid, voxel_size: float) -> float:
    if requested is None:
        return max(float(domain.extent.max()) / _SPAN_COUNT, _MIN_SPAN_VOXELS * voxel_size)
    if requested < (min_spacing := _MIN_SPAN_VOXELS * voxel_size / 2):
        raise InputError(f"knot_spacing must be at least {min_spacing:.3g} mm (3 voxels), got {requested:g} mm")
    return requested
