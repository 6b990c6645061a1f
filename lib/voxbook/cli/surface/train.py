"""Train a network on the competition's directory. Rerun to resume; use torchrun for several GPUs."""

import argparse
import os
from dataclasses import replace
from functools import partial
from pathlib import Path

import voxbook
from voxbook.cli.console import Progress

_INTEGER_OPTIONS = {
    "epochs": "full: 800",
    "steps": "per epoch; full: one patch per volume",
    "patch": "patch side in voxels; full: 192",
    "batch": "batch size over all processes; full: 4",
    "fold": "index of the validation fold; default: 0",
    "folds": "default: 3",
    "seed": "default: 42",
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("data", type=Path, metavar="DATA", help="holds train.csv, train_images and train_labels")
    parser.add_argument("-o", "--output", type=Path, required=True, metavar="DIR", help="the run directory")
    parser.add_argument(
        "--plan", choices=("full", "small"), default="full", type=str.lower, help="default: full. small suits a CPU"
    )
    for name, help_text in _INTEGER_OPTIONS.items():
        parser.add_argument(f"--{name}", type=int, metavar="N", help=help_text)
    parser.add_argument("--widths", type=int, nargs="+", metavar="N", help="channels; full: 32 64 128 256 320 320")
    parser.add_argument("--depths", type=int, nargs="+", metavar="N", help="residual blocks; full: 1 2 3 4 6 6")
    parser.add_argument("--learning-rate", type=float, metavar="X", help="full: 0.0003")
    parser.add_argument("--precision", choices=("auto", "bfloat16", "float32"), type=str.lower, help="default: auto")
    parser.add_argument("--device", type=str.lower, help="cpu or cuda:N; default: a GPU if there is one")


def run(options: argparse.Namespace) -> int:
    from voxbook.surfaces.training import BEST_CHECKPOINT, CURVES_FILE
    from voxbook.visualization.learning_curves import save_learning_curves

    values = {name: value for name, value in vars(options).items() if value is not None}
    plan = voxbook.surfaces.PLANS[options.plan]
    stages = {name: tuple(values[name]) for name in ("widths", "depths") if name in values}
    changes = {name: values[name] for name in (*_INTEGER_OPTIONS, "learning_rate", "precision") if name in values}
    plan = replace(plan, architecture=replace(plan.architecture, **stages), **changes)
    on_epoch = partial(save_learning_curves, path=options.output / CURVES_FILE)
    voxbook.surfaces.train(options.data, options.output, plan, options.device, Progress(), on_epoch)
    if os.environ.get("RANK", "0") == "0":
        print(options.output / BEST_CHECKPOINT)
    return 0
