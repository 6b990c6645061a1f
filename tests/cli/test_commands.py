import json
import re
import shutil
import subprocess
import sys

import numpy as np
import pytest
import SimpleITK as sitk
import torch

import voxbook
from voxbook.cli.main import main


def run_command(*arguments):
    return main(list(map(str, arguments)))


def read_voxels(path):
    return sitk.GetArrayFromImage(sitk.ReadImage(path))


@pytest.fixture(scope="module")
def directory(oblique_case, tmp_path_factory):
    """Holds a pair and, in `out`, its registration."""
    directory = tmp_path_factory.mktemp("pair")
    voxbook.save_image(oblique_case.fixed, directory / "fixed.nii.gz")
    voxbook.save_image(oblique_case.moving, directory / "moving.mha")
    assert run_command("register", directory / "fixed.nii.gz", directory / "moving.mha", "-o", directory / "out") == 0
    return directory


@pytest.fixture(autouse=True)
def change_directory(directory, monkeypatch):
    monkeypatch.chdir(directory)


def test_register_outputs_match_simpleitk(directory, oblique_case):
    assert {path.name for path in (directory / "out").iterdir()} == {
        "transform.h5",
        "warped.nii.gz",
        "result.json",
        "report.html",
    }
    transform = sitk.ReadTransform("out/transform.h5")
    expected = sitk.GetArrayFromImage(
        sitk.Resample(sitk.ReadImage("moving.mha"), sitk.ReadImage("fixed.nii.gz"), transform)
    )
    assert np.abs(read_voxels("out/warped.nii.gz") - expected)[oblique_case.head].max() < 1e-4 * np.ptp(expected)
    assert oblique_case.compute_displacement_error(transform) < 1.2
    record = json.loads((directory / "out/result.json").read_text())
    assert (record["format"], record["converged"], record["levels"][-1]["stage"]) == (1, True, "bspline")


def test_report_is_offline_has_three_planes_and_escapes_names(directory, cases, tmp_path):
    page = (directory / "out/report.html").read_text(encoding="utf-8")
    assert all(f"{plane}: After" in page for plane in ("Axial", "Coronal", "Sagittal"))
    assert {source[:15] for source in re.findall(r'(?:src|href)="([^"]*)"', page)} == {"data:image/png;"}
    result = voxbook.register(cases["identity"].fixed, cases["identity"].moving, "rigid")
    voxbook.save_report(result, tmp_path / "report.html", "<script>a</script>")
    assert "<script>a" not in (tmp_path / "report.html").read_text(encoding="utf-8")


def test_options_reach_solver_and_stale_report_is_removed(directory, tmp_path, capsys):
    shutil.copytree("out", tmp_path, dirs_exist_ok=True)
    options = "--model", "Rigid", "--initial", "out/transform.h5", "--fixed-mask", "out/warped.nii.gz", "--no-report"
    assert run_command("register", "fixed.nii.gz", "moving.mha", "-o", tmp_path, *options) == 0
    assert sitk.ReadTransform(tmp_path / "transform.h5").GetName() == "AffineTransform"
    assert not (tmp_path / "report.html").exists()
    assert "rigid at" in capsys.readouterr().err


def test_apply_reproduces_warp_and_inverse_restores_labels(oblique_case, tmp_path):
    assert (
        run_command("apply", "moving.mha", "-t", "out/transform.h5", "--like", "fixed.nii.gz", "-o", tmp_path / "a.nii")
        == 0
    )
    np.testing.assert_allclose(read_voxels(tmp_path / "a.nii"), read_voxels("out/warped.nii.gz"), atol=1e-4)
    labels = torch.from_numpy(oblique_case.head * np.uint16(40_000))
    voxbook.save_image(voxbook.Image(labels, oblique_case.fixed.grid), tmp_path / "labels.nii")
    options = "-t", "out/transform.h5", "--labels", "-o"
    assert (
        run_command(
            "apply", tmp_path / "labels.nii", "--inverse", "--like", "moving.mha", *options, tmp_path / "inverse.nii"
        )
        == 0
    )
    assert (
        run_command("apply", tmp_path / "inverse.nii", "--like", "fixed.nii.gz", *options, tmp_path / "restored.nii")
        == 0
    )
    inverse, restored = read_voxels(tmp_path / "inverse.nii"), read_voxels(tmp_path / "restored.nii")
    assert (restored.dtype, set(np.unique(restored))) == (np.uint16, {0, 40_000})
    assert (restored != labels.numpy()).sum() < 0.1 * (inverse != labels.numpy()).sum()


