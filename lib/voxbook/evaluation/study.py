"""Comparing variants of the method on the same seeded cases. Needs the `book` extra."""

import time
import warnings
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import product
from typing import Any

import numpy as np
from scipy import stats

from voxbook.base.errors import InputError
from voxbook.base.extras import require_extra
from voxbook.evaluation.planted import Case
from voxbook.registration.api import register
from voxbook.registration.config import Method
from voxbook.registration.model_selection.stiffness import MaximumMarginalLikelihood
from voxbook.registration.result import RegistrationFailedWarning
from voxbook.variants import LCurve

with require_extra("book"):
    import pandas as pd

Options = Mapping[str, Any]
"""Keyword arguments of `register`."""

Cases = Mapping[tuple[str, int], Case]
"""By scenario and seed."""

_COARSE_FACTORS, _FINE_STEP = (0.25, 1.0, 4.0), 2.0  # multipliers of the automatic stiffness, in tuning


def measure_registration(case: Case, options: Options) -> dict[str, Any]:
    """Register `case`. Returns the displacement RMSE in mm, the CPU time in seconds and solver statistics."""
    start_time = time.process_time()
    with warnings.catch_warnings(action="ignore", category=RegistrationFailedWarning):  # the error shows a failure
        result = register(case.fixed, case.moving, **{"model": "bspline", **options})
    return {
        "seconds": time.process_time() - start_time,
        "error": case.compute_displacement_error(result.transform.to_sitk()),
        "iterations": result.iterations,
        "stiffness": result.stiffness,
        "jacobian": result.min_jacobian,
        "converged": result.converged,
    }


def compare_variants(variants: Mapping[Any, Options], cases: Cases) -> pd.DataFrame:
    """One row for each variant on each case."""
    measure_registration(
        next(iter(cases.values())), {"model": "rigid"}
    )  # warm-up, so that no variant's time includes loading kernels
    return pd.DataFrame(
        {"variant": name, "scenario": scenario, "seed": seed} | measure_registration(case, options)
        for name, options in variants.items()
        for (scenario, seed), case in cases.items()
    )


@dataclass(frozen=True)
class Ratio:
    """The geometric mean of paired ratios, and its 95% confidence interval."""

    value: float
    low: float
    high: float

    @classmethod
    def of(cls, numerators: Sequence[float], denominators: Sequence[float]) -> "Ratio":
        values = np.array([numerators, denominators], float)
        if not (np.isfinite(values) & (values > 0)).all():
            raise InputError(f"numerators and denominators must be positive and finite, got {values.tolist()}")
        logs = np.log(values[0] / values[1])
        half_width = stats.t.ppf(0.975, len(logs) - 1) * stats.sem(logs) if len(logs) > 1 else np.inf
        return cls(*np.exp(logs.mean() + np.array([0, -half_width, half_width])).tolist())

    def __str__(self) -> str:
        return f"{self.value:.2f}× ({self.low:.2f} to {self.high:.2f})"


def ratio(
    runs: pd.DataFrame, variant: Hashable, baseline: Hashable, scenarios: Sequence[str] = (), column: str = "error"
) -> Ratio:
    """`variant` over `baseline` in `column`, paired by seed. Averages over `scenarios`, or all if it is empty."""
    selected = runs[runs.scenario.isin(scenarios)] if scenarios else runs
    paired = selected.pivot_table(index="seed", columns="variant", values=column, aggfunc=stats.gmean)
    return Ratio.of(paired[variant], paired[baseline])


def typical(runs: pd.DataFrame, variant: Hashable, scenarios: Sequence[str] = (), column: str = "error") -> float:
    """The geometric mean of `column` for `variant`, over `scenarios`, or all if it is empty."""
    selected = runs[runs.scenario.isin(scenarios)] if scenarios else runs
    return float(stats.gmean(selected[selected.variant == variant][column]))


def apply_stiffness_factor(options: Options, factor: float) -> Options:
    method = options.get("method", Method())
    assert isinstance(method.stiffness_rule, MaximumMarginalLikelihood | LCurve)
    return {**options, "method": replace(method, stiffness_rule=replace(method.stiffness_rule, factor=factor))}


def tune_variant(build: Callable[..., Options], axes: Mapping[str, Sequence[Any]], cases: Cases) -> pd.DataFrame:
    """Grid search: the geometric mean error of `build(**setting)` for each setting, in ascending order.

    A variant changes the noise level that the automatic stiffness estimates. Each setting is therefore evaluated with
    three stiffness factors, and the best one with two finer factors too.
    """
    rows: list[dict[str, Any]] = []

    def evaluate_setting(setting: dict[str, Any], factor: float) -> float:
        options = apply_stiffness_factor(build(**setting), factor)
        mean = float(stats.gmean([measure_registration(case, options)["error"] for case in cases.values()]))
        rows.append(setting | {"stiffness factor": factor, "error": mean})
        return mean

    settings = [dict(zip(axes, values, strict=True)) for values in product(*axes.values())]
    deformable = build(**settings[0]).get("model", "bspline") == "bspline"
    setting, factor = min(
        product(settings, _COARSE_FACTORS if deformable else [1.0]), key=lambda trial: evaluate_setting(*trial)
    )
    for step in (1 / _FINE_STEP, _FINE_STEP) if deformable else ():
        evaluate_setting(setting, factor * step)
    return pd.DataFrame(rows).sort_values("error", kind="stable", ignore_index=True)
