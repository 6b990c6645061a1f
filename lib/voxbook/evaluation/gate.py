"""The gate: on every case voxbook must be about as accurate as the oracle, and differentiable."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import SimpleITK as sitk
import torch

from voxbook.evaluation.oracle import run_oracle
from voxbook.evaluation.planted import Case
from voxbook.geometry.image import Image
from voxbook.registration.api import register

MAX_ORACLE_RATIO = 1.15
WORST_CASE_TOLERANCE = 1e-3
PER_CASE_TOLERANCE = 0.05  # pixels

_ERROR_LABELS = {"displacement": "displacement", "image": "warped-image", "clean_image": "clean-image"}


@dataclass(frozen=True)
class Score:
    """A transform on a case, and its RMS errors as `Case` defines them."""

    transform: sitk.Transform
    displacement: float
    image: float
    clean_image: float

    @classmethod
    def of(cls, case: Case, transform: sitk.Transform) -> "Score":
        image_errors = (case.compute_image_error(transform, clean) for clean in (False, True))
        return cls(transform, case.compute_displacement_error(transform), *image_errors)


@dataclass(frozen=True)
class Trial:
    """The scores of one case. `min_gradient_norm` is over both images, and NaN if either gradient is not finite."""

    ours: Score
    oracle: Score
    unregistered: Score
    min_gradient_norm: float


@dataclass(frozen=True)
class Criterion:
    """The assertion `value <= limit`, or `value >= limit` with `is_lower_bound`. NaN fails."""

    name: str
    value: float
    limit: float
    is_lower_bound: bool = False

    @classmethod
    def at_least(cls, name: str, value: float, limit: float) -> "Criterion":
        return cls(name, value, limit, is_lower_bound=True)

    @property
    def passed(self) -> bool:
        return bool(self.value >= self.limit if self.is_lower_bound else self.value <= self.limit)


def run_trial(case: Case, **options: Any) -> Trial:
    """Score voxbook (solved without gradients) and the oracle, and differentiate voxbook's warped image."""
    leaves = [image.data.clone().requires_grad_() for image in (case.fixed, case.moving)]
    result = register(Image(leaves[0], case.fixed.grid), Image(leaves[1], case.moving.grid), **options)
    norms = torch.stack(
        [gradient.norm() for gradient in torch.autograd.grad(result.warped.data.square().mean(), leaves)]
    )
    transforms = (
        register(case.fixed, case.moving, **options).transform.to_sitk(),
        run_oracle(case.fixed, case.moving),
        sitk.Transform(case.fixed.grid.dim, sitk.sitkIdentity),
    )
    ours, theirs, unregistered = (Score.of(case, transform) for transform in transforms)
    return Trial(ours, theirs, unregistered, float(norms.min()) if norms.isfinite().all() else torch.nan)


def build_criteria(trials: Mapping[str, Trial]) -> list[Criterion]:
    """Criteria on the maximum of each error, on each case's displacement error, and on the gradients."""
    criteria = []
    for attribute, label in _ERROR_LABELS.items():
        errors = torch.tensor([[getattr(score, attribute) for score in (t.ours, t.oracle)] for t in trials.values()])
        ours, theirs = errors.amax(0).tolist()
        criteria.append(Criterion(f"Worst {label} RMSE", ours, MAX_ORACLE_RATIO * theirs + WORST_CASE_TOLERANCE))
    for name, trial in trials.items():
        limit = MAX_ORACLE_RATIO * trial.oracle.displacement + PER_CASE_TOLERANCE
        criteria.append(Criterion(f"Displacement RMSE, {name}", trial.ours.displacement, limit))
    missing_gradient_count = sum(not trial.min_gradient_norm > 0 for trial in trials.values())
    return [*criteria, Criterion("Cases without a finite, non-zero gradient to both images", missing_gradient_count, 0)]


def require_criteria(criteria: Iterable[Criterion]) -> None:
    """Raise `AssertionError`, which fails the book's build, unless every criterion holds."""
    failed = [
        f"{criterion.name}: {criterion.value:.4g} "
        f"{'is below' if criterion.is_lower_bound else 'exceeds'} {criterion.limit:.4g}"
        for criterion in criteria
        if not criterion.passed
    ]
    if failed:
        raise AssertionError("; ".join(failed))
