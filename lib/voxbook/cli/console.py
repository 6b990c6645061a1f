"""Progress and failure messages of the commands."""

import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any


class Progress:
    """Prints each step to standard error, with the seconds since the command began."""

    def __init__(self) -> None:
        self._start_time = time.perf_counter()

    def __call__(self, step: object) -> None:
        print(f"{time.perf_counter() - self._start_time:5.1f} s  {step}", file=sys.stderr, flush=True)

    @contextmanager
    def report_compilation(self) -> Iterator[None]:
        """Print one line if numba compiles a kernel in the block."""
        from numba.core import event

        progress = self

        class CompilationListener(event.Listener):
            has_reported = False

            def on_start(self, _: Any) -> None:
                if not self.has_reported:
                    progress("compiling for this machine; later runs skip this")
                self.has_reported = True

            def on_end(self, _: Any) -> None:
                pass

        with event.install_listener("numba:compile", CompilationListener()):
            yield


def report_failure(message: str) -> int:
    """Print why a written result is unreliable, and return exit status 1."""
    print(f"voxbook: {message}", file=sys.stderr)
    return 1


def report_folding(progress: Progress, transform: Any, residual: float) -> int:
    """Print an inverse's largest residual in mm, and return the exit status, which is 1 if the transform folds."""
    progress(f"the inverse's largest residual is {residual:.2g} mm")
    return (
        report_failure("the transform folds, so its inverse is wrong near the folds") if transform.has_folding() else 0
    )
