"""The book runs the gate itself. These tests check that it can fail and that its cached cases are current."""

from dataclasses import replace

import numpy as np
import pytest

from voxbook.evaluation.fixtures import create_phantom_case, load_recipes
from voxbook.evaluation.gate import build_criteria, require_criteria, run_trial


def test_cached_cases_match_recipes(fixtures, cases):
    for name, recipe in load_recipes(fixtures, "phantom").items():
        expected = create_phantom_case(recipe)
        np.testing.assert_allclose(cases[name].fixed.numpy(), expected.fixed.numpy(), atol=1e-3)
        np.testing.assert_allclose(cases[name].moving.numpy(), expected.moving.numpy(), atol=1e-3)
        np.testing.assert_allclose(cases[name].truth, expected.truth, atol=1e-3)


def test_identity_transform_or_missing_gradient_fails_gate(cases):
    trial = run_trial(cases["free-form"])
    require_criteria(build_criteria({"case": trial}))
    assert trial.oracle.displacement < trial.unregistered.displacement / 2
    criteria = build_criteria({"case": replace(trial, ours=trial.unregistered, min_gradient_norm=float("nan"))})
    assert not any(criterion.passed for criterion in criteria)
    with pytest.raises(AssertionError, match="Worst displacement RMSE"):
        require_criteria(criteria)
