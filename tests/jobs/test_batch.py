"""Cohorts, on real Dask clusters that listen on loopback only."""

import csv
import json
import os
import re
import signal
import subprocess
import sys
import time
from contextlib import ExitStack
from urllib.parse import unquote

import nibabel
import numpy as np
import psutil
import pytest
import SimpleITK as sitk
import torch
from distributed import Client, KilledWorker, LocalCluster, Security

import voxbook
from voxbook import Image, InputError
from voxbook.base.atomic import lock_directory
from voxbook.jobs import batch, cluster
from voxbook.jobs.cohort import migrate_directories, read_cohort
from voxbook.jobs.pair import Job, Settings, _compute_digests
from voxbook.jobs.summary import redact_message

SPECIAL_ID = "=HYPERLINK(1)&<b>#1"
IN_PROCESS = {"processes": False, "threads_per_worker": 1, "protocol": "tcp://", "host": "127.0.0.1"}
IN_PROCESS |= {"dashboard_address": None, "set_as_default": False}
FAST_OPTIONS = "--model", "rigid", "--no-report"


@pytest.fixture
def study(cases, tmp_path):
    """A directory of 2D scans. Tests run from elsewhere, so paths must be relative to the table."""
    for name, case in cases.items():
        voxbook.save_image(case.fixed, tmp_path / "scans" / f"{name}-t1.nii")
        voxbook.save_image(case.moving, tmp_path / "scans" / f"{name}-t2.nii")
    return tmp_path


def write_table(study, count):
    rows = "".join(f"p{n},scans/rotation-t1.nii,scans/rotation-t2.nii\n" for n in range(count))
    (study / "pairs.csv").write_text("id,fixed,moving\n" + rows)
    return study / "pairs.csv"


def read_summary(directory):
    with (directory / "summary.csv").open(encoding="utf-8", newline="") as file:
        return list(csv.DictReader(file))


def wait_until(condition):
    deadline = time.monotonic() + 180
    while not (value := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.02)
    return value


def start_process(stack, *arguments, **options):
    process = psutil.Popen([sys.executable, "-m", *map(str, arguments)], stderr=subprocess.DEVNULL, **options)

    def kill_process_tree():
        if process.poll() is None:
            for member in [*process.children(recursive=True), process]:
                member.kill()
            process.wait()

    stack.callback(kill_process_tree)
    return process


def test_batch_continues_after_errors_and_ranks_worst_first(command, study, cases, rng):
    voxbook.save_image(Image(rng.random((64, 64)), voxbook.Grid.of((64, 64), 4.0)), study / f"{SPECIAL_ID}.nii")
    (study / "pairs.csv").write_text(
        "Visit 1\n\nID;Fixed;Moving;Model;Age\n"
        "deformed;scans\\free-form-t1.nii;scans/free-form-t2.nii;B-spline;71\n"
        "missing;scans/identity-t1.nii;scans/nothing.nii\n"
        f"{SPECIAL_ID};scans/identity-t1.nii;{SPECIAL_ID}.nii\n"
        ";scans/rotation-t1.nii;scans/rotation-t2.nii\n"
        "../up;scans/identity-t1.nii;\n"
    )
    assert command("batch", study / "pairs.csv", "-o", study / "out", "--model", "rigid", "--workers", 1) == 1
    rows = read_summary(study / "out")
    assert [row["status"] for row in rows] == ["ok", "error", "failed", "ok", "error"]
    assert "no such file" in rows[1]["message"] and "moving cell is empty" in rows[4]["message"]
    assert (rows[2]["id"], rows[2]["line"]) == (f"'{SPECIAL_ID}", "6")
    for row, name, limit in (rows[0], "free-form", 0.5), (rows[3], "rotation", 0.1):
        assert (
            cases[name].compute_displacement_error(sitk.ReadTransform(study / "out" / row["folder"] / "transform.h5"))
            < limit
        )
    page = (study / "out/index.html").read_text(encoding="utf-8")
    assert "<b>" not in page
    assert page.index("missing") < page.index("HYPERLINK") < page.index("deformed")
    links = re.findall(r'(?:src|href)="([^"]*)"', page)
    assert len(links) == 7 and all((study / "out" / unquote(link)).is_file() for link in links)


