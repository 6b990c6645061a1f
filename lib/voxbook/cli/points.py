"""Move landmarks from the fixed image's space to the moving image's, or back."""

import argparse
from pathlib import Path

import voxbook
from voxbook.base.atomic import refuse_to_overwrite
from voxbook.base.stderr import defer_stderr
from voxbook.cli.console import Progress, report_folding
from voxbook.cli.options import add_transform_arguments


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_transform_arguments(parser)
    parser.add_argument("points", type=Path, metavar="POINTS", help="a table, or Slicer's or elastix's points, in mm")
    parser.add_argument(
        "--from",
        dest="space",
        choices=("fixed", "moving"),
        type=str.lower,
        required=True,
        help="the image on which the points were placed",
    )
    parser.add_argument(
        "--frame", choices=("lps", "ras"), type=str.lower, help="the coordinate frame, unless the file states it"
    )
    parser.add_argument(
        "-o", "--output", type=Path, required=True, metavar="FILE", help=".csv, .tsv, .mrk.json, .fcsv or .txt"
    )


def run(options: argparse.Namespace) -> int:
    progress = Progress()

    from voxbook.io.transforms import list_transform_paths

    refuse_to_overwrite([options.output], [*list_transform_paths(options.transform), options.points])
    points = voxbook.load_points(options.points, options.frame)
    with defer_stderr():
        transform = voxbook.load_transform(options.transform, matrix=options.matrix)
    moved = points.moved(transform if options.space == "fixed" else transform.inverse())
    voxbook.save_points(moved, options.output)
    progress(f"moved {len(points.positions)} points, in {points.frame.upper()}, out of {options.space} space")
    print(options.output)
    if options.space == "fixed":
        return 0
    residuals = transform(moved.positions[:, : transform.dim]).numpy() - points.positions[:, : transform.dim]
    return report_folding(progress, transform, float((residuals**2).sum(1).max() ** 0.5))
