"""Training and prediction, from the competition's directory to a submission and to a whole scroll."""

import gzip
import io
import json
import os
import pickle
import shutil
import subprocess
import sys
import time
import zipfile
from dataclasses import asdict, replace
from datetime import timedelta

import numpy as np
import pytest
import tifffile
import torch
import zarr
from distributed import LocalCluster
from ome_zarr_models import open_ome_zarr

import voxbook
from reference_tools import export_weights, predict_with_monai
from voxbook import InputError
from voxbook.evaluation.scrolls import generate_scroll, save_scrolls
from voxbook.io.competition import read_entries
from voxbook.io.omezarr import ZarrVolume
from voxbook.surfaces import PLANS, Architecture, Predictor, clean, train
from voxbook.surfaces.checkpoints import load_checkpoint
from voxbook.surfaces.patches import PatchSampler, assign_stratified_folds
from voxbook.surfaces.training import create_scheduler
from voxbook.surfaces.volumes import Normalisation, as_confidence

TINY = replace(PLANS["small"], architecture=Architecture((8, 8), (1, 1)), patch=16, epochs=8, steps=40)
TINY = replace(TINY, precision="float32")
SHORT = replace(TINY, epochs=5, steps=5)
GLOO_ENVIRONMENT = {"GLOO_SOCKET_IFNAME": "lo"} if sys.platform == "linux" else {}


def build_train_arguments(data, output, plan):
    options = f"--plan small --widths 8 8 --depths 1 1 --patch 16 --epochs {plan.epochs} --steps {plan.steps}"
    return "surface", "train", data, "-o", output, *options.split(), "--precision", "float32", "--device", "cpu"


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    save_scrolls(directory := tmp_path_factory.mktemp("data"), 6, 2, 40, seed=700)
    return directory


@pytest.fixture(scope="module")
def run(data, tmp_path_factory):
    train(data, directory := tmp_path_factory.mktemp("run"), TINY, "cpu")
    return directory


@pytest.fixture(scope="module")
def short_run(data, tmp_path_factory):
    train(data, directory := tmp_path_factory.mktemp("short_run"), SHORT, "cpu")
    return directory


@pytest.fixture
def threaded_cluster():
    """A Dask cluster in this process, which saves a worker's import of torch."""
    thread_count = torch.get_num_threads()
    options = {"dashboard_address": None, "scheduler_kwargs": {"dashboard_address": "127.0.0.1:0"}, "memory_limit": 0}
    with LocalCluster(
        n_workers=1, threads_per_worker=1, processes=False, host="127.0.0.1", protocol="tcp://", **options
    ) as cluster:
        yield cluster
    torch.set_num_threads(thread_count)


def load_weights(path):
    return torch.load(path, weights_only=True)["weights"]


def test_training_reduces_loss_and_saves_best_epoch(run):
    best, last = (torch.load(run / name, weights_only=True)["history"] for name in ("best.pt", "last.pt"))
    assert last[-1]["loss"] < 0.9 * last[0]["loss"]
    assert best[-1]["dice"] == max(row["dice"] or 0 for row in last) > 0.45  # an all-sheet prediction gives 0.3


def test_killed_run_resumes_to_identical_weights(command, data, short_run, tmp_path):
    arguments = build_train_arguments(data, tmp_path, SHORT)
    environment = os.environ | {"OMP_NUM_THREADS": str(torch.get_num_threads())}
    with subprocess.Popen([sys.executable, "-m", "voxbook", *arguments], env=environment) as process:
        while not (tmp_path / "best.pt").exists() and process.poll() is None:
            time.sleep(0.01)
        process.kill()
    assert len(torch.load(tmp_path / "last.pt", weights_only=True)["history"]) < SHORT.epochs
    assert command(*arguments) == 0
    for name in "best.pt", "last.pt":
        torch.testing.assert_close(load_weights(tmp_path / name), load_weights(short_run / name), atol=0, rtol=0)
    assert (tmp_path / "history.csv").read_text() == (short_run / "history.csv").read_text()
    assert sorted(path.name for path in tmp_path.iterdir()) == ["best.pt", "curves.png", "history.csv", "last.pt"]


