"""Match the supervoxels of two CT scans, and propagate MOVING's labels to FIXED."""

import argparse
from pathlib import Path
from typing import Any

import voxbook
from voxbook.base.atomic import lock_directory, refuse_to_overwrite, stage_outputs, write_text
from voxbook.base.errors import InputError
from voxbook.base.memory import check_memory
from voxbook.base.ownership import has_signature, is_own_page, refuse_foreign_files
from voxbook.base.stderr import defer_stderr
from voxbook.cli.console import Progress, report_failure
from voxbook.jobs.pair import REPORT, RESULT, TRANSFORM, is_own_result

_BYTES_PER_VOXEL = 20  # per scan: the values, their windowed copy, a mask and the partition
_LABELS, _MATCHES = "labels.nii.gz", "matches.csv"
_PARTITIONS = "fixed-supervoxels.nii.gz", "moving-supervoxels.nii.gz"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("fixed", type=Path, metavar="FIXED", help="the scan to label")
    parser.add_argument("moving", type=Path, metavar="MOVING", help="the labelled scan, on any grid")
    parser.add_argument("--labels", type=Path, required=True, metavar="MOVING_LABELS", help="on MOVING's grid")
    parser.add_argument("-o", "--output", type=Path, required=True, metavar="DIR", help="the output directory")
    for name, help_text in {
        "--window": "LOW HIGH, or auto for MRI; default: -200 200, soft tissue in CT. For lungs, -1100 -400",
        "--moving-window": "the window of MOVING, if its modality differs",
    }.items():
        parser.add_argument(name, nargs="+", metavar="VALUE", help=help_text)
    for role in "fixed", "moving":
        parser.add_argument(f"--{role}-mask", type=Path, metavar="FILE", help="partition only its nonzero voxels")
    parser.add_argument("--count", type=int, default=2000, metavar="N", help="supervoxels; default: %(default)s")


def run(options: argparse.Namespace) -> int:
    progress, directory = Progress(), options.output
    windows = {name: _parse_window(getattr(options, name)) for name in ("window", "moving_window")}
    paths = {name: getattr(options, name) for name in ("fixed", "moving", "labels", "fixed_mask", "moving_mask")}
    if is_own_result(directory / RESULT):
        raise InputError(f"{directory} holds the result of voxbook register, which this would partly replace")

    import numpy as np

    from voxbook.base.tables import format_csv
    from voxbook.io.images import ImageReader
    from voxbook.supervoxels.api import match, validate_labels
    from voxbook.visualization.supervoxels import save_match_report

    outputs = [directory / name for name in (_LABELS, _MATCHES, *_PARTITIONS, TRANSFORM, REPORT)]
    with lock_directory(directory), stage_outputs(directory, directory) as staging, progress.report_compilation():
        with defer_stderr():
            readers = {name: ImageReader(path, name not in ("fixed", "moving")) for name, path in paths.items() if path}
            refuse_to_overwrite(outputs, [path for reader in readers.values() for path in reader.paths])
            _refuse_foreign_outputs(directory, outputs)
            voxel_count = readers["fixed"].grid.voxels + readers["moving"].grid.voxels
            check_memory(_BYTES_PER_VOXEL * voxel_count, "matching these scans")
            images: dict[str, Any] = {name: reader.read_image() for name, reader in readers.items()}
        labels = validate_labels(images.pop("labels"), images["moving"].grid)
        result = match(**images, **windows, count=options.count)
        progress(f"matched: support {result.support:.2f}, inconsistency {result.matching.inconsistency.mean():.1f} mm")
        with defer_stderr():
            voxbook.save_image(result.propagate(labels), staging / _LABELS)
            voxbook.save_transform(result.transform, staging / TRANSFORM)
            for part, name in zip((result.matching.fixed, result.matching.moving), _PARTITIONS, strict=True):
                voxbook.save_image(part.painted(np.arange(1, len(part) + 1, dtype=np.int16)), staging / name)
        write_text(staging / _MATCHES, format_csv(_build_match_rows(result.matching)))
        save_match_report(result, labels, staging / REPORT, "the fixed scan", "The moving scan")
    progress("written")
    print(directory / REPORT)
    if result.failed:
        return report_failure("failed: too few matches agree. Check --window, and that the anatomy is the same.")
    return 0


def _refuse_foreign_outputs(directory: Path, outputs: list[Path]) -> None:
    """Recognize the text outputs by their contents. Binary outputs count as voxbook's if any text output does."""
    is_own = {
        REPORT: is_own_page(directory / REPORT, ".* matched to .*"),
        _MATCHES: has_signature(directory / _MATCHES, r"\W*fixed\W+moving\W+fixed_l\W"),
    }
    refuse_foreign_files(path for path in outputs if not is_own.get(path.name, any(is_own.values())))


def _parse_window(values: list[str] | None) -> Any:
    if values is None or [value.lower() for value in values] == ["auto"]:
        return values and "auto"
    try:
        low, high = map(float, values)
    except ValueError:
        raise InputError(f"window must be LOW HIGH or auto, got {' '.join(values)}") from None
    return low, high


def _build_match_rows(matching: Any) -> list[list[object]]:
    header = ["fixed", "moving", *(f"{role}_{axis}" for role in ("fixed", "moving") for axis in "lps"), "inconsistency"]
    positions = matching.fixed.centroids.round(2), matching.moving.centroids[matching.forward].round(2)
    ids = range(1, len(matching.forward) + 1), matching.forward + 1
    rows = zip(*ids, *positions[0].T, *positions[1].T, matching.inconsistency.round(2), strict=True)
    return [[*header], *map(list, rows)]
