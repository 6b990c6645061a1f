"""Summing the descriptor distance over several pyramid levels at once."""

from collections.abc import Sequence

from voxbook.registration.objectives.data_term import Measure
from voxbook.registration.objectives.descriptor_distance import Descriptors


def multi_scale(weights: Sequence[float]) -> list[Measure]:
    """Measures that sum the descriptor cost over a level and those above it, with weights given coarsest first.

    The weights are those of each level's mean cost. Terms are normalized to a curvature of 1 in mm, which makes a level
    of twice the voxel size count four times more, so that is undone.
    """
    return [Descriptors(weight=weight / 4**above, coarser=above) for above, weight in enumerate(reversed(weights))]