def test_training_resumes_across_memory_layouts_without_scheduler_state(data, short_run, tmp_path):
    with pytest.raises(ZeroDivisionError):
        train(data, tmp_path, SHORT, "cpu", on_epoch=lambda history: 1 / (4 - len(history)))
    saved = torch.load(tmp_path / "last.pt", weights_only=True)
    del saved["optimiser"]["param_groups"][0]["initial_lr"]  # absent from checkpoints of version 0.3
    for state in saved["optimiser"]["state"].values():
        state.update({name: moment.contiguous() for name, moment in state.items()})
    torch.save(saved, tmp_path / "last.pt")
    assert train(data, tmp_path, SHORT, "cpu") == load_checkpoint(short_run / "last.pt")[1]["history"]


def test_distributed_training_matches_single_process(data, tmp_path):
    torchrun = sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--rdzv-backend=c10d"
    loopback = "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"
    plan, environment = replace(TINY, epochs=1, steps=8), os.environ | GLOO_ENVIRONMENT
    arguments = build_train_arguments(data, tmp_path / "two", plan)
    printed = subprocess.check_output([*torchrun, *loopback, "-m", "voxbook", *arguments], env=environment, timeout=200)
    assert len(printed.splitlines()) == 1
    (expected,) = train(data, tmp_path / "one", plan, "cpu")
    actual = torch.load(tmp_path / "two/last.pt", weights_only=True)
    assert actual["history"][0] == pytest.approx(expected, abs=1e-3)
    torch.testing.assert_close(actual["weights"], load_weights(tmp_path / "one/last.pt"), atol=1e-3, rtol=0)


def test_different_run_is_not_overwritten(data, run, tmp_path):
    with pytest.raises(InputError, match="with different epochs"):
        train(data, run, replace(TINY, epochs=9), "cpu")
    shutil.copytree(data, other := tmp_path / "data")
    shutil.copy(other / "train_images/700.tif", other / "train_images/701.tif")
    with pytest.raises(InputError, match="with different data"):
        train(other, run, TINY, "cpu")
    shutil.copy(run / "best.pt", tmp_path)
    with pytest.raises(InputError, match="would be overwritten"):
        train(data, tmp_path, TINY, "cpu")


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda data: (data / "train.csv").unlink(), "train.csv: no such file"),
        (lambda data: (data / "train_labels/701.tif").unlink(), "701.tif: no such file"),
        (lambda data: tifffile.imwrite(data / "train_labels/701.tif", np.ones((9, 9, 9), "u1")), r"701.tif has \(40,"),
        (lambda data: tifffile.imwrite(data / "train_labels/701.tif", np.full((40,) * 3, 3)), "got 3"),
        (lambda data: (data / "train.csv").write_text("id,scroll_id\n../x,1\n"), "line 2: .* not a plain file name"),
        (lambda data: (data / "train.csv").write_text("id,scroll_id\n700,1\n700,1\n"), "listed twice"),
        (lambda data: (data / "train.csv").write_text("id,scroll_id\n1,1\n"), "no listed volume has its files"),
    ],
)
def test_invalid_data_directory_is_rejected_before_training(data, tmp_path, damage, message):
    damage(shutil.copytree(data, tmp_path / "data"))
    with pytest.raises(InputError, match=message):
        train(tmp_path / "data", tmp_path / "run", TINY)
    assert not (tmp_path / "run").exists()


def test_step_exceeding_memory_is_rejected(data, tmp_path):
    with pytest.raises(InputError, match=r"a step needs over \d+ GB"):
        train(data, tmp_path, replace(PLANS["full"], patch=512, batch=64))


def test_resume_ignores_missing_ids_and_csv_formatting(data, run, tmp_path):
    messages, rows = [], (data / "train.csv").read_text().replace(",", ".0;").replace("id.0", "id").upper().split()
    shutil.copytree(data, tmp_path / "data")
    (tmp_path / "data/train.csv").write_text("\n".join(["Volumes", "", rows[0], "999;1", *rows[:0:-1]]))
    train(tmp_path / "data", shutil.copytree(run, tmp_path / "run"), TINY, "cpu", messages.append)
    assert "skipping 1 of 7" in messages[0] and messages[-1] == "resuming after epoch 8"


def test_folds_are_stratified(rng):
    scrolls = rng.choice(list("abcdef"), 100, p=[0.4, 0.3, 0.2, 0.05, 0.03, 0.02])
    folds = assign_stratified_folds(scrolls, 3)
    for selected in (*(scrolls == name for name in "abcdef"), slice(None)):
        assert np.ptp(np.bincount(folds[selected], minlength=3)) <= 1


