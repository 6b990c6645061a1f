"""Files that are too large or truncated, a full disk, and Ctrl-C."""

import gzip
import tracemalloc
from contextlib import contextmanager
from pathlib import Path

import nibabel
import numpy as np
import pytest
import SimpleITK as sitk
import torch

import voxbook
from voxbook import Grid, Image, InputError, load_image
from voxbook.base.atomic import stage_outputs

resource = pytest.importorskip("resource")


def write_oversized_header(path, side):
    """A file whose header declares a cube of float32 voxels, and which holds few."""
    if ".nii" in path.name:
        header = nibabel.Nifti1Header()
        header.set_data_shape((side,) * 3), header.set_data_offset(352)
        content = header.binaryblock + bytes(9000)
    elif path.suffix == ".mha":
        content = f"NDims = 3\nDimSize = {side} {side} {side}\nElementType = MET_FLOAT\nElementDataFile = LOCAL\n"
        content = content.encode() + bytes(9000)
    else:
        content = f"NRRD0004\ntype: float\ndimension: 3\nsizes: {side} {side} {side}\nendian: little\n"
        payload = gzip.compress(bytes(9000)) if path.stem == "gzip" else bytes(9000)
        content = f"{content}encoding: {path.stem}\n\n".encode() + payload
    path.write_bytes(gzip.compress(content) if path.suffix == ".gz" else content)
    return path


@pytest.mark.parametrize("name", ["a.nii", "a.nii.gz", "a.mha", "raw.nrrd", "gzip.nrrd"])
def test_oversized_header_allocates_no_memory(tmp_path, name):
    with pytest.raises(InputError, match="over the limit"):
        load_image(write_oversized_header(tmp_path / name, 1300))
    before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    tracemalloc.start()
    with pytest.raises(InputError, match=r"truncated|memory"):
        load_image(write_oversized_header(tmp_path / name, 1200))  # 7 GB
    assert tracemalloc.get_traced_memory()[1] < 10**8
    tracemalloc.stop()
    assert resource.getrusage(resource.RUSAGE_SELF).ru_maxrss < 1.5 * before


@pytest.mark.parametrize("kept_fraction", [0, 0.002, 0.3, 0.6, 0.97])
@pytest.mark.parametrize("name", ["nii", "nii.gz", "mgz", "mha", "z.mha", "nrrd", "z.nrrd", "tif", "z.tif", "png"])
def test_truncated_file_is_refused(tmp_path, rng, name, kept_fraction):
    path, array = tmp_path / f"a.{name}", rng.integers(0, 255, (90, 99) if name == "png" else (9, 40, 50), np.uint8)
    if name.startswith("z."):
        sitk.WriteImage(sitk.GetImageFromArray(array), path, useCompression=True)
    else:
        voxbook.save_image(array, path)
    np.testing.assert_array_equal(load_image(path).numpy(), array)
    path.write_bytes(path.read_bytes()[: int(kept_fraction * path.stat().st_size)])
    with pytest.raises(InputError, match="cannot read"):
        load_image(path)


def test_gzip_bit_flip_is_detected(tmp_path, rng):
    voxbook.save_image(rng.random((20, 40, 50)), path := tmp_path / "a.nii.gz")
    content = bytearray(path.read_bytes())
    content[len(content) // 2] ^= 4
    path.write_bytes(content)
    with pytest.raises(InputError, match="damaged"):
        load_image(path)


@contextmanager
def limit_file_size(size):
    """Makes writes fail beyond `size` bytes, as on a full disk."""
    soft, hard = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, hard))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, (soft, hard))


@pytest.mark.parametrize("fraction", [0.01, 0.5, 0.999])
@pytest.mark.parametrize("name", ["nii", "nii.gz", "mgz", "mha", "nrrd", "tif", "png", "h5", "tfm"])
def test_full_disk_keeps_the_earlier_file(tmp_path, rng, name, fraction):
    path, save, content = tmp_path / f"a.{name}", voxbook.save_image, rng.integers(0, 255, (200, 300), np.uint8)
    if name in ("h5", "tfm"):
        spline = sitk.BSplineTransformInitializer(sitk.GetImageFromArray(content), (9, 9))
        spline.SetParameters(rng.normal(size=288).tolist())
        sitk.WriteTransform(spline, path)
        save, content = voxbook.save_transform, voxbook.load_transform(path)
    save(content, path)
    earlier = path.read_bytes()
    with limit_file_size(int(fraction * len(earlier))), pytest.raises((InputError, OSError)):
        save(content, path)
    assert {file.name: file.read_bytes() for file in tmp_path.iterdir()} == {path.name: earlier}


@pytest.mark.parametrize(("error", "status"), [(KeyboardInterrupt, 130), (OSError(28, "No space left on device"), 2)])
def test_interrupted_write_keeps_previous_result(command, cases, tmp_path, monkeypatch, error, status):
    paths = [tmp_path / "a.nii", tmp_path / "b.nii"]
    for image, path in zip((cases["rotation"].fixed, cases["rotation"].moving), paths, strict=True):
        voxbook.save_image(Image(image.data[::2, ::2].to(torch.float32), Grid.of((128, 128))), path)
    assert command("register", *paths, "-o", tmp_path / "out", "--model", "rigid") == 0
    earlier = {file.name: file.read_bytes() for file in (tmp_path / "out").iterdir()}

    def raise_error(*_, **__):
        raise error

    monkeypatch.setattr("voxbook.visualization.report.save_report", raise_error)
    assert command("register", *paths[::-1], "-o", tmp_path / "out") == status
    assert {file.name: file.read_bytes() for file in (tmp_path / "out").iterdir()} == earlier


def test_interrupt_between_two_renames_does_not_mix_two_runs(tmp_path, monkeypatch):
    def rename_once(file, target):
        monkeypatch.undo()
        file.replace(target)
        raise KeyboardInterrupt

    for name in "abc":
        (tmp_path / name).write_text("old")
    with pytest.raises(KeyboardInterrupt), stage_outputs(tmp_path, tmp_path, "abc") as scratch:
        for name in "ab":
            (scratch / name).write_text("new")
        monkeypatch.setattr(Path, "replace", rename_once)
    assert {file.name: file.read_text() for file in tmp_path.iterdir()} == {"a": "new", "b": "new"}
