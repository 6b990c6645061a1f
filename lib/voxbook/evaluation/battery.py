"""The battery: 15 groups of planted warps, each under four noise conditions, and its acceptance criteria.

Pixels are 1 mm, so errors in mm and in pixels are equal. Needs the `book` extra.
"""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import SimpleITK as sitk
from scipy.stats import kendalltau

from voxbook.base.extras import require_extra
from voxbook.evaluation.fixtures import SLICE, load_recipes
from voxbook.evaluation.gate import MAX_ORACLE_RATIO, PER_CASE_TOLERANCE, Criterion
from voxbook.evaluation.metrics import compute_rms_norm
from voxbook.evaluation.oracle import DEFAULT_SETTINGS, run_oracle
from voxbook.evaluation.phantom import create_head_phantom
from voxbook.evaluation.planted import Case, plant_deformation
from voxbook.evaluation.stored import StoredTable
from voxbook.geometry.transforms import AffineTransform, CompositeTransform, Transform
from voxbook.registration.api import register

with require_extra("book"):
    import pandas as pd

_NOISE_LEVEL = 0.05  # relative to the 99th percentile, as in a low-quality clinical scan
NOISE_CONDITIONS = {
    "clean": (0.0, 0.0),
    "noisy T1": (_NOISE_LEVEL, 0.0),
    "noisy T2": (0.0, _NOISE_LEVEL),
    "both noisy": (_NOISE_LEVEL, _NOISE_LEVEL),
}
MAX_ERRORS = {"identity": 0.1, "translation": 0.5, "rotation": 1.0, "free-form": 1.5, "composite": 2.0}  # pixels
PERTURBATIONS = {"1 px": (0.0, 1.0), "5 px": (0.0, 5.0), "0.1 rad": (0.1, 0.0)}  # (angle in radians, shift in pixels)
MIN_RANK_CORRELATION = 0.7  # Kendall's τ, below which a group is listed as hard
_MAX_ROUND_TRIP_ERROR = 0.3  # pixels
_RECOVERY_RATIO, _RECOVERY_TOLERANCE, _MAX_UNRECOVERED_FRACTION = 1.1, 0.02, 0.05

Key = tuple[str, str]
"""A case's group and noise condition."""


def get_case_class(group: str) -> str:
    return group.split()[0].rstrip(",")


@dataclass(frozen=True, eq=False)
class Battery:
    """The cases, and the fixtures directory that defines them."""

    fixtures: Path
    cases: Mapping[Key, Case]

    @classmethod
    def of(cls, fixtures: Path, groups: Sequence[str] = ()) -> "Battery":
        """Build `groups`, or all groups if it is empty."""
        recipes = load_recipes(fixtures, "battery")
        cases: dict[Key, Case] = {}
        for group in groups or recipes:
            recipe = recipes[group]
            head = create_head_phantom(SLICE, recipe.seed)
            cases |= {
                (group, name): plant_deformation(*head, replace(recipe, noise=noise))
                for name, noise in NOISE_CONDITIONS.items()
            }
        return cls(fixtures, cases)

    def register_cases(self, **options: Any) -> dict[Key, Transform]:
        return {key: register(case.fixed, case.moving, **options).transform for key, case in self.cases.items()}

    def compute_errors(self, transforms: Mapping[Key, Transform]) -> pd.DataFrame:
        """Each case's displacement RMSE: `unregistered`, `ours` and the `oracle`'s."""
        rows = pd.DataFrame(
            {
                "class": get_case_class(group),
                "group": group,
                "noise": noise,
                "unregistered": case.compute_displacement_error(sitk.Transform(2, sitk.sitkIdentity)),
                "ours": case.compute_displacement_error(transforms[group, noise].to_sitk()),
            }
            for (group, noise), case in self.cases.items()
        )
        return rows.assign(oracle=self.compute_oracle_errors())

    def compare_variants(self, variants: Mapping[str, Mapping[str, Any]]) -> pd.DataFrame:
        """Each variant's mean and maximum error, and its maximum per-case ratio to the oracle's error."""
        rows = []
        for name, options in variants.items():
            errors = self.compute_errors(self.register_cases(**options))
            rows.append((name, errors.ours.mean(), errors.ours.max(), (errors.ours / errors.oracle).max()))
        return pd.DataFrame(
            rows, columns=["variant", "mean error (px)", "worst error (px)", "worst ratio to the oracle"]
        )

    def compute_oracle_errors(self) -> list[float]:
        """The oracle's error per case: cached if images, settings and SimpleITK version match, else recomputed."""
        table, cached = StoredTable.load(self._oracle_file), {}
        if table is not None and table.key == _build_oracle_key():
            cached = {(row.group, row.noise): row for row in table.rows.itertuples()}
        return [
            cached[key].error
            if key in cached
            and np.allclose((cached[key].fixed, cached[key].moving), _compute_fingerprint(case), rtol=1e-3)
            else case.compute_displacement_error(run_oracle(case.fixed, case.moving))
            for key, case in self.cases.items()
        ]

    def store_oracle(self, command: str) -> None:
        """Update the cached table of oracle errors."""
        errors = zip(self.cases.items(), self.compute_oracle_errors(), strict=True)
        rows = [(*key, *_compute_fingerprint(case), error) for (key, case), error in errors]
        table = pd.DataFrame(rows, columns=["group", "noise", "fixed", "moving", "error"])
        StoredTable(table, _build_oracle_key(), command).save(self._oracle_file)

    def measure_round_trips(self, transforms: Mapping[Key, Transform], **options: Any) -> pd.DataFrame:
        """Register T2 to T1 independently, and measure the RMS inverse-consistency error within the head mask.

        Uses the first and last group of each class, cycling through the noise conditions: ten cases in all.
        """
        groups = list(dict.fromkeys(group for group, _ in self.cases))
        by_class = [[group for group in groups if get_case_class(group) == name] for name in MAX_ERRORS]
        rows = []
        for index, group in enumerate(members[end] for members in by_class if members for end in (0, -1)):
            key = group, list(NOISE_CONDITIONS)[(index + 2) % len(NOISE_CONDITIONS)]  # the last group gets "both noisy"
            case = self.cases[key]
            backward = register(case.moving, case.fixed, **options).transform
            points = case.fixed.grid.points()[case.head]
            rows.append((*key, compute_rms_norm(backward(transforms[key](points)) - points)))
        return pd.DataFrame(rows, columns=["group", "noise", "error"])

    def measure_recoveries(self, transforms: Mapping[Key, Transform], **options: Any) -> pd.DataFrame:
        """Perturb each transform rigidly and register again from it, without the global search.

        Only the affine part initializes the solve, so the deformation is estimated again too.
        """
        rng, rows = np.random.default_rng(0), []
        for key, case in self.cases.items():
            before = case.compute_displacement_error(transforms[key].to_sitk())
            for name, (angle, shift) in PERTURBATIONS.items():
                perturbation = create_rigid_perturbation(
                    case, angle * rng.choice([-1, 1]), shift, heading=rng.uniform(0, 2 * np.pi)
                )
                result = register(
                    case.fixed, case.moving, initial=CompositeTransform([perturbation, transforms[key]]), **options
                )
                after = case.compute_displacement_error(result.transform.to_sitk())
                rows.append((*key, name, before, after, after <= _RECOVERY_RATIO * before + _RECOVERY_TOLERANCE))
        return pd.DataFrame(rows, columns=["group", "noise", "perturbation", "before", "after", "recovered"])

    @property
    def _oracle_file(self) -> Path:
        return self.fixtures / "tables" / "battery-oracle.json"


