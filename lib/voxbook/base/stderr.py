"""Buffering of file descriptor 2, to which ITK's C libraries print many lines about an unreadable file."""

import os
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from tempfile import TemporaryFile

_LOCK = threading.RLock()  # file descriptor 2 is shared by all threads


@contextmanager
def defer_stderr() -> Iterator[None]:
    """Buffer standard error. It is printed if the block succeeds, and discarded if the block raises."""
    with _LOCK, TemporaryFile() as buffer:
        sys.stderr.flush()
        original = os.dup(2)
        os.dup2(buffer.fileno(), 2)
        try:
            yield
        finally:
            sys.stderr.flush()
            os.dup2(original, 2)
            os.close(original)
        buffer.seek(0)
        print(buffer.read().decode(errors="replace"), end="", file=sys.stderr, flush=True)
