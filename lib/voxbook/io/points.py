"""Landmarks in tables, in 3D Slicer's markups and in elastix's point files."""

import json
import re
from copy import deepcopy
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from voxbook.base.atomic import AnyPath, write_text
from voxbook.base.errors import InputError, emit_warning
from voxbook.base.paths import check_suffix
from voxbook.base.tables import Table, format_csv, parse_table, read_text
from voxbook.io.transforms import TransformSource, as_transform

SUFFIXES = (".csv", ".tsv", ".fcsv", ".json", ".txt")
_SIGNS = {"lps": np.array([1.0, 1, 1]), "ras": np.array([-1.0, -1, 1])}
_AXIS_COLUMNS = (
    *([axis + unit for axis in axes] for axes in ("lps", "ras", "xyz", "xy") for unit in ("", "_mm")),
    ["axis_2", "axis_1", "axis_0"],  # napari counts from the slowest array axis
    ["axis_1", "axis_0"],
)
_LABEL_COLUMNS = ("label", "name", "id")
_MISSING_VALUES = {"", "n/a", "na", "nan"}
_UNPLACED_VALUES = {"defined": ("0", "false"), "position_status": ("0", "3")}  # Slicer's undefined and missing
_FCSV_COLUMNS = "id,x,y,z,ow,ox,oy,oz,vis,sel,lock,label,desc,associatedNodeID"
_FCSV_UNNAMED_COLUMNS = ["position_status", "auto_created"]  # later versions of Slicer leave them out of the header
_SCHEMA = (
    "https://raw.githubusercontent.com/Slicer/Slicer/main/Modules/Loadable/Markups/Resources/Schema/"
    "markups-schema-v1.0.0.json#"
)


@dataclass(frozen=True, eq=False)
class _Source:
    """Everything in a landmark file, with one row for each point, placed or not.

    Attributes:
        axes: The columns that hold x, y and perhaps z.
        markups: The document, if it was a Slicer markups file.
    """

    header: list[str]
    rows: list[list[str]]
    axes: list[int]
    labels: list[str]
    is_placed: list[bool]
    markups: Any = None


@dataclass(frozen=True, eq=False)
class Points:
    """The placed landmarks of a file. Its other contents, such as unplaced points, are kept for saving.

    Attributes:
        positions: `(n, 2 or 3)` in LPS mm, whichever frame the file used.
        frame: `"lps"` or `"ras"`: the file's, in which they are saved again.
    """

    positions: np.ndarray
    labels: list[str]
    frame: str
    _source: _Source

    def moved(self, transform: TransformSource) -> "Points":
        """Each point x at `T(x)`: from fixed to moving space, or with the inverse, back.

        An `InputWarning` counts any points outside a deformation's domain, which only the affine part moves.
        """
        transform, positions = as_transform(transform), self.positions.copy()
        if positions[:, transform.dim :].any():
            raise InputError("the transform is 2D, but the points have a z that is not 0: give the slice's own x and y")
        with torch.no_grad():
            points = torch.from_numpy(self.positions[:, : transform.dim])
            positions[:, : transform.dim] = transform(points).numpy(force=True)
            if outside_count := int(transform.find_outside_points(points).sum()):
                emit_warning(
                    f"{outside_count} of {len(points)} points lie outside the deformation's domain, "
                    "so only the affine part moves them"
                )
        return replace(self, positions=positions)


def load_points(path: AnyPath, frame: str | None = None, *, default_frame: str = "") -> Points:
    """Read a table, Slicer's `.mrk.json` or `.fcsv`, or elastix's points.

    Args:
        frame: `"lps"` or `"ras"`, if the file does not state it.
        default_frame: Applies only if neither the file nor `frame` gives one.
    """
    if frame is not None and str(frame).lower() not in _SIGNS:
        raise InputError(f"unknown frame {frame!r}: choose lps or ras")
    path, text = Path(path), read_text(path)
    if path.suffix.lower() == ".json":
        positions, stated_frame, source = _parse_markups(path, text)
    else:
        positions, stated_frame, source = _parse_point_table(path, _convert_elastix(path, text) or text)
    if not len(positions):
        raise InputError(f"{path} has no placed points")
    frames = {stated_frame, (frame or "").lower()} - {""}
    if not frames and not source.header[source.axes[0]].lower().startswith("axis"):
        frames = {default_frame} - {""}
    if not frames and source.header[source.axes[0]].lower().startswith("axis"):
        raise InputError(
            f"{path} holds napari's array indices. If the image has 1 mm pixels at the origin, as a PNG has, give "
            "--frame lps; otherwise convert the indices to mm first"
        )
    if not frames:
        raise InputError(
            f"{path} does not state its coordinate frame: give --frame lps (ITK, ANTs, DICOM) or --frame ras "
            "(NIfTI, FSL, FreeSurfer, Slicer's screen), or name the columns l, p, s or r, a, s"
        )
    if len(frames) > 1:
        raise InputError(f"{path} states that its points are in {stated_frame.upper()}, not in {str(frame).upper()}")
    if not np.isfinite(positions).all():
        raise InputError(f"{path} holds a position that is not finite")
    frame = frames.pop()
    labels = [label for label, is_placed in zip(source.labels, source.is_placed, strict=True) if is_placed]
    return Points(positions * _SIGNS[frame][: positions.shape[1]], labels, frame, source)


