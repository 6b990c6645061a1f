"""Score a transform against labels or landmarks, and measure the plausibility of its Jacobian."""

import argparse
import json
from pathlib import Path

import voxbook
from voxbook.base.stderr import defer_stderr
from voxbook.cli.options import add_transform_arguments

_LINES = {
    "dice": "Dice: {:.4f}",
    "hd95_mm": "HD95: {:.3g} mm",
    "tre_mm": "Landmark error: {:.3g} mm",
    "nonpositive_jacobian_fraction": "Non-positive Jacobian: {:.4%} of voxels",
    "sd_log_jacobian": "SD of the log-Jacobian: {:.3f}",
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_transform_arguments(parser)
    for role in "fixed", "moving":
        parser.add_argument(f"--{role}-labels", type=Path, metavar="FILE", help=f"a label image in {role} space")
        parser.add_argument(f"--{role}-points", type=Path, metavar="FILE", help=f"landmarks in {role} space, in order")
    parser.add_argument("--like", type=Path, metavar="FIXED", help="the Jacobian's grid; default: the fixed labels'")
    parser.add_argument(
        "--frame", choices=("lps", "ras"), type=str.lower, help="of points whose file does not state it"
    )
    parser.add_argument("--json", action="store_true", help="print every metric as JSON, also for each label")


def run(options: argparse.Namespace) -> int:
    names = "fixed_labels", "moving_labels", "fixed_points", "moving_points", "like", "frame"
    with defer_stderr():
        transform = voxbook.load_transform(options.transform, matrix=options.matrix)
        metrics = voxbook.evaluate_transform(transform, **{name: getattr(options, name) for name in names})
    lines = [line.format(metrics[name]) for name, line in _LINES.items() if metrics[name] is not None]
    print(json.dumps(metrics, indent=2) if options.json else "\n".join(lines))
    return 0
