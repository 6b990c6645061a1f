"""The surface detection competition's directory, and its submissions."""

import io
import re
import zipfile
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

import numpy as np

from voxbook.base.atomic import stage_file
from voxbook.base.errors import InputError
from voxbook.base.paths import check_suffix
from voxbook.base.tables import parse_table, read_text
from voxbook.io.tiff_stacks import write_stack


class Entry(NamedTuple):
    id: str
    scroll: str
    image: Path
    label: Path


def read_entries(directory: Path, part: str) -> list[Entry]:
    """The rows of `train.csv` or `test.csv`, sorted by id. Their files need not exist."""
    path, required_columns = directory / f"{part}.csv", ["id", "scroll_id"][: 1 + (part == "train")]
    table = parse_table(path, read_text(path), set(required_columns).issubset, " and ".join(required_columns))
    entries, scrolls = {}, table.get_column("scroll_id")
    for line, cell in table.get_column("id").items():
        name = _strip_decimal_zeros(cell)
        if not re.fullmatch(r"\w[\w.-]{0,99}", name):
            raise table.create_error(line, f"the id {name!r} is not a plain file name")
        if name in entries:
            raise table.create_error(line, f"the id {name} is listed twice")
        if "scroll_id" in required_columns and not scrolls[line]:
            raise table.create_error(line, "its scroll_id is empty")
        files = (directory / f"{part}_{kind}" / f"{name}.tif" for kind in ("images", "labels"))
        entries[name] = Entry(name, _strip_decimal_zeros(scrolls[line]), *files)
    return sorted(entries.values())


def _strip_decimal_zeros(cell: str) -> str:
    """A spreadsheet may save 12 as 12.0."""
    return re.sub(r"^(\d+)[.,]0+$", r"\1", cell)


def save_submission(masks: Iterable[tuple[str, np.ndarray]], path: Path) -> None:
    """A flat zip of `<id>.tif`, with values 0 and 1."""
    check_suffix(path, (".zip",))
    if path.is_dir():
        raise InputError(f"cannot write {path}: a directory has that name")
    with stage_file(path) as scratch, zipfile.ZipFile(scratch, "w") as archive:
        for name, mask in masks:
            write_stack(mask != 0, stack := io.BytesIO())
            archive.writestr(f"{name}.tif", stack.getvalue())