def test_resume_reruns_only_modified_or_incomplete_jobs(study, cases):
    def resume_job(**settings):
        (row,) = read_cohort(write_table(study, 1), study / "out", Settings("rigid", **settings))
        return row.job.resume()[1]

    moving, output_directory = study / "scans/rotation-t2.nii", study / "out/p0"
    assert (resume_job(), resume_job()) == (False, True)
    moving.touch()
    assert resume_job()
    original_stat, image = moving.stat(), cases["rotation"].moving
    voxbook.save_image(Image(torch.roll(image.data, 1, 0), image.grid), moving)
    os.utime(moving, ns=(original_stat.st_atime_ns, original_stat.st_mtime_ns))
    assert (resume_job(), resume_job()) == (False, True)
    for name in "warped.nii.gz", "result.json", "report.html":
        (output_directory / name).write_bytes((output_directory / name).read_bytes()[:-20])
        (output_directory / ".writing-stale").mkdir()
        assert not resume_job()
    (output_directory / "transform.h5").unlink()
    assert (resume_job(), resume_job(report=False)) == (False, False)
    assert {path.name for path in output_directory.iterdir()} == {"transform.h5", "warped.nii.gz", "result.json"}


@pytest.mark.skipif(not hasattr(os, "sched_setaffinity"), reason="needs CPU affinity")
def test_killed_batch_resumes_and_respects_loopback_and_cpu_affinity(study):
    output_directory, one_cpu = study / "out", {min(os.sched_getaffinity(0))}
    with ExitStack() as stack:
        stack.enter_context(lock_directory(output_directory / "p2"))  # the last pair blocks until the batch is killed
        arguments = (
            "voxbook",
            "batch",
            write_table(study, 3),
            "-o",
            output_directory,
            "--workers",
            4,
            "--threads",
            4,
            *FAST_OPTIONS,
        )
        process = start_process(stack, *arguments, preexec_fn=lambda: os.sched_setaffinity(0, one_cpu))
        wait_until(lambda: len(list(output_directory.glob("p*/result.json"))) >= 2)
        processes = [process, *process.children(recursive=True)]
        assert {c.laddr.ip for member in processes for c in member.net_connections() if c.status == "LISTEN"} == {
            "127.0.0.1"
        }
        assert sum("spawn_main" in " ".join(member.cmdline()) for member in processes) == 1
    assert json.loads(next(output_directory.glob("p*/result.json")).read_text())["settings"]["threads"] == 1
    with Client(n_workers=1, **IN_PROCESS) as client:
        outcomes = voxbook.run_batch(
            study / "pairs.csv", output_directory, scheduler=client.cluster, model="rigid", report=False
        )
    assert [outcome.reused for outcome in outcomes] == [True, True, False]
    assert [row["status"] for row in read_summary(output_directory)] == ["ok"] * 3
    assert not list(output_directory.rglob(".writing-*"))


def test_batch_survives_worker_loss_on_external_scheduler(command, study):
    local, file = ("--host", "127.0.0.1", "--no-dashboard", "--dashboard-address", "127.0.0.1:0"), study / "dask.json"
    with ExitStack() as stack:
        start_process(stack, "dask", "scheduler", *local, "--port", 0, "--scheduler-file", file)
        address = json.loads(wait_until(lambda: file.exists() and file.read_text()))["address"]
        worker = "dask", "worker", address, *local, "--nthreads", 1, "--no-nanny"
        # This worker exits in its first pair, after it has staged the transform.
        (study / "exit_early.py").write_text("import os, voxbook\nvoxbook.save_image = lambda *_: os._exit(9)\n")
        failing_worker = start_process(stack, *worker, "--preload", study / "exit_early.py", cwd=study)
        start_process(stack, *worker, cwd=study)
        client = stack.enter_context(Client(address, set_as_default=False))
        client.wait_for_workers(2, timeout=120)
        assert command("batch", write_table(study, 3), "-o", study / "out", "--scheduler", address, *FAST_OPTIONS) == 0
        assert failing_worker.wait(60) == 9
        assert len(client.nthreads()) == 1
    assert [row["status"] for row in read_summary(study / "out")] == ["ok"] * 3
    assert not list(study.rglob(".writing-*"))


