"""Parsing a table of pairs into jobs."""

import hashlib
import ntpath
import os
import re
from collections import Counter
from dataclasses import dataclass, replace
from difflib import get_close_matches
from pathlib import Path
from unicodedata import normalize

from voxbook.base.errors import InputError
from voxbook.base.tables import Table, parse_table, read_text
from voxbook.jobs.pair import INPUTS, RESULT, Job, Settings, is_own_result

SUMMARY, PAGE = "summary.csv", "index.html"
MAX_PAIR_COUNT = 200_000
_COLUMNS = (*INPUTS, "id", "model")
_HINTS = {"mask": "fixed_mask or moving_mask", "init_": "initial", "initial_": "initial"}
_MAX_NAME_LENGTH = 60  # characters, which stay within a file system's 255 bytes


@dataclass(frozen=True)
class Row:
    """A line of the table. `legacy_name` is the directory name that version 0.3.0 gave it."""

    id: str
    line: int
    legacy_name: str
    job: Job


def read_cohort(path: Path, directory: Path, settings: Settings) -> list[Row]:
    """A row's own `model` overrides the settings'. An invalid cell fails only its own pair, when that runs."""
    table = parse_table(path, read_text(path), {"fixed", "moving"}.issubset, "the columns fixed and moving")
    _check_columns(table)
    if len(table.rows) > MAX_PAIR_COUNT:
        raise InputError(f"{path} has more than {MAX_PAIR_COUNT:,} pairs: split it")
    columns, rows, id_counts = {key: table.get_column(key) for key in _COLUMNS}, [], Counter[str]()
    name_owners = {SUMMARY: "the summary", PAGE: "the summary"}
    for line in table.rows:
        cells = {key: column[line] for key, column in columns.items()}
        name = legacy_name = cells["id"]
        if not name:
            names = _create_default_ids(cells["fixed"], cells["moving"])
            id_counts[names[0]] += 1
            name, legacy_name = (
                default_id + f"-{id_counts[names[0]]}" * (id_counts[names[0]] > 1) for default_id in names
            )
        directory_name, legacy_name = (
            _create_directory_name(name),
            _replace_illegal_characters(legacy_name[:_MAX_NAME_LENGTH]),
        )
        if directory_name.casefold() in name_owners:
            raise table.create_error(
                line,
                f"the id {name!r} would share a directory with {name_owners[directory_name.casefold()]}: change it",
            )
        name_owners[directory_name.casefold()] = f"line {line}"
        paths = {key: _resolve_path(path, cells[key]) for key in INPUTS}
        row_settings = replace(
            settings, model=re.sub(r"\W", "", normalize("NFKC", cells["model"]).lower()) or settings.model
        )
        rows.append(Row(name, line, legacy_name, Job(paths, row_settings, directory.absolute() / directory_name, name)))
    return rows


def _check_columns(table: Table) -> None:
    """Unknown columns are allowed, but a misspelt one must not silently drop a mask."""
    for name, key in zip(table.names, table.keys, strict=True):
        suggestions = get_close_matches(key, _COLUMNS, 1, 0.8) or [
            column for part, column in _HINTS.items() if part in f"{key}_"
        ]
        if key not in _COLUMNS and suggestions and suggestions[0] not in table.keys:
            raise InputError(f"{table.path} has a column {name!r}: name it {suggestions[0]}, or a less similar name")


def _resolve_path(table: Path, cell: str) -> Path | None:
    """A path relative to the table, even if it was typed on Windows."""
    return table.absolute().parent / os.path.expanduser(cell.replace("\\", "/")) if cell else None  # noqa: PTH111


def migrate_directories(rows: list[Row]) -> None:
    """Rename each result that version 0.3.0 stored under a name that is no longer used."""
    current = {row.job.directory for row in rows}
    for row in rows:
        legacy_directory = row.job.directory.with_name(row.legacy_name)
        if (
            legacy_directory not in current
            and not row.job.directory.exists()
            and is_own_result(legacy_directory / RESULT)
        ):
            legacy_directory.rename(row.job.directory)


def _create_default_ids(fixed: str, moving: str) -> tuple[str, str]:
    """The id, and 0.3.0's, which quoted the path. Each depends on its row alone, not on the order of rows."""
    fixed, moving = (cell.replace("\\", "/").strip("/") for cell in (fixed, moving))
    digest = hashlib.sha256(f"{fixed}|{moving}".encode()).hexdigest()
    stem = re.sub(r"(\.\w+)?(\.gz)?$", "", moving, count=1, flags=re.I).lstrip("./").replace("/", "_")
    return f"pair-{digest[:12]}", f"{stem[-48:]}-{digest[:6]}"


def _create_directory_name(pair_id: str) -> str:
    """Legal on every system, and never outside the output directory. A long id ends in its hash."""
    if len(pair_id) > _MAX_NAME_LENGTH:
        pair_id = f"{pair_id[: _MAX_NAME_LENGTH - 9]}-{hashlib.sha256(pair_id.encode()).hexdigest()[:8]}"
    name = _replace_illegal_characters(pair_id)
    return f"_{name}" if ntpath.isreserved(name) else name


def _replace_illegal_characters(name: str) -> str:
    return re.sub(r'[<>:"/\\|?*\x00-\x1f]|^\.|[. ]$', "_", name)
