import os
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import settings
from scipy.spatial.transform import Rotation

from reference_tools import MissingReferenceError
from voxbook import Grid
from voxbook.cli.main import main
from voxbook.evaluation.fixtures import create_phantom_case, load_gate_cases
from voxbook.evaluation.planted import Recipe
from voxbook.io.samples import find_sample_directory

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=25, database=None)
settings.load_profile("seeded")

if "PYTEST_XDIST_WORKER" in os.environ:  # the workers already fill the cores
    os.environ["OMP_NUM_THREADS"] = "1"
    torch.set_num_threads(1)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call():
    try:
        return (yield)
    except MissingReferenceError as error:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(str(error))


@pytest.fixture(scope="session")
def fixtures():
    return Path(__file__).parent.parent / "fixtures"


@pytest.fixture(scope="session")
def samples():
    return find_sample_directory() or pytest.skip("there is no sample data")


@pytest.fixture(scope="session")
def cases(fixtures):
    return load_gate_cases(fixtures)


@pytest.fixture(scope="session")
def oblique_case():
    """A deformed 3D head whose grid is oblique and anisotropic, with three different sizes."""
    direction = Rotation.from_euler("xyz", [12, -20, 31], degrees=True).as_matrix()
    grid = Grid.of((47, 90, 101), (2.2, 2.6, 3.9), (-70, 31, 12), direction)
    return create_phantom_case(Recipe(seed=21, degrees=9, shift=7, bend=6, bend_scale=24, noise=0.02), grid)


@pytest.fixture(scope="session")
def headers(samples):
    """Files with awkward headers, which the download does not include."""
    return samples / "headers" if (samples / "headers").exists() else pytest.skip("there are no header samples")


@pytest.fixture
def command():
    return lambda *arguments: main([str(argument) for argument in arguments])


@pytest.fixture
def rng():
    return np.random.default_rng(0)