def test_patch_centres_follow_foreground_fraction_and_avoid_ignored_voxels(data, tmp_path, rng):
    label = np.full((40,) * 3, 2, np.uint8)
    label[8:32, 8:32, 8:32], label[20, 20, 8:32] = 0, 1
    tifffile.imwrite(tmp_path / "label.tif", label)
    entry = read_entries(data, "train")[0]._replace(label=tmp_path / "label.tif")
    patches = PatchSampler([entry], 16, "training")
    centres = np.array([patches.sample_patch(0, rng, 0.6)[1][0, 8, 8, 8] for _ in range(1000)])
    assert centres.max() == 1 and 0.55 < centres.mean() < 0.65
    assert (PatchSampler([entry], 48, "training").sample_patch(0, rng, 0.6)[1][0, 40:] == 2).all()


def test_learning_rate_follows_linear_warm_up_and_cosine_decay():
    optimiser = torch.optim.SGD([torch.zeros(1)])
    scheduler = create_scheduler(optimiser, PLANS["full"], 800, 0)
    decay = 1e-6 + (3e-4 - 1e-6) * (1 + np.cos(np.pi * np.arange(795) / 795)) / 2
    for expected in *np.arange(1, 6) * 6e-5, *decay:
        assert optimiser.param_groups[0]["lr"] == pytest.approx(expected, rel=1e-9)
        optimiser.step()
        scheduler.step()


def test_normalisation_ignores_outliers_and_zero_padding(rng):
    scan = rng.normal(100, 10, (40,) * 3)
    corrupted = np.pad(scan, 10)
    corrupted[20, 20, 20:40] = 1e6
    np.testing.assert_allclose(
        Normalisation.from_volume(corrupted)(scan), (scan.clip(74.2, 125.8) - 100) / 9.9, atol=0.05
    )


def test_sliding_window_matches_monai(run):
    network, volume = load_checkpoint(run / "best.pt")[0], generate_scroll(710, 48).scan
    cases = [(volume[:37, :24, :30], 0.5), (volume[:11, :16, :45], 0.25), (volume[:20, :13, :9], 0.7)]
    jobs = [(Normalisation.from_volume(scan)(scan), 16, 4, overlap) for scan, overlap in cases]
    references = predict_with_monai(asdict(TINY.architecture), export_weights(network), jobs)
    for (scan, overlap), (expected, _) in zip(cases, references, strict=True):
        assert expected.std() > 0.05
        for devices in ["cpu"], ["cpu"] * 3:
            actual = Predictor(network, 16, overlap, precision="float32", devices=devices)(scan)
            np.testing.assert_allclose(actual, expected, atol=1e-5, rtol=0)
    assert np.abs(Predictor(network, 16, overlap, precision="bfloat16")(scan) - actual).mean() < 0.01


def test_submission_contains_cleaned_predictions(command, data, run, tmp_path, capsys):
    predict = "surface", "predict", "--checkpoint", run / "best.pt", "-o"
    assert command(*predict, tmp_path / "submission.zip", data) == 0
    assert command(*predict, tmp_path / "p.tif", data / "test_images/707.tif") == 0
    with zipfile.ZipFile(tmp_path / "submission.zip") as archive:
        assert archive.namelist() == ["706.tif", "707.tif"]
        mask = tifffile.imread(io.BytesIO(archive.read("707.tif")))
    assert mask.dtype == np.uint8 and mask.max() == 1
    np.testing.assert_array_equal(mask, clean(tmp_path / "p.tif"))
    (shutil.copytree(data, tmp_path / "data") / "test_images/707.tif").unlink()
    original = (tmp_path / "submission.zip").read_bytes()
    assert command(*predict, tmp_path / "submission.zip", tmp_path / "data") == 2
    assert "707.tif: no such file" in capsys.readouterr().err and (tmp_path / "submission.zip").read_bytes() == original


def save_corrupted(saved, path):
    torch.save(saved, path)
    weight = saved["weights"]["head.weight"].numpy().tobytes()
    path.write_bytes(path.read_bytes().replace(weight, weight[::-1]))


@pytest.mark.parametrize(
    ("write", "message"),
    [
        (lambda saved, path: path.write_text("weights"), "not a checkpoint"),
        (lambda saved, path: torch.save(saved["weights"], path), "not a checkpoint"),
        (lambda saved, path: torch.save(saved | {"plan": TINY}, path), "not a checkpoint"),
        (save_corrupted, "damaged"),
        (lambda saved, path: torch.save(saved | {"format": 2}, path), "newer voxbook"),
        (lambda saved, path: torch.save(saved | {"weights": {}}, path), "do not match"),
        (
            lambda saved, path: torch.save(saved | {"plan": {"architecture": saved["plan"]["architecture"]}}, path),
            "has no 'patch'",
        ),
    ],
)
def test_invalid_checkpoint_raises_specific_error(run, tmp_path, write, message):
    write(torch.load(run / "best.pt", weights_only=True), tmp_path / "a.pt")
    with pytest.raises(InputError, match=message):
        Predictor.load(tmp_path / "a.pt")


