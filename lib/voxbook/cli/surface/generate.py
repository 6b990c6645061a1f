"""Write synthetic scrolls in the competition's layout."""

import argparse
from pathlib import Path


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("-o", "--output", type=Path, required=True, metavar="DIR", help="a new or empty directory")
    for name, default, summary in (
        ("train", 12, "number of training volumes"),
        ("test", 2, "number of test volumes"),
        ("side", 96, "side of a volume, in voxels"),
        ("seed", 0, "seed and id of the first volume"),
    ):
        parser.add_argument(f"--{name}", type=int, default=default, metavar="N", help=f"{summary}; default: {default}")


def run(options: argparse.Namespace) -> int:
    from voxbook.evaluation.scrolls import save_scrolls

    save_scrolls(options.output, options.train, options.test, options.side, options.seed)
    print(options.output)
    return 0
