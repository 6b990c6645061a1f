"""NRRD files, through pynrrd. ITK's reader ignores their units and leaves vectors in the file's own frame."""

import io
import re
from dataclasses import replace
from math import prod
from pathlib import Path
from typing import Any

import nrrd
import numpy as np

from voxbook.base.errors import InputError, replace_errors
from voxbook.geometry.image import Metadata
from voxbook.io.image_file import ImageFile, get_millimetres, get_seconds, list_data_paths
from voxbook.io.itk import open_itk
from voxbook.io.limits import DAMAGED

_SIGNS_TO_LPS = {"ras": (-1, -1, 1), "las": (1, -1, 1)}  # any other space is taken as LPS, as ITK takes it
_SPATIAL_KINDS, _SERIES_KINDS = ("domain", "space", "???", "none"), ("list", "time")


def read_header(path: Path) -> tuple[dict[str, Any], list[Path]]:
    """The header's fields, and the paths of any detached data."""
    with replace_errors(DAMAGED), path.open("rb") as file:
        lines = []
        while (line := file.readline(2**16)).strip():
            is_vector_field = line.startswith((b"space directions", b"space origin", b"measurement frame"))
            # pynrrd splits vectors at every space.
            lines.append(re.sub(rb"(?<=[(,])[ \t]+|[ \t]+(?=[,)])", b"", line) if is_vector_field else line)
            if line.replace(b" ", b"").lower().startswith(b"datafile:list"):  # file names follow, one per line
                break
        header = nrrd.read_header(line.decode(errors="replace") for line in lines)
        specification = header.get("data file", header.get("datafile", ""))
        following_lines = file.read().decode().splitlines() if specification.startswith("LIST") else []
        return header, list_data_paths(path, specification, following_lines) if specification else []


def get_signs_to_lps(header: dict[str, Any]) -> np.ndarray:
    words = header.get("space", "").lower().split("-")
    initials = "".join(word[:1] for word in words) if len(words) > 1 else words[0]
    return np.array(_SIGNS_TO_LPS.get(initials[:3], (1, 1, 1)), float)


def open_nrrd(path: Path, is_field: bool = False) -> ImageFile:
    """With `is_field`, the axis that is not spatial holds channels, whatever its kind."""
    header, data_paths = read_header(path)
    with replace_errors(DAMAGED):
        sizes, dtype = header["sizes"].tolist(), nrrd.reader._determine_datatype(header)
        kinds = [kind.lower() for kind in header.get("kinds", ["domain"] * len(sizes))]
        directions = header.get(
            "space directions", np.eye(len(sizes)) * np.nan_to_num(header.get("spacings", 1), nan=1)
        )
        has_direction = [row is not None and np.isfinite(row).all() for row in directions]
        spatial_axes = [axis for axis, kind in enumerate(kinds) if kind in _SPATIAL_KINDS and has_direction[axis]][:3]
        other_axes = [axis for axis in range(len(sizes)) if axis not in spatial_axes and sizes[axis] > 1]
        is_time = {
            axis: kinds[axis] in _SERIES_KINDS or (kinds[axis] in _SPATIAL_KINDS and axis > 0) for axis in other_axes
        }
        time_axes, channel_axes = (
            [axis for axis in other_axes if (is_time[axis] and not is_field) == flag] for flag in (1, 0)
        )
        if len(time_axes) > 1 or len(channel_axes) > 1 or len(spatial_axes) < 2:
            raise InputError(
                f"its axes are {', '.join(kinds)}, but 2 or 3 spatial ones with time or channels are needed"
            )
        to_world = _build_matrix(header, np.array([directions[axis] for axis in spatial_axes]), spatial_axes)
        seconds = _get_time_step(header, time_axes[0]) if time_axes else 1.0
    size = [sizes[axis] for axis in spatial_axes] + [1] * (len(to_world) - 1 - len(spatial_axes))
    shape = tuple(([*size, 1][:3] + [sizes[axis] for axis in time_axes] if time_axes else size)[::-1])
    channel_kind, channel_count = (kinds[channel_axes[0]], sizes[channel_axes[0]]) if channel_axes else ("", 1)
    kept_count = {"complex": 1, "rgba-color": min(channel_count, 3)}.get(channel_kind, channel_count)

    def read_array() -> np.ndarray:
        with replace_errors(DAMAGED):
            array = _read_data(path, header, data_paths, prod(sizes) * dtype.itemsize)
        order = [*time_axes, *spatial_axes[::-1], *channel_axes]
        array = np.moveaxis(array, order, range(len(order))).reshape(*shape, channel_count)
        if channel_kind == "complex":
            return array[..., 0] + 1j * array[..., 1]
        return array[..., :kept_count] if channel_count > 1 else array[..., 0]

    is_color = "rgb" in channel_kind or (dtype == np.uint8 and channel_count in (3, 4))
    if len(data_paths) > 1 or header["encoding"] == "hex":  # pynrrd reads neither
        return replace(open_itk(path, "NrrdImageIO"), to_world=to_world, data_paths=data_paths)
    return ImageFile(
        shape,
        dtype,
        to_world,
        read_array,
        channel_count=kept_count,
        seconds=seconds,
        metadata=Metadata(is_color=bool(is_color)),
        data_paths=data_paths,
    )


