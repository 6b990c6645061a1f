"""What goes wrong for users of registration tools, in 3D. `test_register` and `test_formats` hold the rest."""

import json

import numpy as np
import pytest
import torch
from scipy import ndimage

import voxbook
from voxbook import Grid, Image, register
from voxbook.evaluation.clinical import perturb_header
from voxbook.evaluation.failures import MAX_SUCCESS_ERROR, MIN_FAILURE_ERROR, run_trials
from voxbook.evaluation.phantom import create_head_phantom
from voxbook.evaluation.planted import Recipe, plant_deformation


@pytest.fixture(scope="module")
def head():
    return create_head_phantom(Grid.of((60, 76, 64), 3.0), seed=60)


def compute_max_distance(actual, truth, grid):
    points = grid.window(grid.size / 4, grid.size / 10, 6).points()
    return float((actual(points) - truth(points)).norm(dim=-1).max())


@pytest.mark.parametrize(("degrees", "shift"), [(5, 700), (90, 30), (180, 30), (130, 400)])
def test_any_rotation_and_translation_is_recovered(head, rng, degrees, shift):
    moving, motion = perturb_header(head[1], rng.standard_normal((2, 3)), degrees, shift)
    result = register(head[0], moving, "rigid")
    assert compute_max_distance(result.transform, motion, head[0].grid) < 0.5
    assert not result.failed


@pytest.mark.parametrize("first", [14, 36])
@pytest.mark.parametrize("slab_is_fixed", [True, False])
def test_slab_with_a_wrong_header_is_found(head, rng, first, slab_is_fixed):
    slab = Image(head[1].data[first : first + 14], head[1].grid.window((0, 0, first), 1, (64, 76, 14)))
    moved, motion = perturb_header(slab, rng.standard_normal((2, 3)), 8, 300)
    actual = (
        register(moved, head[0], "rigid").transform.inverse()
        if slab_is_fixed
        else register(head[0], moved, "rigid").transform
    )
    assert compute_max_distance(actual, motion, slab.grid) < 1


@pytest.mark.parametrize("padding", [-2048, -3024])
def test_ct_padding_is_ignored(head, padding):
    """The padding's circle is stationary and crops the head, while the head moves."""
    truth = voxbook.AffineTransform.from_point_pair(np.zeros(3), np.array([9.0, -12, 0]), np.eye(3))
    clean = [1100 * image.data.clamp(0, 1) - 1000 for image in (voxbook.resample(head[0], truth, head[0]), head[0])]
    outside = (head[0].grid.points() - torch.from_numpy(head[0].grid.centre))[..., :2].norm(dim=-1) > 75
    padded = register(*(Image(data.masked_fill(outside, padding).short(), head[0].grid) for data in clean))
    assert compute_max_distance(padded.transform, truth, head[0].grid) < 0.3


def test_sheared_header_is_registered_and_preserved(command, head, tmp_path):
    to_world = head[0].grid.to_world.copy()
    to_world[1, 2:] += 0.8, -24
    sheared = voxbook.resample(head[0], None, Grid(head[0].grid.shape, to_world), "cubic")
    moving, motion = perturb_header(head[1], np.eye(3)[:2], 10, 10)
    for name, image in ("a.nii", sheared), ("b.nii", moving):
        voxbook.save_image(image, tmp_path / name)
    assert command("register", tmp_path / "a.nii", tmp_path / "b.nii", "-o", tmp_path) == 0
    assert compute_max_distance(voxbook.load_transform(tmp_path / "transform.h5"), motion, head[0].grid) < 0.5
    assert voxbook.load_image(tmp_path / "warped.nii.gz").grid.matches(sheared.grid)


@pytest.mark.parametrize("kind", ["noise", "blobs", "upside down"])
def test_wrong_alignment_is_flagged_in_every_output(command, head, tmp_path, rng, capsys, kind):
    grid, start = head[0].grid, ["--model", "rigid" if kind == "noise" else "affine"]
    data = torch.from_numpy(rng.random(grid.shape)).float()
    if kind == "blobs":
        data = torch.nn.functional.interpolate(data[None, None, :9, :9, :9], grid.shape, mode="trilinear")[0, 0]
    elif kind == "upside down":
        data, start = head[1].data, ["--initial", tmp_path / "start.tfm"]
        voxbook.save_transform(perturb_header(head[1], np.eye(3)[:2], 180, 0)[1], start[1])
    voxbook.save_image(head[0], tmp_path / "a.nii"), voxbook.save_image(Image(data, grid), tmp_path / "b.nii")
    assert command("register", tmp_path / "a.nii", tmp_path / "b.nii", "-o", tmp_path, *start) == 1
    assert "voxbook: failed: the images do not match" in capsys.readouterr().err
    assert json.loads((tmp_path / "result.json").read_text())["failed"] is True
    assert "<strong>Failed:" in (tmp_path / "report.html").read_text(encoding="utf-8")
    assert voxbook.load_image(tmp_path / "warped.nii.gz").data.isfinite().all()


def test_brain_against_a_whole_head_is_not_flagged(head):
    t1, t2 = head
    brain = ndimage.binary_erosion(plant_deformation(t1, t2, Recipe(0)).head, iterations=3)
    moving, motion = perturb_header(Image(t2.data * torch.from_numpy(brain), t2.grid), np.eye(3)[:2], 10, 10)
    for mask, has_low_agreement in (None, False), (np.ones(t2.grid.shape), True):  # a mask disables the padding rule
        result = register(t1, moving, "rigid", moving_mask=mask)
        assert compute_max_distance(result.transform, motion, t1.grid) < 1
        assert (result.agreement < 0.25) == has_low_agreement and not result.failed


def test_failure_flag_sensitivity_and_specificity():
    runs = [(trial.error, trial.result.failed) for trial in run_trials("phantom slice", range(2000, 2072))]
    flagged, caught = (
        [failed for e, failed in runs if e < MAX_SUCCESS_ERROR],
        [failed for e, failed in runs if e > MIN_FAILURE_ERROR],
    )
    assert len(flagged) > 30 and np.mean(flagged) <= 0.02
    assert len(caught) > 12 and np.mean(caught) >= 0.95


def test_smaller_knot_spacing_recovers_finer_deformation(cases):
    case = cases["free-form"]
    coarse, fine = (register(case.fixed, case.moving, knot_spacing=spacing).transform for spacing in (128, 12))
    assert case.compute_displacement_error(fine.to_sitk()) < 0.5 < case.compute_displacement_error(coarse.to_sitk())
    with pytest.raises(voxbook.InputError, match="knot_spacing must be at least"):
        register(case.fixed, case.moving, knot_spacing=0.5)
