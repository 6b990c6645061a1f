"""Choosing the stiffness at the corner of the L-curve."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from torch import Tensor

from voxbook.registration.model_selection.stiffness import ApproximateSolve
from voxbook.registration.objectives.data_term import DataTerms
from voxbook.registration.terms import Term


@dataclass(frozen=True)
class LCurve:
    """Solve at a sequence of stiffnesses, and take the corner of log bending energy against log data cost.

    With both axes scaled to [0, 1], the corner is the point furthest below the chord. Its stiffness is then multiplied
    by `factor`.

    Attributes:
        softest, stiffest: The minimum and the maximum stiffness. Those between are a factor of 2 apart.
        report: Called for each level with rows of (stiffness, data cost, bending energy), and the corner's index.
    """

    factor: float = 1.0
    softest: float = 2.0**-4
    stiffest: float = 64.0
    report: Callable[[tuple[np.ndarray, int]], None] | None = None

    def __call__(self, data: DataTerms, bending: Term, solve: ApproximateSolve, start: Tensor) -> tuple[float, Tensor]:
        solutions, costs = [start], []
        stiffnesses = 2.0 ** np.arange(np.log2(self.stiffest), np.log2(self.softest) - 0.5, -1)
        for stiffness in stiffnesses.tolist():
            solutions.append(solve(stiffness, solutions[-1]))
            costs.append([float(term.evaluate(solutions[-1]).cost) for term in (data.regularize(None), bending)])
        logs = np.log(np.maximum(costs, 1e-30))
        corner = int(((logs - logs.min(0)) / np.maximum(np.ptp(logs, axis=0), 1e-30)).sum(1).argmin())
        if self.report is not None:
            self.report((np.column_stack([stiffnesses, costs]), corner))
        return self.factor * float(stiffnesses[corner]), solutions[corner + 1]