def create_rigid_perturbation(case: Case, angle: float, shift: float = 0.0, heading: float = 0.0) -> AffineTransform:
    """A 2D rotation by `angle` about the fixed image's centre, then `shift` mm along `heading`. Angles are radians."""
    rotation = np.array([[np.cos(angle), -np.sin(angle)], [np.sin(angle), np.cos(angle)]])
    centre = case.fixed.grid.centre
    return AffineTransform.from_point_pair(
        centre, centre + shift * np.array([np.cos(heading), np.sin(heading)]), rotation
    )


def _build_oracle_key() -> dict[str, Any]:
    return {"SimpleITK": sitk.__version__, "settings": str(asdict(DEFAULT_SETTINGS))}


def _compute_fingerprint(case: Case) -> list[float]:
    """A random projection of each image. Unlike a hash, it tolerates rounding differences between machines."""
    weights = np.random.default_rng(0).standard_normal(case.fixed.grid.shape)
    return [float(np.sum(weights * image.numpy())) for image in (case.fixed, case.moving)]


def build_accuracy_criteria(errors: pd.DataFrame) -> list[Criterion]:
    criteria = [Criterion("Cases whose error is not finite", int((~np.isfinite(errors.ours)).sum()), 0)]
    for name, rows in errors.groupby("class", sort=False):
        criteria.append(Criterion(f"Worst {name} RMSE (px)", rows.ours.max(), MAX_ERRORS[str(name)]))
        criteria.append(
            Criterion(
                f"Mean {name} RMSE (px)", rows.ours.mean(), MAX_ORACLE_RATIO * rows.oracle.mean() + PER_CASE_TOLERANCE
            )
        )
    return criteria


def build_round_trip_criterion(round_trips: pd.DataFrame) -> Criterion:
    return Criterion("Worst forward-backward RMSE (px)", round_trips.error.max(skipna=False), _MAX_ROUND_TRIP_ERROR)


def build_recovery_criterion(recoveries: pd.DataFrame) -> Criterion:
    return Criterion(
        "Fraction of perturbations not recovered from", 1 - recoveries.recovered.mean(), _MAX_UNRECOVERED_FRACTION
    )


def compute_noise_rank_correlation(errors: pd.DataFrame) -> pd.Series:
    """Per group, Kendall's τ between our ranking of the noise conditions and the oracle's."""
    groups = errors.groupby("group", sort=False)
    return pd.Series({group: kendalltau(rows.ours, rows.oracle).statistic for group, rows in groups})
