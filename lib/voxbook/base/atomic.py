"""Outputs that are either complete or absent, also after a crash or a power failure, and never replace an input."""

import hashlib
import json
import os
import shutil
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from voxbook.base.errors import InputError
from voxbook.base.locks import OutputLockedError, acquire_lock

AnyPath = str | os.PathLike[str]

_SCRATCH_PREFIX = ".writing-"
_JOURNAL = ".journal"  # in a scratch directory: all of its files are on disk, and these are the renames to make


@contextmanager
def lock_directory(directory: Path, wait: bool = False) -> Iterator[None]:
    """Hold the exclusive write lock of `directory`, and recover the scratch directories of killed writers."""
    with acquire_lock(directory, "directory", directory, wait):
        for scratch in directory.glob(_SCRATCH_PREFIX + "*"):
            key = scratch.name.removeprefix(_SCRATCH_PREFIX)
            with suppress(OutputLockedError), acquire_lock(directory, key, directory):
                _recover(scratch)
        yield


@contextmanager
def stage_outputs(destination: Path, directory: Path, superseded: Collection[str] = ()) -> Iterator[Path]:
    """Yield a scratch directory whose files move into `directory` only if the block ends without an error.

    Args:
        destination: The output as the user named it. It identifies the lock, and replaces scratch paths in errors.
        superseded: Names to remove from `directory` unless the block wrote them. They are also moved in this order.
    """
    key = hashlib.sha256(os.fsencode(destination.name if destination != directory else "")).hexdigest()[:8]
    scratch = directory / f"{_SCRATCH_PREFIX}{key}"
    with acquire_lock(directory, key, destination):
        try:
            _recover(scratch)
            scratch.mkdir()
            yield scratch
            _commit(scratch, list(superseded))
        except InputError as error:
            error.args = (str(error).replace(str(scratch), str(directory)),)
            raise
        except OSError as error:
            if error.errno is None or (error.filename and not Path(error.filename).is_relative_to(scratch)):
                raise
            path = directory / Path(error.filename).name if error.filename and destination == directory else destination
            raise OSError(error.errno, error.strerror, str(path)) from None
        finally:
            _recover(scratch)


@contextmanager
def stage_file(path: AnyPath) -> Iterator[Path]:
    """Yield a scratch path of the same name, which replaces `path` once the block has written it."""
    path = Path(path)
    with stage_outputs(path, path.parent) as scratch:
        yield scratch / path.name


def write_text(path: AnyPath, text: str) -> None:
    with stage_file(path) as scratch:
        scratch.write_text(text, encoding="utf-8", errors="replace", newline="")


def sync_path(path: Path) -> None:
    """Flush a file, or a directory's entries, to the disk. Some systems cannot flush a directory."""
    is_directory = path.is_dir()
    with suppress(*[OSError] * is_directory):
        descriptor = os.open(path, os.O_RDONLY if is_directory else os.O_RDWR)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def _commit(scratch: Path, superseded: list[str]) -> None:
    names = [*sorted({file.name for file in scratch.iterdir()} - set(superseded)), *superseded]
    written = [name for name in names if (scratch / name).exists()]
    for name in names:
        if (scratch.parent / name).is_dir():
            raise InputError(f"cannot write {scratch.parent / name}: a directory has that name")
    for name in written:
        sync_path(scratch / name)
    stale = [name for name in names if name not in written]
    if len(names) > 1:  # a single rename is atomic by itself
        (scratch / _JOURNAL).write_text(json.dumps([written, stale]), encoding="ascii")
        sync_path(scratch / _JOURNAL)
        sync_path(scratch)
    _publish(scratch, written, stale)


def _publish(scratch: Path, written: list[str], stale: list[str]) -> None:
    for name in stale:
        (scratch.parent / name).unlink(missing_ok=True)
    for name in written:
        if (scratch / name).exists():
            (scratch / name).replace(scratch.parent / name)
    sync_path(scratch.parent)
    (scratch / _JOURNAL).unlink(missing_ok=True)


def _recover(scratch: Path) -> None:
    """Finish an interrupted commit, so that two runs' files never mix, and remove the scratch directory."""
    with suppress(FileNotFoundError, NotADirectoryError, ValueError):  # no journal, or a truncated one
        written, stale = json.loads((scratch / _JOURNAL).read_bytes())
        _publish(scratch, *([Path(name).name for name in names] for names in (written, stale)))
    shutil.rmtree(scratch, ignore_errors=True)


def refuse_to_overwrite(outputs: Iterable[Path], inputs: Iterable[Path | None]) -> None:
    def get_identity(path: Path) -> tuple[int, int] | None:
        try:
            status = path.stat()
        except (OSError, ValueError):
            return None
        return status.st_dev, status.st_ino

    sources = {get_identity(source) for source in inputs if source is not None} - {None}
    for output in outputs:
        if get_identity(output) in sources:
            raise InputError(f"{output} is one of the inputs and would be overwritten: choose another output")