def save_points(points: Points, path: AnyPath) -> None:
    """Write `.csv`, `.tsv`, `.mrk.json`, `.fcsv` or elastix's `.txt` atomically.

    A file of the kind that was read keeps its other contents, and an unplaced point stays unplaced.
    """
    check_suffix(path, SUFFIXES)
    source, suffix = points._source, Path(path).suffix
    placed = iter(((points.positions * _SIGNS[points.frame][: len(source.axes)]).round(6) + 0.0).tolist())
    positions = [next(placed) if is_placed else None for is_placed in source.is_placed]
    rows: list[list[Any]] = deepcopy(source.rows)
    for row, position in zip(rows, positions, strict=True):
        for column, value in zip(source.axes, position or (), strict=False):
            row[column] = value
    if suffix == ".json":
        text = json.dumps(_build_markups(points, positions), indent=2) + "\n"
    elif suffix == ".fcsv":
        text = _format_fcsv(points, positions, rows)
    elif suffix == ".txt":
        if None in positions:
            raise InputError(f"cannot write {path}: elastix's format cannot hold an unplaced point, as .csv can")
        text = f"point\n{len(positions)}\n" + "".join(" ".join(f"{x:.6f}" for x in p) + "\n" for p in points.positions)
    else:
        text = format_csv([source.header, *rows], separator="\t" if suffix == ".tsv" else ",")
    write_text(path, text)


def _format_fcsv(points: Points, positions: list[Any], rows: list[list[Any]]) -> str:
    source = points._source
    if source.header[-2:] == _FCSV_UNNAMED_COLUMNS:  # it was read from such a file
        names = dict(zip(source.axes, "xyz", strict=False))
        columns = ",".join(names.get(index, name) for index, name in enumerate(source.header[:-2]))
        rows = [row if any(row[-2:]) else row[:-2] for row in rows]
    else:
        columns, rows = _FCSV_COLUMNS, []
        for number, (position, label) in enumerate(zip(positions, source.labels, strict=True)):
            coordinates, status = [*(position or (0, 0)), 0][:3], [] if position else [0, 0]
            rows.append([number, *coordinates, 0, 0, 0, 1, 1, 1, 0, label, "", "", *status])
    header = (
        f"# Markups fiducial file version = 4.13\n# CoordinateSystem = {points.frame.upper()}\n# columns = {columns}\n"
    )
    return header + format_csv(rows, for_spreadsheets=False)


def _convert_elastix(path: Path, text: str) -> str | None:
    """elastix's input points, or transformix's output points, as the text of a table. None for any other file."""
    if outputs := re.findall(r"^Point\b.*;\s*OutputPoint = \[(.*?)\]", text, re.M):
        rows = [row.split() for row in outputs]
    elif header := re.match(r"\s*(point|index)?\s*?^\s*(\d+)\s*$", text, re.M | re.I):
        numbers, count = text[header.end() :].split(), int(header[2])
        if len(numbers) not in (2 * count, 3 * count) or not count:
            if header[1] is None:
                return None
            raise InputError(f"{path} declares {count} points, but holds {len(numbers)} coordinates")
        if (header[1] or "index").lower() == "index":
            raise InputError(f"{path} holds elastix's voxel indices: convert them to mm, under a first line of 'point'")
        rows = np.reshape(numbers, (count, -1)).tolist()
    else:
        return None
    return "# CoordinateSystem = LPS\n" + "\n".join(map("\t".join, ["xyz"[: len(rows[0])], *rows]))


