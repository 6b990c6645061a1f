"""Blockwise prediction of a whole scroll on Dask, from one OME-Zarr to another."""

import hashlib
import json
import shutil
from collections.abc import Callable
from dataclasses import asdict, dataclass, replace
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np

from voxbook.base.atomic import AnyPath, lock_directory, stage_file, sync_path, write_text
from voxbook.base.errors import InputError
from voxbook.base.extras import require_extra
from voxbook.base.locks import acquire_lock
from voxbook.base.memory import PROCESS_BYTES
from voxbook.base.paths import check_suffix, require_file
from voxbook.io.omezarr import LEVEL_COUNT, ZarrVolume, create_pyramid, write_block
from voxbook.jobs import cluster
from voxbook.surfaces.prediction import Predictor, resolve_precision
from voxbook.surfaces.volumes import Normalisation, as_confidence
from voxbook.surfaces.windows import Box

with require_extra("surfaces"):
    from distributed import KilledWorker

_RECORD_FILE, _MARKER_DIRECTORY, _CHECKPOINT_FILE, _FORMAT = "voxbook.json", "done", "checkpoint.pt", 1
_BYTES_PER_BLOCK_VOXEL = 16


@dataclass(frozen=True)
class _TaskContext:
    """The inputs of every task. `directory` is the partial output, which holds the job's copy of the checkpoint."""

    source: ZarrVolume
    options: dict[str, Any]
    directory: Path
    thread_count: int | None

    def read_samples(self, box: Box) -> np.ndarray:
        """Return the voxels in `box` of the subsample from which `Normalisation` is estimated."""
        step = Normalisation.compute_sample_stride(self.source.shape)
        return self.source.read(tuple(slice(span.start + -span.start % step, span.stop, step) for span in box)).ravel()

    def get_marker_path(self, box: Box) -> Path:
        return self.directory / _MARKER_DIRECTORY / "-".join(str(span.start) for span in box)

    def predict(self, box: Box, normalisation: Normalisation) -> None:
        cluster.set_thread_count(self.thread_count)
        predictor = Predictor.load(self.directory / _CHECKPOINT_FILE, **self.options)
        probabilities = predictor.predict_box(self.source.read, self.source.shape, box, normalisation)
        write_block(self.directory, tuple(span.start for span in box), as_confidence(probabilities))
        self.get_marker_path(box).touch()


