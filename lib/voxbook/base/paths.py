"""Validation of user-supplied paths."""

from pathlib import Path

from voxbook.base.atomic import AnyPath
from voxbook.base.errors import InputError


def require_file(path: AnyPath) -> Path:
    path = Path(path)
    if not path.is_file():
        raise InputError(f"cannot read {path}: {'it is a directory, not a file' if path.is_dir() else 'no such file'}")
    return path


def check_suffix(path: AnyPath, suffixes: tuple[str, ...]) -> None:
    if not Path(path).name.endswith(suffixes):
        raise InputError(f"cannot write {path}: the name must end in {', '.join(suffixes)} (lower case)")
