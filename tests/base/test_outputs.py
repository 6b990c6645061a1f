"""One writer per output, recovery after a kill, foreign files, and personal data in outputs."""

import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import SimpleITK as sitk

import voxbook
from voxbook import Grid, Image, InputError
from voxbook.base import atomic, memory
from voxbook.base.atomic import lock_directory, stage_file, write_text

WRITER = """
import os, pathlib, sys
from voxbook.base.atomic import lock_directory, stage_outputs
directory = pathlib.Path(sys.argv[1])
with lock_directory(directory), stage_outputs(directory, directory, "ab") as scratch:
    for name in "ab":
        (scratch / name).write_text("new")
    print("writing", flush=True)
    sys.stdin.readline()
    pathlib.Path.replace = lambda source, target: (os.replace(source, target), os._exit(1))
"""


def read_files(directory):
    return {path.name: path.read_bytes() for path in directory.iterdir()}


@pytest.fixture
def register(command, cases, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("Jane_Doe").mkdir()
    for name in "fixed", "moving":
        data = getattr(cases["rotation"], name).data[::3, ::3].float()
        voxbook.save_image(Image(data, Grid.of(data.shape)), f"Jane_Doe/Doe_{name}.nii")
    inputs = "Jane_Doe/Doe_fixed.nii", "Jane_Doe/Doe_moving.nii"
    return lambda *options, output="out": command("register", *inputs, "-o", output, "--model", "rigid", *options)


@pytest.mark.parametrize("is_committed", [False, True])
def test_concurrent_writer_is_refused_and_killed_writer_is_recovered(tmp_path, is_committed):
    for name in "ab":
        (tmp_path / name).write_text("old")
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", WRITER, tmp_path], **pipes) as writer:
        writer.stdout.readline()
        with pytest.raises(InputError, match="another process is writing"), lock_directory(tmp_path):
            pass
        assert len(list(tmp_path.glob(".writing-*/*"))) == 2
        writer.communicate(b"\n") if is_committed else writer.kill()
    with lock_directory(tmp_path):
        pass
    assert read_files(tmp_path) == dict.fromkeys("ab", b"new" if is_committed else b"old")


def test_file_is_synced_before_its_rename_and_the_directory_after(tmp_path, monkeypatch):
    events = []
    monkeypatch.setattr(atomic, "sync_path", lambda path: events.append((path.name, (tmp_path / "a").exists())))
    write_text(tmp_path / "a", "text")
    assert events == [("a", False), (tmp_path.name, True)]


def test_write_error_names_destination_path(tmp_path):
    with pytest.raises(OSError, match="No space") as caught, stage_file(tmp_path / "a.nii"):
        raise OSError(28, "No space left on device")
    assert caught.value.filename == str(tmp_path / "a.nii")


@pytest.mark.parametrize("name", ["report.html", "result.json", "transform.h5", "warped.nii.gz"])
def test_foreign_file_is_never_replaced(register, name, capsys):
    write_text(Path("out", name), '{"mine": 1}')
    assert register() == 2
    assert "not an earlier output" in capsys.readouterr().err
    assert read_files(Path("out")) == {name: b'{"mine": 1}'}


def test_foreign_report_survives_no_report_and_a_later_run(register):
    write_text("out/report.html", "mine")
    assert (register("--no-report"), register("--no-report"), register()) == (0, 0, 2)
    assert Path("out/report.html").read_text() == "mine"


def test_export_replaces_its_own_files_only(tmp_path):
    grid = Grid.of((4, 5, 6))
    for shift in 1, 2:
        voxbook.export_transform(sitk.TranslationTransform(3, (shift, 0, 0)), "ants", grid, grid, tmp_path)
    assert sitk.ReadTransform(tmp_path / "0GenericAffine.mat").TransformPoint((0, 0, 0)) == (2, 0, 0)
    sitk.WriteTransform(sitk.AffineTransform(3), tmp_path / "0GenericAffine.mat")
    with pytest.raises(InputError, match="not an earlier output"):
        voxbook.export_transform(sitk.TranslationTransform(3, (3, 0, 0)), "ants", grid, grid, tmp_path)


@pytest.mark.parametrize(
    ("name", "header"),
    [
        ("d.nhdr", "NRRD0004\ntype: uchar\ndimension: 2\nsizes: 4 4\nencoding: raw\ndata file: d.nii\n"),
        ("d.mhd", "NDims = 2\nDimSize = 4 4\nElementType = MET_UCHAR\nElementDataFile = d.nii\n"),
    ],
)
def test_detached_data_file_is_not_overwritten(command, tmp_path, name, header):
    (path := tmp_path / name).write_text(header)
    (tmp_path / "d.nii").write_bytes(bytes(range(16)))
    sitk.WriteTransform(sitk.AffineTransform(2), tmp_path / "t.tfm")
    statuses = [
        command("apply", path, "-t", tmp_path / "t.tfm", "--like", path, "-o", tmp_path / n) for n in ("d.nii", "e.nii")
    ]
    assert statuses == [2, 0] and (tmp_path / "d.nii").read_bytes() == bytes(range(16))


def test_outputs_hold_digests_instead_of_paths(register):
    assert register() == 0
    assert not any(b"Doe_" in content or b"_Doe" in content for content in read_files(Path("out")).values())
    assert json.loads(Path("out/result.json").read_text())["inputs"]["fixed"].startswith("sha256:")
    assert "holds image data" in Path("out/report.html").read_text(encoding="utf-8")


@pytest.mark.skipif(sys.platform != "linux", reason="other systems refuse such names")
def test_non_utf8_paths_are_supported(register, capfdbinary):
    directory = Path(os.fsdecode(b"M\xfcller"))
    assert (register(output=directory), capfdbinary.readouterr().out) == (0, b"M\xfcller/report.html\n")
    transform = voxbook.load_transform(directory / "transform.h5")
    voxbook.save_transform(transform, path := directory / os.fsdecode(b"\xe9.h5"))
    assert (voxbook.load_transform(path).matrix == transform.matrix).all()


def test_sigterm_cleans_up_and_keeps_the_earlier_result(register, monkeypatch):
    assert register() == 0
    earlier = read_files(Path("out"))
    monkeypatch.setattr(
        "voxbook.visualization.report.save_report", lambda *_, **__: signal.raise_signal(signal.SIGTERM)
    )
    assert register("--fill", "3") == 143
    assert read_files(Path("out")) == earlier


def test_oversized_pair_is_refused_from_headers(command, tmp_path, monkeypatch, capsys):
    header = "NDims = 3\nDimSize = 1290 1290 1290\nElementType = MET_UCHAR\nElementDataFile = absent.raw\n"
    (path := tmp_path / "a.mhd").write_text(header)
    monkeypatch.setattr(memory, "get_memory_limit", lambda: 24 * 10**9)
    assert command("register", path, path, "-o", tmp_path / "out") == 2
    assert "GB of memory, but the limit here is 24.0 GB" in capsys.readouterr().err
    assert not (tmp_path / "out").exists()
    with pytest.raises(InputError, match="GB of memory"):
        voxbook.resample(np.ones((5, 5, 5)), None, Grid.of((2000,) * 3))


def test_repeated_option_is_refused(register, command, capsys):
    assert register("--model", "affine") == 2
    assert command("surface", "predict", "a.tif", "--checkpoint", "a.pt", "--checkpoint", "b.pt", "-o", "b.tif") == 2
    assert capsys.readouterr().err.count("is given twice") == 2
