"""Predict a TIFF's probabilities, the competition's submission, or a whole OME-Zarr scroll."""

import argparse
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import voxbook
from voxbook.base.atomic import refuse_to_overwrite
from voxbook.base.errors import InputError
from voxbook.base.paths import check_suffix, require_file
from voxbook.cli.console import Progress
from voxbook.cli.options import add_scheduler_arguments, get_scheduler_options
from voxbook.cli.surface.clean import add_cleaning_options, get_cleaning_options

_SECONDS_BETWEEN_REPORTS = 10


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("scan", type=Path, metavar="INPUT", help="a TIFF, a directory with test.csv, or an OME-Zarr")
    parser.add_argument("--checkpoint", type=Path, required=True, metavar="FILE", help="such as best.pt from train")
    parser.add_argument("-o", "--output", type=Path, required=True, help=".tif, .zip or .zarr, respectively")
    parser.add_argument("--overlap", type=float, default=0.5, metavar="X", help="window overlap; default: 0.5")
    parser.add_argument("--no-flips", dest="flips", action="store_false", help="one pass instead of four")
    parser.add_argument("--precision", choices=("auto", "float16", "bfloat16", "float32"), default="auto")
    parser.add_argument("--devices", nargs="+", type=str.lower, metavar="D", help="cpu or cuda:N; default: every GPU")
    add_cleaning_options(
        parser.add_argument_group("postprocessing of a submission; with any of these, TIFF output is a mask")
    )
    scroll = parser.add_argument_group("for an OME-Zarr")
    scroll.add_argument("--block", type=int, metavar="N", help="block side; default: 576, which uses 3 GB")
    scroll.add_argument("--workers", type=int, metavar="N", help="local processes; default: 1")
    add_scheduler_arguments(scroll)


def run(options: argparse.Namespace) -> int:
    progress, cleaning, scan = Progress(), get_cleaning_options(options), options.scan
    settings = {name: getattr(options, name) for name in ("overlap", "flips", "precision", "devices")}
    cluster = {name: value for name in ("block", "workers") if (value := vars(options)[name]) is not None}
    cluster |= get_scheduler_options(options)
    if not scan.exists():
        raise InputError(f"cannot read {scan}: no such file or directory")
    if scan.is_dir() and options.output.suffix != ".zip" and not (scan / "test.csv").exists():
        if cleaning:
            raise InputError("--recipe, --threshold and --least-voxels do not apply to an OME-Zarr")
        voxbook.predict_scroll(scan, options.checkpoint, options.output, progress=progress, **cluster, **settings)
    elif cluster:
        raise InputError(f"--{next(iter(cluster))} is only for an OME-Zarr")
    else:
        with progress.report_compilation():
            predictor = voxbook.surfaces.Predictor.load(options.checkpoint, **settings)
            _predict_in_memory(options, predictor, cleaning, progress)
    print(options.output)
    return 0


def _predict_in_memory(
    options: argparse.Namespace, predictor: Any, cleaning: dict[str, Any], progress: Progress
) -> None:
    from voxbook.io.competition import read_entries, save_submission
    from voxbook.io.tiff_stacks import SUFFIXES, save_stack

    clean, last_report_time = voxbook.surfaces.clean, time.monotonic()

    def report_progress(done: int, total: int) -> None:
        nonlocal last_report_time
        if time.monotonic() > last_report_time + _SECONDS_BETWEEN_REPORTS:
            progress(f"window {done}/{total}")
            last_report_time = time.monotonic()

    def predict_masks(entries: list[Any]) -> Iterator[tuple[str, Any]]:
        for number, entry in enumerate(entries, 1):
            yield entry.id, clean(predictor(entry.image, report_progress), **cleaning)
            progress(f"volume {number}/{len(entries)}: {entry.id}")

    refuse_to_overwrite([options.output], [options.scan, options.checkpoint])
    if cleaning:
        clean([[[0]]], **cleaning)  # validates the options before inference
    if options.scan.is_dir():
        entries = read_entries(options.scan, "test")
        refuse_to_overwrite([options.output], [require_file(entry.image) for entry in entries])
        save_submission(predict_masks(entries), options.output)
    else:
        check_suffix(options.output, SUFFIXES)
        probabilities = predictor(options.scan, report_progress)
        save_stack(clean(probabilities, **cleaning) if cleaning else probabilities, options.output)
