"""A Sphinx extension that stops a plain `jupyter-book build .`, which would show chapters that were never run."""

from pathlib import Path
from typing import Any


def setup(app: Any) -> dict[str, bool]:
    if not (Path(app.srcdir) / "chapters-were-run").exists():
        raise SystemExit("The chapters must be run and checked first. Build the book with: python run.py book")
    return {"parallel_read_safe": True}
