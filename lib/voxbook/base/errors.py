"""User-facing errors and warnings."""

import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path

_PACKAGE_DIRECTORY = str(Path(__file__).parent.parent)
_collected_warnings = ContextVar[list[tuple[type[Warning], str]] | None]("collected_warnings", default=None)


class InputError(ValueError):
    """An input that cannot be used. The message is one line that names the cause."""


class InputWarning(UserWarning):
    """An input was used, but in a way that its user may not expect. The message is one line."""


@contextmanager
def prefix_errors(prefix: str) -> Iterator[None]:
    """Prepend `prefix` to the message of an `InputError`."""
    try:
        yield
    except InputError as error:
        raise InputError(f"{prefix}: {error}") from error.__cause__


@contextmanager
def replace_errors(message: str) -> Iterator[None]:
    """Raise `InputError(message)` for any error of a file parser, as each codec has exception types of its own."""
    try:
        yield
    except (InputError, MemoryError, PermissionError, ImportError):
        raise
    except Exception as error:
        raise InputError(message) from error


@contextmanager
def collect_warnings() -> Iterator[list[tuple[type[Warning], str]]]:
    """Divert this thread's `emit_warning` calls into a list. Unlike `warnings.catch_warnings`, this is thread-safe."""
    collected: list[tuple[type[Warning], str]] = []
    token = _collected_warnings.set(collected)
    try:
        yield collected
    finally:
        _collected_warnings.reset(token)


def emit_warning(message: str, category: type[Warning] = InputWarning) -> None:
    """Warn at the caller's line. Unlike `warnings.warn`, this is shown on every call, such as each pair of a loop."""
    if (collected := _collected_warnings.get()) is not None:
        return collected.append((category, message))
    frame = sys._getframe()
    while frame.f_back and frame.f_code.co_filename.startswith(_PACKAGE_DIRECTORY):
        frame = frame.f_back
    warnings.warn_explicit(message, category, frame.f_code.co_filename, frame.f_lineno, frame.f_globals.get("__name__"))