@pytest.mark.parametrize(
    ("requested", "expected"),
    [
        ((99, None, None), (8, 1)),
        ((2, None, None), (2, 4)),
        ((99, None, 3), (2, 3)),
        ((99, 4, 8), (4, 2)),
        ((99, 50, None), (8, 1)),
    ],
)
def test_thread_count_does_not_exceed_cpu_count(monkeypatch, requested, expected):
    monkeypatch.setattr(cluster, "cpu_count", lambda: 8)
    monkeypatch.setattr(cluster, "get_memory_limit", lambda: 64 * 10**9)
    assert cluster.allocate_cpus(*requested, 10**9) == expected
    assert cluster.allocate_cpus(*requested, 40 * 10**9)[0] == 1


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("first,second\na,b\n", "no header with the columns fixed and moving"),
        ("id,fixed,moving\nA,a,b\na,c,d\n", "line 3: the id 'a' would share a directory with line 2"),
        ("id,fixed,moving\nsummary.csv,a,b\n", "would share a directory with the summary"),
        ("fixed,moving,fixed_msk\na,b,c\n", "name it fixed_mask"),
        ("fixed,moving,init\na,b,c\n", "name it initial"),
        ("fixed,moving,mask\na,b,c\n", "name it fixed_mask or moving_mask"),
        ("id,fixed,moving\na,x,y\nb,x,out/a/warped.nii.gz\n", "would be overwritten"),
    ],
)
def test_invalid_table_is_refused_before_registration(tmp_path, text, message):
    (tmp_path / "out/a").mkdir(parents=True)
    (tmp_path / "out/a/warped.nii.gz").touch()
    (tmp_path / "pairs.csv").write_text(text)
    with pytest.raises(InputError, match=message):
        voxbook.run_batch(tmp_path / "pairs.csv", tmp_path / "out")


def test_default_ids_are_unique_and_independent_of_row_order(tmp_path):
    rows, ids = ["a/t1.nii,a/t2.nii", "b/t1.nii,b/t2.nii", "b/t1.nii,a/t2.nii"], []
    for order in rows, rows[::-1]:
        (tmp_path / "pairs.csv").write_text("\n".join(["fixed,moving", *order]))
        ids.append([row.id for row in read_cohort(tmp_path / "pairs.csv", tmp_path, Settings())])
    assert ids[0] == ids[1][::-1] and len(set(ids[0])) == 3


def test_outputs_omit_input_paths_and_error_marks_result_outdated(study):
    (study / "scans").rename(scans := study / "Jane_Doe")
    (study / "pairs.csv").write_text("fixed,moving\nJane_Doe/rotation-t1.nii,Jane_Doe/rotation-t2.nii\n")
    with Client(n_workers=1, **IN_PROCESS) as client:

        def run_pair():
            (outcome,) = voxbook.run_batch(study / "pairs.csv", study / "out", scheduler=client.cluster, model="rigid")
            paths = [path.relative_to(study) for path in (study / "out").rglob("*")]
            contents = [(study / path).read_bytes() for path in paths if (study / path).is_file()]
            assert not re.search(rb"Jane_Doe|rotation-t", b" ".join([*map(bytes, paths), *contents]))
            return outcome

        assert run_pair().status == "ok"
        (scans / "rotation-t2.nii").rename(study / "moved.nii")
        outcome = run_pair()
        assert outcome.status == "error" and {path.suffix for path in outcome.folder.iterdir()} == {".outdated"}
        assert read_summary(study / "out")[0]["message"] == "cannot read the moving input: no such file"
        (study / "moved.nii").rename(scans / "rotation-t2.nii")
        assert run_pair().reused and not list(outcome.folder.glob("*.outdated"))


