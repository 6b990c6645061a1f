"""What every image reader returns: a file whose header has been read, and whose voxels have not."""

import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from math import prod
from pathlib import Path

import numpy as np

from voxbook.base.errors import InputError
from voxbook.geometry.grid import NiftiGeometry
from voxbook.geometry.image import Metadata
from voxbook.io.limits import check_read_memory, check_size

RAS = np.diag([-1.0, -1, 1, 1])  # converts homogeneous LPS points to RAS ones, and back

# Spellings are in lower case, without a plural s. "µ" is both the micro sign and the Greek letter.
_MILLIMETRES_PER_UNIT = {
    name: millimetres
    for names, millimetres in {
        "å angstrom": 1e-7,
        "nm nanometer nanometre": 1e-6,
        "um µm μm micron micrometer micrometre": 1e-3,
        "mm millimeter millimetre": 1.0,
        "cm centimeter centimetre": 10.0,
        "inch in": 25.4,
        "m meter metre": 1e3,
        "pixel px unknown a.u. a.u": 1.0,
    }.items()
    for name in names.split()
}
_SECONDS_PER_UNIT = {"ms": 1e-3, "msec": 1e-3, "millisecond": 1e-3, "min": 60.0, "minute": 60.0, "hour": 3600.0}


@dataclass(frozen=True, eq=False)
class ImageFile:
    """An image file of any format and number of axes.

    Attributes:
        shape: `[t, z, y, x]`, `[z, y, x]` or `[y, x]`. A 2D series has a z axis of length 1.
        to_world: Homogeneous matrix from a voxel index `(x, y, z)` to LPS mm.
        read_array: Reads all voxels: `shape`, plus a last axis if `channel_count` is over 1.
        read_volumes: If the format allows it, reads one time point after another.
        seconds: Between the volumes of a series.
        data_paths: Other files that the voxels or the geometry come from.
    """

    shape: tuple[int, ...]
    dtype: np.dtype
    to_world: np.ndarray
    read_array: Callable[[], np.ndarray]
    read_volumes: Callable[[], Iterator[np.ndarray]] | None = None
    channel_count: int = 1
    seconds: float = 1.0
    metadata: Metadata = Metadata()  # noqa: RUF009 (frozen)
    nifti: NiftiGeometry | None = None
    data_paths: Sequence[Path] = ()

    def __post_init__(self) -> None:
        check_size((*self.shape[::-1], *[self.channel_count] * (self.channel_count != 1)))

    @property
    def volume_count(self) -> int:
        return prod(self.shape[:-3])

    def read(self) -> np.ndarray:
        check_read_memory((*self.shape, self.channel_count), self.dtype)
        return self.read_array()


def get_millimetres(unit: str) -> float:
    """The length of a named unit in mm. No name means mm."""
    unescaped = re.sub(r"\\u([0-9A-Fa-f]{4})", lambda match: chr(int(match[1], 16)), unit)  # as ImageJ writes µ and Å
    name = unescaped.strip().lower().removesuffix("s") or "mm"
    if name not in _MILLIMETRES_PER_UNIT:
        raise InputError(f"its length unit {unit!r} is unknown: convert it to mm or µm")
    return _MILLIMETRES_PER_UNIT[name]


def get_seconds(unit: str) -> float:
    """The duration of a named unit in seconds. An unknown name means seconds."""
    return _SECONDS_PER_UNIT.get(unit.strip().lower(), 1.0)


def list_data_paths(header_path: Path, specification: str, following_lines: Sequence[str]) -> list[Path]:
    """The detached data of an NRRD or MetaImage header: one name, `LIST`, or `PATTERN FIRST LAST STEP`."""
    words = specification.split()
    if words[:1] == ["LIST"]:
        names = [line.strip() for line in following_lines if line.strip()]
    elif "%" in specification and len(words) >= 4:
        first, last, step = map(int, words[1:4])
        names = [words[0] % number for number in range(first, last + np.sign(step), step)[: 2**16]]
    else:
        names = [specification.strip()]
    return [header_path.parent / name for name in names]
