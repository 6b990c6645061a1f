"""Align MOVING to FIXED; write the transform, the warped image, the metrics and a report."""

import argparse
from pathlib import Path

from voxbook.cli.console import Progress, report_failure
from voxbook.cli.options import add_settings_arguments, get_settings
from voxbook.jobs.pair import INPUTS, OUTPUTS, REPORT, Job, Settings


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("fixed", type=Path, metavar="FIXED", help="the reference image or DICOM directory")
    parser.add_argument("moving", type=Path, metavar="MOVING", help="the image to move; any contrast, any grid")
    parser.add_argument("-o", "--output", type=Path, required=True, metavar="DIR", help=f"gets {', '.join(OUTPUTS)}")
    parser.add_argument("--fixed-mask", type=Path, metavar="FILE", help="use only FIXED's voxels where this is not 0")
    parser.add_argument("--moving-mask", type=Path, metavar="FILE", help="use only MOVING's voxels where this is not 0")
    parser.add_argument("--initial", type=Path, metavar="TRANSFORM", help="a transform to start from")
    add_settings_arguments(parser)


def run(options: argparse.Namespace, progress: Progress | None = None) -> int:
    progress = progress or Progress()
    job = Job({name: getattr(options, name) for name in INPUTS}, Settings(**get_settings(options)), options.output)
    with progress.report_compilation():
        record = job.run(progress)
    if record["selection_reason"]:
        progress(f"chose {record['model']}: {record['selection_reason']}")
    before, after, agreement = (record[key] for key in ("similarity_before", "similarity_after", "agreement"))
    progress(f"similarity {before:.2f} before, {after:.2f} after; agreement {agreement:.2f}")
    print(job.directory / REPORT if options.report else job.directory)
    if record["failed"]:
        return report_failure(f"failed: {record['failure']}. {record['diagnosis']}")
    if not record["converged"]:
        return report_failure(f"not converged: {record['stop_reason']}. Check the result before you use it.")
    return 0
