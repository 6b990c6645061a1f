"""The `voxbook` command. Each command's module imports the library only once it runs, so `--help` is instant."""

import argparse
import signal
import sys
import threading
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from voxbook import __version__
from voxbook.base.errors import InputError
from voxbook.base.extras import MissingExtraError
from voxbook.cli import apply, batch, demo, evaluate, export, jacobian, match, points, register, surface
from voxbook.cli.options import add_commands

_BAD_INPUT, _INTERRUPTED, _TERMINATED = 2, 128 + signal.SIGINT, 128 + signal.SIGTERM
_ALLOCATION_FAILURES = "can't allocate memory", "out of memory"  # in torch's RuntimeError


class _TerminationRequest(KeyboardInterrupt):
    """SIGTERM, raised so that it cleans up as Ctrl-C does."""


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        prog="voxbook", description="Register scans of different modalities, without training."
    )
    parser.add_argument("--version", action="version", version=f"voxbook {__version__}")
    add_commands(parser, register, batch, apply, evaluate, points, jacobian, export, match, surface, demo)
    try:
        options = parser.parse_args(arguments)
        with _configure_process():
            return int(options.run(options))
    except (InputError, MissingExtraError, OSError) as error:
        message, status = str(error), _BAD_INPUT
    except (MemoryError, RuntimeError) as error:
        if isinstance(error, RuntimeError) and not any(text in str(error) for text in _ALLOCATION_FAILURES):
            raise
        message, status = "out of memory: crop or downsample the input", _BAD_INPUT
    except KeyboardInterrupt as error:
        message, status = "interrupted", _TERMINATED if isinstance(error, _TerminationRequest) else _INTERRUPTED
    print(f"voxbook: {message}", file=sys.stderr)
    return status


@contextmanager
def _configure_process() -> Iterator[None]:
    """Print each warning once and as one line, print any file name, and raise on SIGTERM."""
    shown: set[str] = set()

    def show_warning(message: Warning | str, category: type[Warning], *_: Any, **__: Any) -> None:
        if str(message) not in shown and category.__name__ != "FoldingWarning":  # commands report that themselves
            print(f"voxbook: warning: {message}", file=sys.stderr)
        shown.add(str(message))

    def raise_termination(*_: Any) -> None:
        raise _TerminationRequest

    if hasattr(sys.stdout, "reconfigure"):
        sys.stdout.reconfigure(errors="surrogateescape")
    is_main_thread = threading.current_thread() is threading.main_thread()
    original_handler = signal.signal(signal.SIGTERM, raise_termination) if is_main_thread else None
    try:
        with warnings.catch_warnings():
            warnings.showwarning = show_warning
            yield
    finally:
        if original_handler is not None:
            signal.signal(signal.SIGTERM, original_handler)