def test_apply_chain_order(oblique_case, tmp_path):
    first = sitk.TranslationTransform(3, (9, 0, 0))
    second = sitk.Euler3DTransform(oblique_case.fixed.grid.centre.tolist(), 0, 0, 0.7)
    for name, transform in ("1.tfm", first), ("2.tfm", second):
        sitk.WriteTransform(transform, tmp_path / name)
    chain = "-t", tmp_path / "1.tfm", "-t", tmp_path / "2.tfm"
    assert run_command("apply", "moving.mha", *chain, "--like", "moving.mha", "-o", tmp_path / "a.nii") == 0
    expected = sitk.Resample(sitk.ReadImage("moving.mha"), sitk.CompositeTransform([second, first]))
    assert np.abs(read_voxels(tmp_path / "a.nii") - sitk.GetArrayFromImage(expected))[oblique_case.head].max() < 1e-4


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("register missing.nii moving.mha -o new", "missing.nii: no such file"),
        ("register out moving.mha -o new", "a directory"),
        ("register text.nii moving.mha -o new", "cannot read text.nii"),
        ("register text.mha moving.mha -o new", "cannot read text.mha"),
        ("register truncated.nii.gz moving.mha -o new", "cannot read truncated.nii.gz"),
        ("register fixed.nii.gz truncated.mha -o new", "cannot read truncated.mha"),
        ("register fixed.nii.gz slice.nii -o new", "fixed image is 3D but the moving image is 2D"),
        ("register fixed.nii.gz moving.mha --initial text.h5 -o new", "not an ITK transform"),
        ("register fixed.nii.gz moving.mha -o moving.mha", "moving.mha"),
        ("register fixed.nii.gz out/warped.nii.gz -o out", "would be overwritten"),
        ("apply moving.mha -t out/transform.h5 --like fixed.nii.gz -o moving.mha", "would be overwritten"),
        ("apply slice.nii -t out/transform.h5 --like fixed.nii.gz -o new.nii", "image is 2D"),
        ("apply moving.mha -t out/transform.h5 --like fixed.nii.gz -o new.doc", "must end in"),
        ("apply moving.mha -t out/transform.h5 --like fixed.nii.gz -o new.png", "new.png"),
        ("apply moving.mha -t out/transform.h5 --like fixed.nii.gz -o new.nii --labels --interpolation cubic", "blend"),
    ],
)
def test_invalid_input_prints_one_line_and_modifies_no_file(directory, capfd, command, message):
    for name in "text.nii", "text.mha", "text.h5":
        (directory / name).write_text("not an image")
    for name, source in ("truncated.nii.gz", "fixed.nii.gz"), ("truncated.mha", "moving.mha"):
        (directory / name).write_bytes((directory / source).read_bytes()[:50_000])
    voxbook.save_image(voxbook.Image(torch.rand(9, 9), voxbook.Grid.of((9, 9))), "slice.nii")
    before = {path: path.stat().st_mtime_ns for path in directory.rglob("*") if path.is_file()}
    assert run_command(*command.split()) == 2
    (line,) = capfd.readouterr().err.splitlines()
    assert message in line
    assert before == {path: path.stat().st_mtime_ns for path in directory.rglob("*") if path.is_file()}
    assert not (directory / "new").exists()


def test_blank_image_is_written_and_marked_failed(oblique_case, tmp_path, capsys):
    voxbook.save_image(voxbook.Image(oblique_case.moving.data * 0, oblique_case.moving.grid), tmp_path / "blank.nii")
    assert (
        run_command("register", "fixed.nii.gz", tmp_path / "blank.nii", "-o", tmp_path, "--initial", "out/transform.h5")
        == 1
    )
    stderr = capsys.readouterr().err
    assert "no structure" in stderr and "is constant. Check that it is the right file." in stderr
    assert json.loads((tmp_path / "result.json").read_text())["converged"] is False


def test_demo_recovers_planted_warp(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    assert run_command("demo") == 0
    stdout, stderr = capsys.readouterr()
    before, after = map(float, re.search(r"([\d.]+) mm RMS before, ([\d.]+) mm after", stderr).groups())
    assert after < 0.8 < 10 < before
    assert (tmp_path / stdout.strip()).is_file()


def test_help_does_not_import_numerical_libraries():
    code = "import sys, voxbook.cli.main; sys.exit(bool({'torch', 'numpy', 'SimpleITK'} & set(sys.modules)))"
    assert subprocess.call([sys.executable, "-c", code]) == 0


def test_apply_writes_rounded_png(tmp_path, rng):
    raster = rng.integers(0, 256, (9, 11), np.uint8)
    voxbook.save_image(raster, tmp_path / "a.png")
    sitk.WriteTransform(sitk.TranslationTransform(2, (0.3, 0)), tmp_path / "t.tfm")
    assert (
        run_command(
            "apply",
            tmp_path / "a.png",
            "-t",
            tmp_path / "t.tfm",
            "--like",
            tmp_path / "a.png",
            "-o",
            tmp_path / "b.png",
        )
        == 0
    )
    np.testing.assert_allclose(
        read_voxels(tmp_path / "b.png")[:, :-1], 0.7 * raster[:, :-1] + 0.3 * raster[:, 1:], atol=0.501
    )