def write_scroll(path, scan, version):
    transforms = [{"type": "scale", "scale": [1, 8, 4, 4]}, {"type": "translation", "translation": [0, 5, 6, 7]}]
    axes = [{"name": "c", "type": "channel"}, *({"name": name, "type": "space"} for name in "zyx")]
    image = {"multiscales": [{"axes": axes, "datasets": [{"path": "s0", "coordinateTransformations": transforms}]}]}
    group = zarr.open_group(path, mode="w", zarr_format=version)
    group.attrs.update(image if version == 2 else {"ome": image})
    group.create_array("s0", data=scan[None], chunks=(1, 20, 20, 20))


@pytest.mark.parametrize("version", [2, 3])
def test_scroll_has_no_seams_and_resumes(command, run, tmp_path, threaded_cluster, version):
    scan = generate_scroll(711, 70).scan[:45, :33]
    scan[:, :, 45:] = 0
    write_scroll(source := tmp_path / "in.zarr", scan, version)
    out, messages = tmp_path / "out.zarr", []
    options = {"block": 32, "precision": "float32", "flips": False, "scheduler": threaded_cluster}

    def interrupt(line):
        if line.startswith("block 2"):
            raise KeyboardInterrupt

    if version == 2:
        with pytest.raises(KeyboardInterrupt):
            voxbook.predict_scroll(source, run / "best.pt", out, progress=interrupt, **options)
        assert not out.exists()
        with pytest.raises(InputError, match="a different overlap"):
            voxbook.predict_scroll(source, run / "best.pt", out, overlap=0.25, **options)
        options |= {"precision": "auto", "scheduler": None}  # resumes in a local process, with the job's precision
    voxbook.predict_scroll(source, run / "best.pt", out, progress=messages.append, **options)
    assert json.loads((out / "voxbook.json").read_text())["precision"] == "float32"
    assert ("12 of 12 blocks to predict" in messages) == (version == 3)
    expected = as_confidence(Predictor.load(run / "best.pt", precision="float32", flips=False)(scan))
    levels = zarr.open_group(out, mode="r")
    assert expected.std() > 10 and np.abs(levels["0"][:] - expected.astype(int)).max() <= 1
    np.testing.assert_allclose(
        levels["2"][:11, :8, :17], expected[:44, :32, :68].reshape(11, 4, 8, 4, 17, 4).mean((1, 3, 5)), atol=2
    )
    transforms = open_ome_zarr(levels).attributes.multiscales[0].datasets[1].coordinateTransformations
    assert (transforms[0].scale, transforms[1].translation) == ([16, 8, 8], [9, 8, 9])
    assert json.loads((out / "voxbook.json").read_text())["normalisation"] == vars(Normalisation.from_volume(scan))
    for invalid_output in source, source / "inner.zarr", out:
        assert command("surface", "predict", source, "--checkpoint", run / "last.pt", "-o", invalid_output) == 2


def test_scroll_job_pins_checkpoint_and_precision(run, tmp_path):
    scan = generate_scroll(711, 40).scan[:20, :20]
    write_scroll(source := tmp_path / "in.zarr", scan, 2)
    checkpoint, output = shutil.copy(run / "best.pt", tmp_path / "a.pt"), tmp_path / "out.zarr"
    expected = as_confidence(Predictor.load(checkpoint, devices=["cpu"])(scan))
    options = {"block": 32, "devices": ["cpu"], "progress": lambda _: checkpoint.write_text("replaced")}
    voxbook.predict_scroll(source, checkpoint, output, **options)
    assert np.abs(zarr.open_group(output, mode="r")["0"][:] - expected.astype(int)).max() <= 2
    assert json.loads((output / "voxbook.json").read_text())["precision"] in ("float32", "bfloat16")
    assert not list(output.glob("*.pt"))
    with pytest.raises(InputError, match="a scheduler has its own workers"):
        voxbook.predict_scroll(source, run / "best.pt", output, workers=2, scheduler="tcp://127.0.0.1:1")


