"""Delimited text tables, with detection of the encoding, the separator and the decimal mark."""

import csv
import io
import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from voxbook.base.atomic import AnyPath
from voxbook.base.errors import InputError
from voxbook.base.paths import require_file

MAX_TABLE_BYTES = 2**27  # over a million points
_SEPARATORS = ",;\t| "
_MAX_HEADER_LINE = 100
_MAX_HEADER_LENGTH = 100_000  # characters, within what the csv module takes
_COMMENT = r"(?<![^\r\n])(?:#(?![^\s#])|```)[^\r\n]*"
_NUMBER = re.compile(r"[+-]?(\d+([.,]\d*)?|[.,]\d+)(e[+-]?\d+)?", re.I | re.A)
_FORMULA = re.compile(r"'*\s*[=+@-]")
_AMBIGUOUS_THOUSANDS = re.compile(r"[+-]?[1-9]\d{0,2}[.,]\d{3}", re.A)


@dataclass(frozen=True)
class Table:
    """Text cells under a header.

    Attributes:
        names: The header cells, verbatim.
        keys: The same in lower case, with `_` between words.
        rows: By line number, each as long as the header.
        preamble: The text before the header.
    """

    path: Path
    names: list[str]
    keys: list[str]
    rows: dict[int, list[str]]
    preamble: str
    separator: str

    def create_error(self, line: int, message: str) -> InputError:
        return InputError(f"{self.path}, line {line}: {message}")

    def get_column(self, key: str) -> dict[int, str]:
        """The cells of column `key` by line number; all empty if there is no such column."""
        if self.keys.count(key) > 1:
            raise InputError(f"{self.path} has more than one column named {key}")
        index = self.keys.index(key) if key in self.keys else None
        return {line: "" if index is None else row[index] for line, row in self.rows.items()}

    def parse_numbers(self, keys: Sequence[str], lines: Iterable[int]) -> list[list[float]]:
        """The columns `keys` at `lines`, as floats. A decimal comma is accepted where it is unambiguous."""
        lines = list(lines)
        columns = [{n: column[n].replace("−", "-").lstrip("'") for n in lines} for column in map(self.get_column, keys)]
        cells = [cell for column in columns for cell in column.values()]
        commas = [cell for cell in cells if "," in cell and _NUMBER.fullmatch(cell)]
        has_decimal_comma = any(not _AMBIGUOUS_THOUSANDS.fullmatch(cell) for cell in commas) or (
            self.separator == ";" and len(commas) == len(cells)  # spreadsheets use semicolons beside decimal commas
        )
        for key, column in zip(keys, columns, strict=True):
            for line, cell in column.items():
                if not _NUMBER.fullmatch(cell):
                    raise self.create_error(line, f"{key} is {cell!r}, but a plain number such as -1234.5 is needed")
                if _AMBIGUOUS_THOUSANDS.fullmatch(cell) and ("," in cell) != has_decimal_comma:
                    raise self.create_error(
                        line, f"{cell} could mean thousands or decimals: use decimal points throughout"
                    )
        return [[float(cell.replace(",", ".")) for cell in column.values()] for column in columns]


def read_text(path: AnyPath) -> str:
    """UTF-8, UTF-16 with a byte order mark, or Windows-1252, as Excel saves it."""
    path = require_file(path)
    if path.stat().st_size > MAX_TABLE_BYTES:
        raise InputError(f"cannot read {path}: it is over the limit of {MAX_TABLE_BYTES // 2**20} MB for a table")
    from bs4 import UnicodeDammit  # slow to import; statistical detectors misread short UTF-8 files as Windows-1252

    content = path.read_bytes()
    text = content and UnicodeDammit(content, user_encodings=["utf-8", "windows-1252"]).unicode_markup
    return text or ""


