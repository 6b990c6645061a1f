"""Options that several commands share."""

import argparse
from dataclasses import fields
from math import inf
from pathlib import Path
from types import ModuleType
from typing import Any

from voxbook.base.errors import InputError
from voxbook.base.paths import require_file
from voxbook.jobs.pair import REPORT, Settings


class _StoreOnce(argparse.Action):
    """argparse's default action, except that a second, different value is an error instead of replacing the first."""

    def __call__(self, parser: Any, namespace: Any, values: Any, option_string: str | None = None) -> None:
        first_values = vars(namespace).setdefault("given_values", {}).setdefault(self.dest, values)
        if repr(first_values) != repr(values):  # NaN is not equal to itself
            raise InputError(f"{option_string} is given twice, but takes one value")
        setattr(namespace, self.dest, values)


def add_commands(parser: argparse.ArgumentParser, *modules: ModuleType) -> None:
    """Each module has `add_arguments` and, unless that adds further commands, `run`."""
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for module in modules:
        command = commands.add_parser(module.__name__.split(".")[-1], help=module.__doc__, description=module.__doc__)
        command.register("action", None, _StoreOnce)
        module.add_arguments(command)
        if hasattr(module, "run"):
            command.set_defaults(run=module.run)


def add_matrix_argument(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--matrix",
        choices=("fsl", "ras"),
        type=str.lower,
        help="the convention of a plain 4×4 text matrix: FLIRT's, or greedy's, NiftyReg's and c3d's",
    )


def add_fill_argument(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--fill", type=float, metavar="VALUE", help="outside the image; default: its background, such as air in a CT"
    )


def add_device_argument(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--device", type=str.lower, default="cpu", help="cpu, cuda or cuda:N; default: cpu")


def add_scheduler_arguments(parser: Any) -> None:
    parser.add_argument("--scheduler", metavar="ADDRESS", help="use this Dask scheduler's workers instead")
    for name, meaning in ("ca-file", "certificate authority"), ("cert", "certificate"), ("key", "private key"):
        parser.add_argument(f"--tls-{name}", type=Path, metavar="FILE", help=f"the {meaning} for a tls:// scheduler")
    parser.add_argument(
        "--allow-unencrypted", action="store_true", help="accept a scheduler on another machine without TLS"
    )


def get_scheduler_options(options: argparse.Namespace) -> dict[str, Any]:
    """The `scheduler`, `security` and `allow_unencrypted` arguments of `run_batch`; none if there is no scheduler."""
    files = {"ca_file": options.tls_ca_file, "client_cert": options.tls_cert, "client_key": options.tls_key}
    settings = {f"tls_{name}": str(require_file(path)) for name, path in files.items() if path}
    if options.scheduler is None:
        if settings or options.allow_unencrypted:
            raise InputError("the TLS options and --allow-unencrypted need --scheduler")
        return {}
    from voxbook.jobs.cluster import Security

    security = Security(require_encryption=True, **settings) if settings else None
    return {"scheduler": options.scheduler, "security": security, "allow_unencrypted": options.allow_unencrypted}


def add_transform_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("transform", type=Path, metavar="TRANSFORM", help="such as transform.h5 from register")
    add_matrix_argument(parser)


def add_settings_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--model",
        choices=("auto", "rigid", "affine", "bspline", "diffeomorphic"),
        default="auto",
        type=str.lower,
        help="default: auto, which chooses rigid, bspline or diffeomorphic from the images",
    )
    parser.add_argument(
        "--stiffness",
        type=parse_positive_number,
        metavar="X",
        help="of the spline: 0.1 is soft; default: chosen from the data",
    )
    parser.add_argument(
        "--knot-spacing",
        type=parse_positive_number,
        metavar="MM",
        help="of the spline; default: a sixteenth of the field of view",
    )
    add_fill_argument(parser)
    add_matrix_argument(parser)
    add_device_argument(parser)
    parser.add_argument("--no-report", dest="report", action="store_false", help=f"skip {REPORT} and any preview")


def get_settings(options: argparse.Namespace) -> dict[str, Any]:
    return {field.name: getattr(options, field.name) for field in fields(Settings)}


def parse_positive_number(text: str) -> float:
    if not 0 < float(text) < inf:
        raise ValueError(text)
    return float(text)
