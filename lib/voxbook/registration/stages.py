"""Running a list of stages level by level. Nothing here depends on which model, metric or optimizer they use."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from math import log10

from torch import Tensor

from voxbook.geometry.transforms import Transform
from voxbook.registration.config import (
    Settings,
    Stage,
)
from voxbook.registration.model_selection.stiffness import INITIAL_STIFFNESS, MAX_STIFFNESS
from voxbook.registration.objectives.data_term import DataTerms
from voxbook.registration.optimizers.protocol import Problem, Solution, StopReason, minimize
from voxbook.registration.pyramid.levels import Level
from voxbook.registration.result import LevelRecord
from voxbook.registration.transform_models.protocol import TransformModel

_APPROXIMATE_TOL_VOXELS, _APPROXIMATE_ITERATIONS = 0.08, 15  # for a solve whose result only initializes the next
_ITERATIONS_PER_DIGIT = {2: 50, 3: 100}  # of a tolerance in voxels; 10 to 15 are usual, or 50 on a subgrid
_FOLDING_STIFFNESS_FACTOR = 4


@dataclass(frozen=True)
class Fit:
    """A solved level. `stiffness` is None for a model without a regularizer."""

    stage: Stage
    data: DataTerms
    solution: Solution
    stiffness: float | None
    record: LevelRecord

    @cached_property
    def transform(self) -> Transform:
        return self.data.model.to_transform(self.solution.parameters)


def run_stages(stages: Sequence[Stage], settings: Settings, transform: Transform) -> Iterator[Fit]:
    """Run each stage from coarse to fine, beginning at `transform`. A level is solved when its fit is requested."""
    for stage in stages:
        parameters, transform = None, transform if stage.edit_start is None else stage.edit_start(transform)
        for level in stage.levels:
            model = stage.model(level.grid, transform, level is stage.levels[-1])
            fit = _solve_level(settings, stage, level, model, model.upsample_parameters(parameters, transform))
            parameters = fit.solution.parameters
            if settings.progress is not None:
                settings.progress(fit.record)
            yield fit
        transform = fit.transform


def _solve_level(settings: Settings, stage: Stage, level: Level, model: TransformModel, start: Tensor) -> Fit:
    """Choose the stiffness, minimize, and repeat with a higher stiffness for as long as the result folds."""
    data, solutions = stage.objective.build_data_terms(level, model, start), list[Solution]()
    min_jacobian = settings.method.least_jacobian
    final_tol = settings.tol if level is stage.levels[-1] and not stage.is_approximate else None

    def run_solver(stiffness: float | None, parameters: Tensor, tol: float | None = None) -> Tensor:
        solution = _minimize_cost(stage, data, stiffness, parameters, tol)
        solutions.append(replace(solution, parameters=model.remove_folding(solution.parameters, min_jacobian)))
        return solutions[-1].evaluated

    def has_folding(solution: Solution) -> bool:
        return bool(solution.costs) and model.compute_min_jacobian(solution.parameters) < min_jacobian

    stiffness, warm_start = stage.stiffness, start
    if model.regularizer is not None and stiffness is None:
        stiffness = _scale_stiffness(settings.stiffness, level, stage.levels[-1])
        if settings.stiffness is None and data.main.has_structure:
            stiffness, warm_start = settings.method.stiffness_rule(data, model.regularizer, run_solver, start)
            data = data if final_tol is None else data.update_hessians(warm_start)
    run_solver(stiffness, warm_start, final_tol)
    while stiffness is not None and has_folding(solutions[-1]):
        if stiffness < MAX_STIFFNESS:
            stiffness *= _FOLDING_STIFFNESS_FACTOR
            approximate = run_solver(stiffness, start)
            if final_tol is not None and not has_folding(solutions[-1]):
                run_solver(stiffness, approximate, final_tol)
        else:
            solutions.append(Solution(start, start, StopReason.FOLDS))
    steps, last = tuple(cost for solution in solutions for cost in solution.costs[1:]), solutions[-1]
    spacing, costs = tuple(level.grid.spacing.tolist()), solutions[0].costs[:1] + steps
    record = LevelRecord(model.name, spacing, len(steps), last.stop, costs, last.step_length, stiffness)
    return Fit(stage, data, last, stiffness, record)


def _scale_stiffness(requested: float | None, level: Level, finest: Level) -> float:
    """The requested stiffness as the same physical penalty on a coarser level, but never below the initial one."""
    if requested is None or level is finest:
        return requested or INITIAL_STIFFNESS
    return max(requested * (finest.grid.voxel / level.grid.voxel) ** 4, INITIAL_STIFFNESS)


def _minimize_cost(
    stage: Stage, data: DataTerms, stiffness: float | None, start: Tensor, tol: float | None
) -> Solution:
    """Minimize `data terms + stiffness · regularizer` to `tol` mm RMS, or approximately if `tol` is None."""
    if not data.main.has_structure:
        return Solution(start, start, StopReason.NO_STRUCTURE)
    grid = data.model.grid
    if tol is None:
        tol, max_iterations = _APPROXIMATE_TOL_VOXELS * grid.voxel, _APPROXIMATE_ITERATIONS
    else:
        max_iterations = round(_ITERATIONS_PER_DIGIT[grid.dim] * max(1.0, log10(grid.voxel / tol)))
    return minimize(
        stage.optimizer,
        Problem(data.regularize(stiffness), data.model, tol),
        start,
        stage.max_iterations or max_iterations,
    )
