"""Refusing work that cannot fit in memory, before any of it is allocated."""

from contextlib import suppress
from functools import cache
from pathlib import Path

from voxbook.base.errors import InputError

PROCESS_BYTES = 8 * 10**8  # Python with torch and numba loaded
_CGROUP_LIMIT_FILES = "memory.max", "memory/memory.limit_in_bytes"  # versions 2 and 1


@cache
def get_memory_limit() -> int:
    """The smallest of the physical memory, the limits of this process's cgroups, and its address-space limit."""
    import psutil

    limits, groups = [psutil.virtual_memory().total], [Path()]
    with suppress(OSError):  # batch schedulers set the limit on a nested group
        lines = Path("/proc/self/cgroup").read_text().splitlines()
        groups += [
            group for line in lines for leaf in [Path(line.split(":", 2)[2][1:])] for group in (leaf, *leaf.parents)
        ]
    for group in set(groups):
        for file in map(Path, _CGROUP_LIMIT_FILES):
            with suppress(OSError, ValueError):  # absent, or "max"
                limits.append(int(Path("/sys/fs/cgroup", file.parent, group, file.name).read_text()))
    if hasattr(psutil, "RLIMIT_AS"):
        limits.append(psutil.Process().rlimit(psutil.RLIMIT_AS)[0])
    return min(limit for limit in limits if limit > 0)


def check_memory(byte_count: float, task: str) -> None:
    """Raise unless `task`, which allocates about `byte_count` bytes, fits."""
    required, limit = byte_count + PROCESS_BYTES, get_memory_limit()
    if required > limit:
        raise InputError(
            f"{task} needs about {required / 1e9:.1f} GB of memory, but the limit here is {limit / 1e9:.1f} GB: "
            "crop or downsample the input"
        )
