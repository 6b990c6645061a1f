"""Execute the code examples in the manual."""

import os
import re
import shlex
import shutil
from pathlib import Path
from textwrap import dedent

import numpy as np
import pytest
import SimpleITK as sitk
import torch

import voxbook
from voxbook.cli.main import main
from voxbook.evaluation.abdomen import create_planted_pair, load_abdomen
from voxbook.evaluation.fixtures import create_phantom_case
from voxbook.evaluation.planted import Recipe


@pytest.fixture
def read_code_blocks(fixtures, tmp_path, monkeypatch):
    """Create the examples' input files in a temporary working directory, and return a reader of a page's blocks."""
    monkeypatch.chdir(tmp_path)
    case = create_phantom_case(Recipe(seed=50, shift=9, bend=4, noise=0.02), voxbook.Grid.of((28, 36, 30), 6.0))
    labels = voxbook.Image(torch.from_numpy(case.head).byte(), case.fixed.grid)
    for name, image in {"t1": case.fixed, "t2": case.moving, "t1-labels": labels, "t2-lesions": labels}.items():
        voxbook.save_image(image, f"{name}.nii.gz")
    return lambda page: re.findall(r"```\w+\n(.*?)```", (fixtures.parent / page).read_text(encoding="utf-8"), re.S)


def test_python_examples(read_code_blocks):
    namespace = {}
    exec("\n".join(read_code_blocks("docs/python.md")), namespace)
    assert namespace["result"].converged
    assert namespace["stiffness"].grad != 0


def run_commands(code_blocks):
    """Run each line that starts with `voxbook`, and return the exit statuses."""
    command_lines = [shlex.split(line, comments=True) for block in code_blocks for line in block.splitlines()]
    return [main(argv[1:]) for argv in command_lines if argv[:1] == ["voxbook"]]


def test_command_examples(read_code_blocks):
    assert run_commands(read_code_blocks("docs/commands.md")) == [0, 0, 0]


def test_transform_and_export_examples(read_code_blocks):
    *commands, points, python = read_code_blocks("docs/transforms.md")
    Path("landmarks.csv").write_text("label,x,y,z\nnose,-90,-20,60\n")
    voxbook.save_image(voxbook.Series.of([voxbook.load_image("t2.nii.gz")] * 2), "bold.nii.gz")
    shutil.copy("t2.nii.gz", "flair.nii.gz")
    assert run_commands([*commands, points]) == [0] * 8
    exec(python, {})
    np.testing.assert_allclose(
        *(voxbook.load_points(path, "ras").positions for path in ("on-t2.csv", "on-t2.mrk.json")), 0, 1e-5
    )
    *commands, python = read_code_blocks("docs/other-tools.md")
    assert run_commands(commands) == [0] * 5
    namespace = {}
    exec(python, namespace)
    np.testing.assert_allclose(
        sitk.GetArrayFromImage(namespace["warped"]), namespace["result"].warped.numpy(), atol=1e-3
    )


def test_cohort_examples(read_code_blocks, tmp_path, monkeypatch):
    """A mock `sbatch` runs each job script locally, and Dask listens on the loopback interface."""
    _, bids, command, slurm = read_code_blocks("docs/cohorts.md")
    for session, contrasts in {
        "sub-01/ses-a": "acq-mprage_T1w acq-space_T2w FLAIR",
        "sub-01/ses-b": "run-1_T1w T2w",
        "sub-02": "T1w T2w",
    }.items():
        (directory := Path("bids", session, "anat")).mkdir(parents=True)
        for contrast in contrasts.split():
            source = "t1.nii.gz" if contrast.endswith("T1w") else "t2.nii.gz"
            shutil.copy(source, directory / f"{session.replace('/', '_')}_{contrast}.nii.gz")
    exec(bids, {})
    assert run_commands([command.replace("rigid", "rigid --workers 1")]) == [0]
    assert len(list(Path("registered").glob("sub-*/transform.h5"))) == 4
    for name, script in {
        "sbatch": 'cp "$1" job.sh\nbash job.sh >slurm.log 2>&1 &\necho "Submitted batch job $!"',
        "scancel": 'pkill -P "$1"',
    }.items():
        Path(name).write_text(f"#!/bin/sh\n{script}\n")
        Path(name).chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}{os.pathsep}{os.environ['PATH']}")
    shutil.rmtree("registered/sub-02_T2w")
    namespace = {}
    exec(
        slurm.replace('"ib0"', '"lo"').replace("jobs=10", "jobs=1").replace("=8,", "=1,"),
        namespace,
    )
    expected = [("ok", True)] * 3 + [("ok", False)]
    assert [(outcome.status, outcome.reused) for outcome in namespace["outcomes"]] == expected


def test_supervoxel_examples(read_code_blocks):
    pair, namespace = create_planted_pair(*load_abdomen(None), seed=503), {}
    organs = voxbook.Image(pair.moving_organ, pair.moving.grid)
    for name, image in {"later": pair.fixed, "earlier": pair.moving, "earlier-organs": organs}.items():
        voxbook.save_image(image, f"{name}.nii.gz")
    command, python = read_code_blocks("docs/supervoxels.md")
    assert run_commands([command]) == [0]
    exec(python, namespace)
    assert pair.compute_dice_percent(namespace["labels"]) > 85


def test_surface_examples(read_code_blocks):
    """Use smaller volumes and fewer training steps than the manual, to limit the test's duration."""
    commands, _, python = read_code_blocks("docs/surfaces.md")
    commands = commands.replace("-o scrolls", "-o scrolls --side 40").replace("small", "small --epochs 1")
    assert run_commands([commands]) == [0] * 6
    exec(python.replace("epochs=1", "epochs=1, steps=2"), namespace := {})
    assert namespace["result"].score == voxbook.surfaces.score("mask.tif", "scrolls/test_labels/12.tif").score


def test_network_examples(read_code_blocks):
    namespace = {}
    exec("\n".join(read_code_blocks("docs/networks.md")), namespace)
    assert namespace["converged"].all()
    assert all(parameter.grad != 0 for parameter in namespace["layer"].parameters())
    assert namespace["network"].weight.grad.abs().max() > 0


def test_custom_descriptor_examples(read_code_blocks, fixtures, tmp_path, monkeypatch):
    descriptor, _, prediction, chapter = map(dedent, read_code_blocks("docs/extending.md"))
    directory = tmp_path / "notebooks/registration"
    directory.mkdir(parents=True)
    shutil.copytree(fixtures, tmp_path / "fixtures")
    (directory / "mine.py").write_text(descriptor)
    (directory / "cards.toml").write_text("[predictions]\n" + prediction)
    monkeypatch.chdir(directory)
    monkeypatch.syspath_prepend(directory)
    namespace = {}
    exec(chapter.replace("seeds = None", "seeds = 2"), namespace)
    assert set(namespace["runs"].variant) == {"SSC", "mine"}


def test_metric_and_model_examples(read_code_blocks):
    metric, model, *_ = read_code_blocks("docs/developing.md")
    t1, shift = voxbook.load_image("t1.nii.gz"), np.array([4.0, -3, 2])
    voxbook.save_image(
        voxbook.Image(t1.data, t1.grid.window(shift / t1.grid.spacing, 1, t1.grid.size)), "t1-follow-up.nii.gz"
    )
    namespace = {}
    for block, expected in (metric, "rigid"), (model, "diffeomorphic"):
        exec(block, namespace)
        assert namespace["result"].model == expected
        assert (namespace["result"].displacement - torch.from_numpy(shift)).norm(dim=-1).mean() < 1
