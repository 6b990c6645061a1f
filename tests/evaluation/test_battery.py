"""The book runs the battery itself. These tests check that its criteria can fail and that custom descriptors pass."""

from dataclasses import replace
from itertools import cycle
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
import torch

from outside_descriptors import edge_directions
from voxbook import AffineTransform
from voxbook.book.outcomes import Verdict
from voxbook.evaluation import battery as battery_module
from voxbook.evaluation.battery import (
    NOISE_CONDITIONS,
    Battery,
    build_accuracy_criteria,
    build_recovery_criterion,
    build_round_trip_criterion,
    create_rigid_perturbation,
)
from voxbook.evaluation.degenerate import build_degenerate_criteria, run_degenerate_pairs
from voxbook.evaluation.gate import require_criteria
from voxbook.evaluation.oracle import run_oracle
from voxbook.evaluation.stored import StoredTable
from voxbook.evaluation.study import Ratio, ratio


@pytest.fixture(scope="module")
def battery(fixtures):
    return Battery.of(fixtures)


def select_cases(battery, *keys):
    return replace(battery, cases={key: battery.cases[key] for key in keys})


def test_custom_descriptor_passes_battery_accuracy_criteria(battery):
    assert len(battery.cases) == 60
    conditions = cycle(reversed(NOISE_CONDITIONS))
    groups = dict.fromkeys(group for group, _ in battery.cases)
    sample = select_cases(battery, *zip(groups, conditions, strict=False))  # every group and every noise condition
    transforms = sample.register_cases(descriptor=edge_directions)
    require_criteria(build_accuracy_criteria(sample.compute_errors(transforms)))
    subset = select_cases(sample, *list(sample.cases)[::4])  # both images noisy
    require_criteria([build_recovery_criterion(subset.measure_recoveries(transforms, descriptor=edge_directions))])
    require_criteria(build_degenerate_criteria(run_degenerate_pairs(descriptor=edge_directions)))


def test_identity_transform_fails_every_other_case_class(battery):
    identities = dict.fromkeys(battery.cases, AffineTransform(torch.eye(3)))
    failed = [
        criterion.name
        for criterion in build_accuracy_criteria(battery.compute_errors(identities))
        if not criterion.passed
    ]
    assert {name.split()[1] for name in failed if "Worst" in name} == {
        "translation",
        "rotation",
        "free-form",
        "composite",
    }


def test_round_trip_and_recovery_criteria_can_fail(battery, monkeypatch):
    group = select_cases(battery, *list(battery.cases)[:4])
    shifted = {key: create_rigid_perturbation(case, 0, shift=0.5) for key, case in group.cases.items()}
    assert not build_round_trip_criterion(group.measure_round_trips(shifted)).passed
    exact = group.register_cases()
    monkeypatch.setattr(battery_module, "register", lambda *_, initial: SimpleNamespace(transform=initial))
    assert not group.measure_recoveries(exact).recovered.any()


def test_oracle_cache_is_current_and_keyed_by_images(battery, monkeypatch):
    key = "free-form medium", "both noisy"
    case, calls = battery.cases[key], []
    monkeypatch.setattr(battery_module, "run_oracle", lambda *images: calls.append(1) or run_oracle(*images))
    stored = dict(zip(battery.cases, battery.compute_oracle_errors(), strict=True))
    assert not calls
    (recomputed,) = replace(battery, cases={key: case.scale_intensities(2)}).compute_oracle_errors()
    assert calls and recomputed == pytest.approx(stored[key], rel=0.2)


def test_stored_table_round_trip(tmp_path):
    rows = pd.DataFrame({"variant": ['a "b" × ½', "c"], "error": [1.23456e-12, np.nan], "converged": [True, False]})
    StoredTable(rows, {"width": [0.5, 1]}, "a command").save(tmp_path / "table.json")
    table = StoredTable.load(tmp_path / "table.json")
    assert (table.key, table.command) == ({"width": [0.5, 1]}, "a command")
    pd.testing.assert_frame_equal(table.rows, rows, rtol=1e-3, atol=0)


def test_ratio_confidence_interval_has_nominal_coverage(rng):
    intervals = [Ratio.of(0.8 * np.exp(rng.normal(0, 0.2, 6)), np.ones(6)) for _ in range(400)]
    assert 0.92 < np.mean([interval.low < 0.8 < interval.high for interval in intervals]) < 0.98


def test_ratio_rejects_zero_measurement():
    with pytest.raises(ValueError, match="positive"):
        Ratio.of([0.0, 1.0], [1.0, 1.0])


def test_ratios_are_paired_by_seed():
    rows = [(name, "bend", seed, gain * 10**seed) for seed in range(3) for name, gain in {"old": 1, "new": 0.5}.items()]
    measured = ratio(pd.DataFrame(rows, columns=["variant", "scenario", "seed", "error"]), "new", "old")
    assert (measured.low, measured.high) == pytest.approx((0.5, 0.5))


@pytest.mark.parametrize(
    ("measured", "at_most", "expected"),
    [
        ((0.8, 0.7, 0.9), 0.9, "held"),
        ((0.95, 0.93, 0.97), 0.9, "did not hold"),
        ((1.5, 1.2, 1.9), 1, "did not hold"),
        ((0.8, 0.5, 1.3), 0.9, "no difference"),
        ((0.99, 0.985, 0.995), 1, "no difference"),
        ((1.0, 0.9, 1.1), 1.05, "held"),
    ],
)
def test_verdict_follows_ratio_and_interval(measured, at_most, expected):
    assert Verdict.of_ratio(Ratio(*measured), at_most) == expected