@pytest.mark.parametrize("name", ["Jane_Doe.dcm", "Jane  Doe/a.dcm", "Jane\xa0Doe/a.dcm", "O'Doe/a.dcm"])
def test_error_message_is_redacted_for_any_input_name(tmp_path, name):
    (path := tmp_path / name).parent.mkdir(exist_ok=True)
    path.write_bytes(b"damaged")
    (tmp_path / "pairs.csv").write_text(f"fixed,moving\n{name},{name}\n", encoding="utf-8")
    (row,) = read_cohort(tmp_path / "pairs.csv", tmp_path / "out", Settings())
    with pytest.raises(InputError, match="damaged") as caught:
        row.job.resume()
    for error in (
        caught.value,
        *(OSError(13, "Permission denied", str(member)) for member in (path, path.with_suffix(".raw"))),
    ):
        assert "Doe" not in redact_message(batch._build_outcome(row, error))


def test_numpy_scalar_settings_are_recorded_and_reused(study):
    for fill, is_reused in (np.float32(1), False), (1, True):
        (row,) = read_cohort(write_table(study, 1), study / "out", Settings("rigid", fill=fill, report=np.False_))
        assert row.job.resume()[1] == is_reused


def test_concurrent_batch_and_foreign_summary_are_refused(study):
    with lock_directory(study / "out"), pytest.raises(InputError, match="another process is writing"):
        voxbook.run_batch(write_table(study, 1), study / "out")
    (study / "summary.csv").write_text("id,status\n1,enrolled\n")
    with pytest.raises(InputError, match="not an earlier output"):
        voxbook.run_batch(study / "pairs.csv", study)


def test_long_and_reserved_ids_get_distinct_legal_directories(tmp_path):
    ids = ["x" * 70 + "a", "x" * 70 + "b", "CON", "nul.txt"]
    (tmp_path / "pairs.csv").write_text("id,fixed,moving\n" + "".join(f"{name},a,b\n" for name in ids))
    names = [row.job.directory.name for row in read_cohort(tmp_path / "pairs.csv", tmp_path, Settings())]
    assert len(set(names)) == 4 and max(map(len, names)) == 60 and names[2:] == ["_CON", "_nul.txt"]


def test_result_directory_of_version_0_3_is_migrated_and_replaced(study):
    (study / "pairs.csv").write_text("fixed,moving\nscans/rotation-t1.nii,scans/rotation-t2.nii\n")
    (earlier := study / "out/scans_rotation-t2-46b0e7").mkdir(parents=True)
    record = {"format": 1, "voxbook": "0.3.0", "fingerprint": "0", "outputs": {"transform.h5": "0", "preview.png": "0"}}
    for name in "result.json", *record["outputs"]:
        (earlier / name).write_text(json.dumps(record, indent=2))
    (row,) = read_cohort(study / "pairs.csv", study / "out", Settings("rigid", report=False))
    migrate_directories([row])
    assert not row.job.resume()[1]
    assert [path.name for path in (study / "out").iterdir()] == [row.id]
    assert {path.name for path in row.job.directory.iterdir()} == {"transform.h5", "warped.nii.gz", "result.json"}


def test_worker_crash_fails_only_its_task():
    with cluster.start_local_client(1) as client:
        results = dict(cluster.run_tasks(client, lambda number: os._exit(1) if number == 1 else -number, range(5)))
    assert isinstance(results.pop(1), KilledWorker) and results == {0: 0, 2: -2, 3: -3, 4: -4}


def test_tasks_are_resubmitted_after_a_dropped_connection():
    with Client(n_workers=1, **IN_PROCESS) as client:
        scheduler, results = client.cluster.scheduler, {}
        for index, result in cluster.run_tasks(client, lambda number: time.sleep(0.1) or -number, range(5)):
            if not results:
                scheduler.loop.add_callback(scheduler.client_comms[client.id].abort)
            results[index] = result
    assert results == {number: -number for number in range(5)}


def test_closed_scheduler_raises_input_error():
    with (
        LocalCluster(
            n_workers=1, processes=False, protocol="tcp://", host="127.0.0.1", dashboard_address=None
        ) as local,
        Client(local, set_as_default=False) as client,
        pytest.raises(InputError, match="scheduler was lost"),
    ):
        for _ in cluster.run_tasks(client, lambda _: time.sleep(0.1), range(9)):
            local.close()


