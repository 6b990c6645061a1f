"""One writer per output, by an operating-system lock that is released when its process dies."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from voxbook.base.errors import InputError


class OutputLockedError(InputError):
    """Another process or thread is writing the output."""


@contextmanager
def acquire_lock(directory: Path, key: str, output: Path, wait: bool = False) -> Iterator[None]:
    """Hold the lock named `key` in `directory`, which is created if necessary and removed again if it stays empty.

    Args:
        output: The path that errors name.
        wait: Whether to block until the lock is free, instead of raising `OutputLockedError`.
    """
    from filelock import FileLock, Timeout  # slow to import

    if directory.is_file():
        raise InputError(f"cannot write into {directory}: it is a file, not a directory")
    is_new, lock_path = not directory.exists(), directory / f".lock-{key}"
    lock = FileLock(lock_path, timeout=-1 if wait else 0, thread_local=False)
    try:
        directory.mkdir(parents=True, exist_ok=True)
        lock.acquire()
    except Timeout:
        raise OutputLockedError(f"another process is writing {output}: wait for it, or choose another output") from None
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(output)) from None
    try:
        yield
    finally:
        with suppress(OSError):  # before the release: filelock retries if the file that it locked was unlinked
            lock_path.unlink()
        lock.release()
        if is_new:
            with suppress(OSError):  # it is not empty
                directory.rmdir()