def _parse_point_table(path: Path, text: str) -> tuple[np.ndarray, str, _Source]:
    """The placed positions as stored in the file, and the frame that it names, if any."""

    def find_axes(keys: set[str]) -> list[str]:
        return next((names for names in _AXIS_COLUMNS if keys.issuperset(names)), [])

    header_pattern = r"^#\s*columns\s*=\s*([^\r\n]*)"  # an .fcsv's header is a comment
    if header := re.search(r"^#\s*columns\s*=\s*(label|name)\b", text, re.M):  # a label such as #1 is not a comment
        text = text[: header.end()] + re.sub(r'^#[^\s#,"][^\r\n,"]*(?=,)', r'"\g<0>"', text[header.end() :], flags=re.M)
    text = re.sub(header_pattern, ",".join([r"\1", *_FCSV_UNNAMED_COLUMNS]), text, count=1, flags=re.M)
    table = parse_table(path, text, lambda keys: bool(find_axes(keys)), "the columns x, y, z or l, p, s or r, a, s")
    axes = find_axes(set(table.keys))
    if "axis_3" in table.keys:
        raise InputError(f"{path} has more than three axes: remove the columns that are not z, y and x")
    for line, unit in (*table.get_column("unit").items(), *table.get_column("units").items()):
        if unit.lower() not in _MISSING_VALUES and not re.fullmatch(r"mm|millimet(er|re)s?", unit, re.I):
            raise table.create_error(line, f"the unit is {unit!r}: convert the coordinates to mm, or rename the column")
    frame, names, columns = "".join(key[0] for key in axes), list(table.names), list(map(table.keys.index, axes))
    stated = re.findall(r"^#\s*CoordinateSystem\s*=\s*(\w+)", table.preamble, re.M | re.I)
    stated_frame = {"0": "ras", "1": "lps"}.get(stated[0], stated[0].lower()) if stated else ""
    if frame in _SIGNS and stated and stated_frame != frame:
        raise InputError(f"{path} has the columns {', '.join(frame)}, but its CoordinateSystem is {stated[0]}")
    if frame not in _SIGNS:
        frame = stated_frame
        if stated and frame not in _SIGNS:
            raise InputError(
                f"{path} is in the coordinate system {stated[0]}, but millimetres in LPS or RAS are needed"
            )
        for column, letter in zip(columns, frame * (len(axes) == 3), strict=False):
            names[column] = letter  # so that a plain table of these points still states the frame
    labels = table.get_column(next((key for key in _LABEL_COLUMNS if key in table.keys), ""))
    last_line, last_label = list(labels.items())[-1]
    if last_label.casefold() in ("total", "sum", "mean", "average"):
        raise table.create_error(last_line, f"{last_label!r} looks like a spreadsheet's summary: remove or rename it")
    is_placed = _find_placed_rows(table, axes)
    positions = np.array(table.parse_numbers(axes, [line for line in table.rows if is_placed[line]])).T
    rows = list(table.rows.values())
    return positions, frame, _Source(names, rows, columns, list(labels.values()), list(is_placed.values()))


def _find_placed_rows(table: Table, axes: list[str]) -> dict[int, bool]:
    coordinates, flags = list(map(table.get_column, axes)), {key: table.get_column(key) for key in _UNPLACED_VALUES}
    return {
        line: any(column[line].lower() not in _MISSING_VALUES for column in coordinates)
        and not any(flags[key][line].lower() in values for key, values in _UNPLACED_VALUES.items())
        for line in table.rows
    }


def _list_control_points(document: Any) -> list[dict[str, Any]]:
    return [point for markup in document["markups"] for point in markup.get("controlPoints", [])]


def _parse_markups(path: Path, text: str) -> tuple[np.ndarray, str, _Source]:
    try:
        document = json.loads(text)
        markups, points = document["markups"], _list_control_points(document)
        is_placed = [point.get("positionStatus", "defined") in ("defined", "preview") for point in points]
        frames = {markup.get("coordinateSystem", "LPS").lower() for markup in markups} or {"lps"}
        is_in_mm = all("mm" in np.atleast_1d(markup.get("coordinateUnits", "mm")) for markup in markups)
        has_roi_or_plane = any(markup.get("type") in ("ROI", "Plane") for markup in markups)
        placed = [point["position"] for point, flag in zip(points, is_placed, strict=True) if flag]
        positions = np.array(placed, float).reshape(len(placed), 3)
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError):
        raise InputError(f"cannot read {path}: it is not a Slicer markups file, or it is damaged") from None
    if has_roi_or_plane or not is_in_mm or len(frames) > 1 or not frames <= set(_SIGNS):
        raise InputError(f"{path} must hold only points, lines and curves, in mm, and all in LPS or all in RAS")
    labels, frame = [str(point.get("label", "")) for point in points], frames.pop()
    rows = [[label, "n/a", "n/a", "n/a"] for label in labels]
    return positions, frame, _Source(["label", *frame], rows, [1, 2, 3], labels, is_placed, document)


def _build_markups(points: Points, positions: list[Any]) -> Any:
    source = points._source
    control_points = [
        {"label": label} | ({} if position else {"positionStatus": "undefined"})
        for label, position in zip(source.labels, positions, strict=True)
    ]
    fiducials = {"type": "Fiducial", "coordinateSystem": points.frame.upper(), "controlPoints": control_points}
    document = deepcopy(source.markups) or {"@schema": _SCHEMA, "markups": [fiducials]}
    for point, position in zip(_list_control_points(document), positions, strict=True):
        if position:
            point["position"] = [*position, 0.0][:3]
    for markup in document["markups"]:
        for measurement in markup.get("measurements", []):  # lengths and angles of the points as they were
            measurement.pop("value", None)
    return document