def test_workers_on_one_host_share_its_cpus(monkeypatch):
    monkeypatch.setattr(cluster, "cpu_count", lambda: 8)
    monkeypatch.setattr(torch, "set_num_threads", (counts := []).append)
    with Client(n_workers=4, **IN_PROCESS) as client:
        for requested in 8, None, 1:
            client.submit(cluster.set_thread_count, requested, pure=False).result()
    assert counts == [2, 2, 1]


def test_unencrypted_remote_scheduler_is_refused_without_connecting(monkeypatch):
    monkeypatch.setattr(cluster, "Client", lambda address, **_: address)
    for address in (
        "tcp://scheduler.invalid:8786",
        "scheduler.invalid:8786",
        "tcp://127.0.0.1.invalid:1",
        "ws://[2001:db8::1]:1",
    ):
        with pytest.raises(InputError, match="neither encrypted nor on loopback"):
            cluster.connect_remote_client(address)
        assert cluster.connect_remote_client(address, allow_unencrypted=True) == address
    for address in "tls://scheduler.invalid:8786", "localhost:1", "tcp://127.0.0.1:1", "tcp://[::1]:1":
        assert cluster.connect_remote_client(address) == address


def test_command_connects_with_tls_files(command, study):
    security = Security.temporary()
    options = []
    for option, text in {
        "ca-file": security.tls_ca_file,
        "cert": security.tls_client_cert,
        "key": security.tls_client_key,
    }.items():
        (study / option).write_text(text)
        options += [f"--tls-{option}", study / option]
    settings = {"protocol": "tls://", "host": "127.0.0.1", "dashboard_address": None, "security": security}
    with LocalCluster(n_workers=1, threads_per_worker=1, processes=False, **settings) as local:
        arguments = write_table(study, 1), "-o", study / "out", *FAST_OPTIONS, "--scheduler", local.scheduler_address
        assert command("batch", *arguments, *options) == 0
    assert not list(study.rglob("*.png")) and "<img" not in (study / "out/index.html").read_text(encoding="utf-8")


@pytest.mark.skipif(not hasattr(os, "killpg"), reason="needs process groups")
@pytest.mark.parametrize("phase", ["starting", "working"])
def test_ctrl_c_prints_no_traceback(study, phase):
    arguments = [
        sys.executable,
        "-m",
        "voxbook",
        "batch",
        write_table(study, 500),
        "-o",
        study / "out",
        "--workers",
        "1",
    ]
    with psutil.Popen(
        [*arguments, *FAST_OPTIONS],
        stderr=subprocess.PIPE,
        text=True,
        start_new_session=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # a background shell job inherits SIG_IGN
    ) as process:
        wait_until(
            lambda: len(process.children()) > 1 if phase == "starting" else list(study.glob("out/*/result.json"))
        )
        os.killpg(process.pid, signal.SIGINT)
        stderr = process.communicate(timeout=100)[1]
    assert (process.returncode, stderr.splitlines()[-1]) == (130, "voxbook: interrupted")
    assert "Traceback" not in stderr


def test_record_covers_nifti_codes_and_omits_legacy_paths(tmp_path):
    volume, digests = nibabel.Nifti1Image(np.ones((4, 4, 4), np.float32), np.eye(4)), set()
    for code in 1, 4:
        volume.set_sform(np.eye(4), code)
        nibabel.save(volume, tmp_path / "a.nii")
        digests.add(_compute_digests({"fixed": voxbook.load_image(tmp_path / "a.nii")})["fixed"])
    assert len(digests) == 2
    (tmp_path / "result.json").write_text('{"format": 1, "voxbook": "0.3.0", "inputs": {"fixed": "/JohnDoe/a.nii"}}')
    Job({}, Settings(), tmp_path).mark_outdated()
    assert json.loads((tmp_path / "result.json.outdated").read_text())["inputs"] == {"fixed": None}