def test_zarr_layouts_are_read_or_rejected_with_reason(tmp_path, rng):
    scan, box = rng.integers(1, 255, (20, 20, 30), np.uint8), (slice(0, 20),) * 3
    write_scroll(path := tmp_path / "a.zarr/0", scan, 2)
    zarr.open_group(path.parent, mode="a", zarr_format=2).attrs["bioformats2raw.layout"] = 3
    np.testing.assert_array_equal(ZarrVolume.open(path.parent).read(box), scan[box])

    def edit_json(file, change):
        file.write_text(json.dumps(change(json.loads(file.read_text()))))

    edit_json(path / "s0/.zarray", lambda array: array | {"compressor": {"id": "gzip", "level": 1}})
    (path / "s0/0.0.0.0").write_bytes(gzip.compress(scan[box].tobytes())[:-99])
    with pytest.raises(InputError, match="is damaged"):
        ZarrVolume.open(path).read(box)
    for chunk in (path / "s0").glob("0.*"):
        os.renames(chunk, chunk.parent / chunk.name.replace(".", "/"))
    with pytest.raises(InputError, match="no chunk files"):
        ZarrVolume.open(path)
    edit_json(path / ".zattrs", lambda group: {"multiscales": [group["multiscales"][0] | {"axes": list("czyx")}]})
    with pytest.raises(InputError, match=r"version 0\.4 or 0\.5"):
        ZarrVolume.open(path)


def test_plan_with_numpy_scalars_saves_resumable_checkpoint(data, tmp_path):
    architecture = Architecture(tuple(np.array([8, 8])), (1, 1))
    plan = replace(TINY, architecture=architecture, epochs=1, steps=np.int64(1), learning_rate=np.float64(0.01))
    assert train(data, tmp_path, plan, "cpu") == train(data, tmp_path, plan, "cpu")
    assert load_checkpoint(tmp_path / "best.pt")[1]["plan"]["learning_rate"] == 0.01


def test_half_precision_checkpoint_predicts(run, tmp_path):
    saved, scan = torch.load(run / "best.pt", weights_only=True), generate_scroll(711, 32).scan
    weights = {name: weight.half() for name, weight in saved["weights"].items()}
    torch.save(saved | {"weights": weights}, tmp_path / "a.pt")
    actual, expected = (
        Predictor.load(path, precision="float32")(scan) for path in (tmp_path / "a.pt", run / "best.pt")
    )
    np.testing.assert_allclose(actual, expected, atol=0.02)


def test_training_rejects_concurrent_writer_and_foreign_history(data, tmp_path):
    plan = replace(TINY, epochs=1, steps=1)
    with pytest.raises(InputError, match="another process is writing"):
        train(data, tmp_path / "a", plan, "cpu", lambda _: train(data, tmp_path / "a", replace(plan, fold=1), "cpu"))
    (tmp_path / "history.csv").write_text("mine")
    with pytest.raises(InputError, match="not an earlier output"):
        train(data, tmp_path, plan, "cpu")


RANK_1_SCRIPT = """
import pickle, sys, torch
from voxbook.surfaces import train
data, directory = sys.argv[1:]
torch.distributed.init_process_group("gloo", f"file://{directory}/store", rank=1, world_size=2)
train(data, f"{directory}/two", pickle.load(open(f"{directory}/plan", "rb")), "cpu")
"""


def test_existing_process_group_without_deep_supervision_matches_single_process(data, tmp_path, monkeypatch):
    architecture = Architecture((8, 8, 8), (1, 1, 1))
    plan = replace(TINY, architecture=architecture, loss=replace(TINY.loss, deep=()), epochs=1, steps=3)
    (tmp_path / "plan").write_bytes(pickle.dumps(plan))
    for name, value in GLOO_ENVIRONMENT.items():
        monkeypatch.setenv(name, value)
    with subprocess.Popen([sys.executable, "-c", RANK_1_SCRIPT, data, tmp_path]) as process:
        (expected,) = train(data, tmp_path / "one", plan, "cpu")
        torch.distributed.init_process_group("gloo", f"file://{tmp_path}/store", timedelta(seconds=200), 2, rank=0)
        try:
            train(data, tmp_path / "two", plan, "cpu")
        finally:
            torch.distributed.destroy_process_group()
    assert process.returncode == 0
    (actual,) = load_checkpoint(tmp_path / "two/last.pt")[1]["history"]
    assert actual["loss"] == pytest.approx(expected["loss"], abs=1e-3)