def _read_data(path: Path, header: dict[str, Any], data_paths: list[Path], byte_count: int) -> np.ndarray:
    """The voxels, with the fastest axis first. Raw data may be followed by one line ending."""
    header = {key: value for key, value in header.items() if key not in ("data file", "datafile")}
    with (data_path := data_paths[0] if data_paths else path).open("rb") as file:
        while not data_paths and file.readline().strip():
            pass
        if header["encoding"] == "raw" and data_path.stat().st_size - file.tell() - byte_count in (1, 2):
            content = file.read()
            if content[byte_count:] in (b"\n", b"\r\n"):
                return nrrd.read_data(header, io.BytesIO(content))  # from memory, pynrrd reads only `byte_count`
            file.seek(-len(content), io.SEEK_CUR)
        return nrrd.read_data(header, file)


def get_unit_scale(header: dict[str, Any], dim: int) -> np.ndarray:
    """Millimetres per unit along each axis of the file's space."""
    return np.array([get_millimetres(unit) for unit in header.get("space units", [""] * dim)[:dim]])


def _get_time_step(header: dict[str, Any], axis: int) -> float:
    """Seconds between the samples of `axis`, or 1 if the header gives none."""
    step = float(header["spacings"][axis]) if "spacings" in header else np.nan
    return step * get_seconds(header["units"][axis] if "units" in header else "") if step > 0 else 1.0


def _build_matrix(header: dict[str, Any], directions: np.ndarray, spatial_axes: list[int]) -> np.ndarray:
    """From an index to LPS mm. A 2D image in a 3D space gets its normal as a third axis."""
    origin = header.get("space origin", np.zeros(3))
    if "space directions" not in header:
        axis_count = directions.shape[1]
        units = [get_millimetres(header.get("units", [""] * axis_count)[axis]) for axis in spatial_axes]
        directions = directions[:, spatial_axes] * units
        if "axis mins" in header:  # of the first sample if it is a node, and otherwise of its lower edge
            is_cell = np.array(header.get("centerings", ["cell"] * axis_count))[spatial_axes] != "node"
            origin = header["axis mins"][spatial_axes] * units + is_cell * directions.diagonal() / 2
    dim = min(directions.shape[1], 3)
    scale = get_signs_to_lps(header)[:dim] * get_unit_scale(header, dim)
    columns = list(directions[:, :dim] * scale)
    if len(columns) < dim:
        columns.append(np.cross(*columns) / np.linalg.norm(np.cross(*columns)))
    to_world = np.eye(dim + 1)
    to_world[:-1] = np.column_stack([*columns, np.nan_to_num(origin[:dim]) * scale])
    return to_world
