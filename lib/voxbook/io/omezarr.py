"""OME-Zarr volumes too large for memory: versions 0.4 and 0.5 are read, and 0.4 is written."""

import hashlib
import os
import re
from dataclasses import dataclass
from itertools import product
from math import ceil, gcd
from pathlib import Path
from typing import Any

import numpy as np

from voxbook.base.atomic import sync_path
from voxbook.base.errors import InputError, replace_errors
from voxbook.base.extras import require_extra

with require_extra("surfaces"):
    import zarr

LEVEL_COUNT = 6
MAX_VOXELS = 2**47  # ten times the largest scans of whole scrolls
_CHUNK_SIDE = 96  # voxels, unless a block is small enough to be one chunk


@dataclass(frozen=True)
class ZarrVolume:
    """The finest level of a volume. `spatial_metadata` holds its NGFF axes and image-level transforms."""

    path: Path
    shape: tuple[int, ...]
    scale: list[float]
    origin: list[float]
    spatial_metadata: dict[str, Any]

    @classmethod
    def open(cls, path: Path) -> "ZarrVolume":
        """Axes before the last three, such as time and channel, must have a length of 1."""
        with replace_errors(f"cannot read {path}: it is not a multiscale OME-Zarr of version 0.4 or 0.5"):
            attributes = _read_attributes(path)
            if "bioformats2raw.layout" in attributes:  # it holds one image per series
                attributes = _read_attributes(path := path / "0")
            image = attributes["multiscales"][0]
            level = image["datasets"][0]
            array, transforms = zarr.open_array(path / level["path"], mode="r"), _get_spatial_transforms(level)
            scale, origin = (
                {transform["type"]: transform[transform["type"]] for transform in transforms}.get(key)
                for key in _TRANSFORM_TYPES
            )
            spatial_metadata = {"axes": image["axes"][-3:]} | (
                {_TRANSFORMS_KEY: _get_spatial_transforms(image)} if _TRANSFORMS_KEY in image else {}
            )
            is_spatial = all(axis.get("type", "space") == "space" for axis in spatial_metadata["axes"])
        if array.ndim < 3 or not is_spatial or set(array.shape[:-3]) - {1} or array.dtype.kind not in "uif":
            raise InputError(f"{path} holds {array.dtype} of the shape {array.shape}, but one grey volume is needed")
        if not 0 < array.size <= MAX_VOXELS:
            raise InputError(f"{path} declares {array.size:,} voxels, but it must have from 1 to {MAX_VOXELS:,}")
        _check_chunks_exist(path / level["path"], array)
        return cls(
            (path / level["path"]).resolve(),
            array.shape[-3:],
            scale or [1.0] * 3,
            origin or [0.0] * 3,
            spatial_metadata,
        )

    def read(self, box: tuple[slice, ...]) -> np.ndarray:
        array = zarr.open_array(self.path, mode="r")
        with replace_errors(f"cannot read {self.path}: a chunk near {[span.start for span in box]} is damaged"):
            voxels = np.asarray(array[(0,) * (array.ndim - 3) + box])
        if voxels.dtype.kind == "f" and not np.isfinite(voxels).all():
            raise InputError(f"{self.path} has voxels that are not finite")
        return voxels

    def compute_fingerprint(self) -> str:
        """A digest of its files' names, sizes and modification times, since reading them all could take hours."""
        digest = hashlib.sha256()
        for directory, subdirectories, names in os.walk(self.path):
            subdirectories.sort()
            for file in (Path(directory, name) for name in sorted(names)):
                status = file.stat()
                digest.update(repr((file.relative_to(self.path).parts, status.st_size, status.st_mtime_ns)).encode())
        return digest.hexdigest()


_TRANSFORMS_KEY, _TRANSFORM_TYPES = "coordinateTransformations", ("scale", "translation")


def _read_attributes(path: Path) -> Any:
    attributes = zarr.open_group(path, mode="r").attrs.asdict()
    return attributes.get("ome", attributes)


def _check_chunks_exist(path: Path, array: Any) -> None:
    """zarr reads an absent chunk as zeros, so a wrong separator or an empty download would give a blank volume."""
    key_pattern = re.escape(array.metadata.encode_chunk_key((0,) * array.ndim)).replace("0", r"\d+")
    for directory, _, names in os.walk(path, followlinks=True):
        if any(re.fullmatch(key_pattern, Path(directory, name).relative_to(path).as_posix()) for name in names):
            return
    raise InputError(
        f"{path} has no chunk files under the names that its metadata gives. If they lie in subdirectories, add "
        '"dimension_separator": "/" to its .zarray'
    )


def _get_spatial_transforms(metadata: dict[str, Any]) -> list[dict[str, Any]]:
    return [
        {"type": transform["type"], transform["type"]: transform[transform["type"]][-3:]}
        for transform in metadata.get(_TRANSFORMS_KEY, [])
    ]


def create_pyramid(path: Path, like: ZarrVolume, block: int) -> None:
    """Create empty uint8 levels with the geometry of `like`. Blocks of side `block` share no chunk on any level."""
    group = zarr.open_group(path, mode="a", zarr_format=2)
    datasets: list[Any] = []
    for level in range(LEVEL_COUNT):
        factor, side = 2**level, block >> level
        chunk = side if side <= 1.5 * _CHUNK_SIDE else max(gcd(side, _CHUNK_SIDE), side // gcd(side, 4))
        group.create_array(
            str(level),
            shape=tuple(ceil(size / factor) for size in like.shape),
            chunks=(chunk,) * 3,
            dtype=np.uint8,
            fill_value=0,
            chunk_key_encoding={"name": "v2", "separator": "/"},
            overwrite=True,
        )
        scale = np.multiply(like.scale, factor)
        transforms = zip(_TRANSFORM_TYPES, (scale, like.origin + (scale - like.scale) / 2), strict=True)
        datasets.append(
            {"path": str(level), _TRANSFORMS_KEY: [{"type": key, key: vector.tolist()} for key, vector in transforms]}
        )
    group.attrs["multiscales"] = [dict(like.spatial_metadata, version="0.4", name="sheets", datasets=datasets)]
    for file in (*path.glob("*/.z*"), *path.glob("[0-9]"), *path.glob(".z*"), path):
        sync_path(file)


def write_block(path: Path, corner: tuple[int, ...], voxels: np.ndarray) -> None:
    """Write `voxels` at `corner` into every level, downsampling by 2 × 2 × 2 means, and flush the chunks."""
    for level in range(LEVEL_COUNT):
        box = tuple(
            slice(start >> level, (start >> level) + size) for start, size in zip(corner, voxels.shape, strict=True)
        )
        array = zarr.open_array(path / str(level), mode="r+")
        array[box] = voxels
        ranges = (range(s.start // side, (s.stop - 1) // side + 1) for s, side in zip(box, array.chunks, strict=True))
        keys = [Path(array.metadata.encode_chunk_key(index)) for index in product(*ranges)]
        for entry in {*keys, *(parent for key in keys for parent in key.parents)}:
            if (file := path / str(level) / entry).exists():  # a chunk of zeros is not stored
                sync_path(file)
        sums = np.pad(voxels, [(0, size % 2) for size in voxels.shape], "edge").astype(np.uint16)
        for _ in range(3):
            sums = np.moveaxis(sums[::2] + sums[1::2], 0, -1)
        voxels = ((sums + 4) // 8).astype(np.uint8)
