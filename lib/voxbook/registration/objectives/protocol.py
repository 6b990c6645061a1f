"""The interface of an objective, and the one that sums a list of measures."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

from torch import Tensor

from voxbook.base.errors import InputError
from voxbook.registration.objectives.data_term import DataTerms, Measure
from voxbook.registration.pyramid.levels import Level
from voxbook.registration.transform_models.protocol import TransformModel


class Objective(Protocol):
    """Says how the images are compared. The pipeline adds the model's regularizer."""

    def build_data_terms(self, level: Level, model: TransformModel, start: Tensor) -> DataTerms:
        """The terms for one level, normalized at the parameters `start`."""


@dataclass(frozen=True)
class MeasureSum:
    """The weighted mean of the `measures` that apply on a level of `pyramid`, which lists the coarsest level first."""

    measures: Sequence[Measure]
    pyramid: Sequence[Level]

    def build_data_terms(self, level: Level, model: TransformModel, start: Tensor) -> DataTerms:
        level_count, index, selected = len(self.pyramid), self.pyramid.index(level), []
        for measure in self.measures:
            source_index = index - measure.coarser
            is_enabled = measure.on is None or index in measure.on or index - level_count in measure.on
            if is_enabled and 0 <= source_index <= index:
                source, octaves = self.pyramid[source_index], level_count - 1 - source_index
                term = measure.build_term(source, model.with_grid(source.grid), start, octaves)
                selected.append((source_index, measure.weight, term))
        if not selected:
            raise InputError(f"none of the method's measures applies on level {index} of this pyramid of {level_count}")
        total_weight = sum(weight for _, weight, _ in selected)
        finest_first = sorted(selected, key=lambda entry: -entry[0])
        return DataTerms([(weight / total_weight, term) for _, weight, term in finest_first], model)
