"""Print the competition's score of a mask."""

import argparse
import json
from pathlib import Path

import voxbook
from voxbook.cli.console import Progress


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("prediction", type=Path, metavar="PREDICTION.tif", help="a mask; nonzero is surface")
    parser.add_argument("label", type=Path, metavar="LABEL.tif", help="0 background, 1 surface, 2 ignore")
    parser.add_argument("--json", action="store_true", help="print the four metrics as one JSON object")


def run(options: argparse.Namespace) -> int:
    with Progress().report_compilation():
        result = voxbook.surfaces.score(options.prediction, options.label)
    lines = [f"{name:<13}{value:.6f}" for name, value in result.to_dict().items()]
    for name, counts in zip(("components", "loops", "cavities"), zip(*result.counts, strict=True), strict=True):
        lines.append("{:<13}{} matched, of {} predicted and {} true".format(name, *counts))
    print(json.dumps(result.to_dict()) if options.json else "\n".join(lines))
    return 0