def parse_table(path: Path, text: str, is_header: Callable[[set[str]], bool], expected: str) -> Table:
    """The table under the first line that `is_header`, with whichever separator makes it so."""
    lines = io.StringIO(text, newline="").readlines()
    for start in sorted(range(min(len(lines), _MAX_HEADER_LINE)), key=lambda n: lines[n].startswith("#")):
        for separator in _SEPARATORS:
            cells = csv.reader([lines[start][:_MAX_HEADER_LENGTH]], delimiter=separator, skipinitialspace=True)
            names = [name.strip() for name in next(cells)]
            if is_header(set(map(_normalize_column_name, names))) and not (
                separator == " " and _is_prose(lines[start:])
            ):
                while not names[-1]:
                    names = names[:-1]
                table = Table(
                    path, names, list(map(_normalize_column_name, names)), {}, "".join(lines[:start]), separator
                )
                return _read_rows(table, lines, start + 1)
    raise InputError(f"cannot read {path}: it has no header with {expected}")


def _is_prose(lines: list[str]) -> bool:
    """Whether the first line is a title that names the columns, above a header with a real separator."""
    return any(separator in line for line in lines[:5] for separator in ";\t|") or any(
        re.search(r",[^\d]", line) for line in lines[:5]
    )


def _normalize_column_name(name: str) -> str:
    return "_".join(re.findall(r"[^\W_]+", name.casefold()))


def _read_rows(table: Table, lines: list[str], first_index: int) -> Table:
    separator, column_count = table.separator, len(table.names)
    delimiter = rf"{re.escape(separator)}\r\n"
    quoted_cell = rf'(?<![^{delimiter}])( *"[^"]*+(?:""[^"]*+)*+")'
    padding = "" if separator == " " else rf"(?: +(?![^{delimiter}]))?"
    # A quoted cell is matched whole, so that nothing inside it is taken for a comment or for padding.
    text = re.sub(f"{_COMMENT}|{quoted_cell}{padding}", r"\1", "".join(lines[first_index:]))
    data_lines = io.StringIO(text, newline="")
    reader, line_number = (
        csv.reader(data_lines, delimiter=separator, skipinitialspace=True, strict=True),
        first_index + 1,
    )
    try:
        for cells in reader:
            row = [_unescape_formula(cell.strip()) for cell in cells]
            if any(row) and row[:column_count] != table.names:
                if lines[line_number - 1].startswith("#"):
                    raise table.create_error(
                        line_number, "to skip it, put a space after the #; to keep it, quote its first cell"
                    )
                if any(row[column_count:]):
                    message = (
                        f"it has more cells than the header's {column_count}: quote any cell that holds the separator"
                    )
                    raise table.create_error(line_number, message)
                table.rows[line_number] = [*row, *[""] * column_count][:column_count]
            line_number = first_index + reader.line_num + 1
    except csv.Error:
        raise table.create_error(line_number, "a quotation mark is not closed, or is followed by more text") from None
    if not table.rows:
        raise InputError(f"{table.path} has no rows under its header")
    return table


def _unescape_formula(cell: str) -> str:
    return cell.removeprefix("'") if _FORMULA.match(cell) else cell


def format_csv(rows: Iterable[Sequence[object]], for_spreadsheets: bool = True, separator: str = ",") -> str:
    """Text that a spreadsheet would run as a formula gets a leading apostrophe, which `parse_table` removes."""

    def escape_formula(cell: object) -> object:
        is_formula = isinstance(cell, str) and _FORMULA.match(cell) and not _NUMBER.fullmatch(cell)
        return f"'{cell}" if is_formula and for_spreadsheets else cell

    text = io.StringIO()
    for row in rows:
        resembles_comment = any(str(cell).startswith(("#", "```")) for cell in row[:1])
        quoting: Any = csv.QUOTE_STRINGS if resembles_comment else csv.QUOTE_MINIMAL
        csv.writer(text, delimiter=separator, quoting=quoting).writerow(map(escape_formula, row))
    return text.getvalue()
