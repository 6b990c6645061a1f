import json

import numpy as np
import pytest
import SimpleITK as sitk

import voxbook
from voxbook import AffineTransform, Grid, Image, InputError, evaluate_transform

GRID = Grid.of((12, 30, 40), (0.5, 1.0, 3.0), (4, 5, 6))


def create_labels(shift=0):
    labels = np.zeros(GRID.shape, np.int16)
    labels[2:9, 4:14, 6 + shift : 22 + shift], labels[3:8, 18:27, 10 + shift : 18 + shift] = 7, 1035
    return Image(labels, GRID)


def create_translation(x):
    return AffineTransform(np.eye(4) + np.pad([[x]], ((0, 3), (3, 0))))


def test_dice_matches_simpleitk_and_hd95_is_the_shift():
    fixed, moving = create_labels(), create_labels(4)
    moving.data[0, 0, 0] = 3  # not in the fixed image
    before, after = (
        evaluate_transform(create_translation(x), fixed_labels=fixed, moving_labels=moving) for x in (0, 2)
    )
    overlap = sitk.LabelOverlapMeasuresImageFilter()
    overlap.Execute(fixed.to_sitk(), moving.to_sitk())
    assert before["metrics_per_label"] == {
        k: {"dice": pytest.approx(overlap.GetDiceCoefficient(k)), "hd95_mm": 2} for k in (7, 1035)
    }
    assert (before["dice"], before["tre_mm"]) == (pytest.approx((0.75 + 0.5) / 2), None)
    assert (after["dice"], after["hd95_mm"], after["sd_log_jacobian"]) == (1, 0, pytest.approx(0, abs=1e-6))


def test_label_mapped_out_of_view_has_zero_dice_and_no_distance():
    metrics = evaluate_transform(create_translation(500), fixed_labels=create_labels(), moving_labels=create_labels())
    assert (metrics["dice"], metrics["hd95_mm"]) == (0, None)


def test_jacobian_statistics_of_a_known_fold():
    x = GRID.points()[..., 0].numpy() - GRID.centre[0]
    field = sitk.GetImageFromArray(np.stack([0.1 * x**2, 0 * x, 0 * x], -1))
    field.CopyInformation(create_labels().to_sitk())
    metrics = evaluate_transform(sitk.DisplacementFieldTransform(field), like=create_labels())
    assert metrics["nonpositive_jacobian_fraction"] == np.mean(1 + 0.2 * x <= 0) > 0
    assert metrics["sd_log_jacobian"] == pytest.approx(np.log((1 + 0.2 * x).clip(0.01)).std(), rel=0.01)


def test_command_prints_json_for_labels_and_points(command, tmp_path, capsys):
    voxbook.save_transform(create_translation(2), tmp_path / "t.tfm")
    arguments = ["evaluate", tmp_path / "t.tfm"]
    for role, shift, rows in ("fixed", 0, "l,p,s\n0,0,0\n1,1,1"), ("moving", 4, "r,a,s\n-2,-3,4\n-3,-1,1"):
        voxbook.save_image(create_labels(shift), tmp_path / f"{role}.nii")
        (tmp_path / f"{role}.csv").write_text(rows)
        arguments += [f"--{role}-labels", tmp_path / f"{role}.nii", f"--{role}-points", tmp_path / f"{role}.csv"]
    assert command(*arguments, "--json") == 0
    metrics = json.loads(capsys.readouterr().out)
    assert (metrics["dice"], metrics["tre_mm"], list(metrics["metrics_per_label"])) == (1, 2.5, ["7", "1035"])
    assert command(*arguments) == 0 and "2.5 mm" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({}, "nothing to evaluate"),
        ({"fixed_labels": create_labels()}, "given together"),
        ({"fixed_points": np.zeros((2, 3)), "moving_points": np.zeros((1, 3))}, "2 fixed points but 1"),
        ({"fixed_points": np.zeros((2, 2)), "moving_points": np.zeros((2, 2))}, r"shape \(n, 3\)"),
        ({"fixed_labels": Image(create_labels().data / 2, GRID), "moving_labels": create_labels()}, "one integer"),
        ({"fixed_labels": Image(create_labels().data * 2, GRID), "moving_labels": create_labels()}, "but share 0"),
    ],
)
def test_invalid_input_is_refused(arguments, message):
    with pytest.raises(InputError, match=message):
        evaluate_transform(create_translation(0), **arguments)
