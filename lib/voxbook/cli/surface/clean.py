"""Convert a mask or probabilities to a mask without small components and holes."""

import argparse
from pathlib import Path
from typing import Any

import voxbook
from voxbook.base.atomic import refuse_to_overwrite
from voxbook.base.paths import check_suffix
from voxbook.cli.console import Progress


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("prediction", type=Path, metavar="MASK_OR_PROBABILITIES.tif")
    parser.add_argument("-o", "--output", type=Path, required=True, metavar="FILE", help="a TIFF of 0 and 1")
    add_cleaning_options(parser)


def add_cleaning_options(parser: Any) -> None:
    parser.add_argument(
        "--recipe",
        choices=("safe", "writeup", "none"),
        type=str.lower,
        help="default: safe. writeup can delete sheets 1 or 2 voxels thick; none only applies the threshold",
    )
    parser.add_argument("--threshold", type=float, metavar="P", help="default: 0.5")
    parser.add_argument("--least-voxels", type=int, metavar="N", help="minimum component size; default: 50")


def get_cleaning_options(options: argparse.Namespace) -> dict[str, Any]:
    values = {name: getattr(options, name) for name in ("recipe", "threshold", "least_voxels")}
    return {name: value for name, value in values.items() if value is not None}


def run(options: argparse.Namespace) -> int:
    from voxbook.io.tiff_stacks import SUFFIXES, save_stack

    check_suffix(options.output, SUFFIXES)
    refuse_to_overwrite([options.output], [options.prediction])
    with Progress().report_compilation():
        save_stack(voxbook.surfaces.clean(options.prediction, **get_cleaning_options(options)), options.output)
    print(options.output)
    return 0