def predict_scroll(
    scan: AnyPath,
    checkpoint: AnyPath,
    output: AnyPath,
    *,
    block: int = 576,
    workers: int | None = None,
    scheduler: Any = None,
    security: Any = None,
    allow_unencrypted: bool = False,
    progress: Callable[[str], None] | None = None,
    **options: Any,
) -> None:
    """Write uint8 probabilities to the OME-Zarr `output`, equal to those of whole-volume inference.

    Blocks are written to `<output>.partial`, which is renamed on completion. A repeated call resumes from there, with
    the job's original precision.

    Args:
        block: Side of one task's block, in voxels: a multiple of 32. A task uses about 16 bytes per voxel.
        workers: Number of local processes, 1 by default. They share the CPUs, and each uses all `devices`.
        scheduler, security, allow_unencrypted: A Dask scheduler instead of local processes, as in `run_batch`.
        options: `overlap`, `flips`, `precision` and `devices`, as in `Predictor`.
    """
    output, report_progress = Path(output).resolve(), progress or (lambda _: None)
    check_suffix(output, (".zarr",))
    cluster.check_cluster_options(workers, None, scheduler)
    if not 0 < block <= 2048 or block % 2 ** (LEVEL_COUNT - 1):
        raise InputError(f"block must be a multiple of {2 ** (LEVEL_COUNT - 1)} up to 2048, got {block}")
    source, directory = ZarrVolume.open(Path(scan)), output.with_name(f"{output.name}.partial")
    if output.is_relative_to(Path(scan).resolve()):
        raise InputError(f"{output} is the input, or lies inside it: choose another output")
    weights = require_file(checkpoint).read_bytes()
    predictor = Predictor.load(checkpoint, **options | ({} if scheduler is None else {"devices": ["cpu"]}))
    job: dict[str, Any] = {"format": _FORMAT, "scan": source.compute_fingerprint()}
    job |= {"checkpoint": hashlib.sha256(weights).hexdigest(), "block": block, **predictor.settings}
    spans = [[slice(start, min(start + block, size)) for start in range(0, size, block)] for size in source.shape]
    boxes: list[Box] = list(product(*spans))
    with acquire_lock(output.parent, output.name, output):
        if _read_record(output, job) is not None:
            _remove_working_files(output)
            return report_progress("the prediction is already complete")
        record, context = _read_record(directory, job), _TaskContext(source, options, directory, None)
        if scheduler is None:
            task_bytes = PROCESS_BYTES + _BYTES_PER_BLOCK_VOXEL * int(np.minimum(source.shape, block).prod())
            workers, thread_count = cluster.allocate_cpus(len(boxes), workers or 1, None, task_bytes)
            context, connection = replace(context, thread_count=thread_count), cluster.start_local_client(workers)
        else:
            connection = cluster.connect_remote_client(scheduler, security, allow_unencrypted)
        with connection as client, lock_directory(directory):
            if record is None:
                report_progress("estimating the intensity normalisation")
                results = cluster.run_tasks(client, context.read_samples, boxes)
                samples = [_unwrap_result(result) for _, result in results]
                record = job | {"normalisation": asdict(Normalisation.from_samples(np.concatenate(samples)))}
            if record["precision"] == "auto":  # only a worker knows its devices
                record["precision"] = client.submit(resolve_precision, options.get("devices"), pure=False).result()
            write_text(directory / _RECORD_FILE, json.dumps(record, indent=1))
            with stage_file(directory / _CHECKPOINT_FILE) as staged_path:
                staged_path.write_bytes(weights)
            if not (directory / _MARKER_DIRECTORY).exists():
                create_pyramid(directory, source, block)
                (directory / _MARKER_DIRECTORY).mkdir()
            context = replace(context, options=options | {"precision": record["precision"]})
            _predict_blocks(client, context, boxes, Normalisation(**record["normalisation"]), report_progress)
        directory.rename(output)
        sync_path(output.parent)
        _remove_working_files(output)


def _predict_blocks(
    client: Any,
    context: _TaskContext,
    boxes: list[Box],
    normalisation: Normalisation,
    report_progress: Callable[[str], None],
) -> None:
    """Predict the incomplete blocks. Killed workers are reported at the end; any other error is raised at once."""
    remaining, killed_count = [box for box in boxes if not context.get_marker_path(box).exists()], 0
    report_progress(f"{len(remaining)} of {len(boxes)} blocks to predict")
    results = cluster.run_tasks(client, partial(context.predict, normalisation=normalisation), remaining)
    for count, (_, result) in enumerate(results, len(boxes) - len(remaining) + 1):
        if isinstance(result, KilledWorker):
            killed_count += 1
        else:
            _unwrap_result(result)
            report_progress(f"block {count - killed_count}/{len(boxes)}")
    if killed_count:
        raise InputError(
            f"the workers of {killed_count} of {len(boxes)} blocks died, perhaps for lack of memory. The others are "
            "complete: resume with fewer workers, or restart with a smaller block"
        )


def _unwrap_result(result: Any) -> Any:
    if isinstance(result, KilledWorker):
        raise InputError("a block's worker died each time, perhaps for lack of memory: try a smaller block")
    if isinstance(result, Exception):
        raise result
    return result


def _remove_working_files(directory: Path) -> None:
    shutil.rmtree(directory / _MARKER_DIRECTORY, ignore_errors=True)
    (directory / _CHECKPOINT_FILE).unlink(missing_ok=True)


def _read_record(directory: Path, job: dict[str, Any]) -> dict[str, Any] | None:
    """Return the job record in `directory`, or `None` if it is empty. Other contents raise, and are never deleted."""
    if not directory.exists() or (directory.is_dir() and not any(directory.glob("[!.]*"))):
        return None
    try:
        record = dict(json.loads((directory / _RECORD_FILE).read_bytes()))
    except (OSError, ValueError, TypeError):
        raise InputError(f"{directory} exists, and is not a prediction: choose another output") from None
    if changed := [key for key, value in job.items() if value not in (record.get(key), "auto")]:
        raise InputError(f"{directory} has a different {', '.join(changed)}: delete it, or choose another output")
    return record
