"""Tables too slow to compute on every build, cached as JSON with the command that produced them."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from voxbook.base.atomic import stage_file
from voxbook.base.errors import InputError
from voxbook.base.extras import require_extra

with require_extra("book"):
    import pandas as pd

_FORMAT = 1


@dataclass(frozen=True, eq=False)
class StoredTable:
    """`key` identifies the inputs of `rows`. It must be JSON-serializable, with lists instead of tuples."""

    rows: pd.DataFrame
    key: Any
    command: str

    def save(self, path: Path) -> None:
        """Write one row per line, to four significant digits, so that diffs are readable."""
        rows = self.rows.map(lambda value: float(f"{value:.4g}") if isinstance(value, float) else value)
        cells = rows.astype(object).where(rows.notna(), None).to_dict("split")["data"]
        lines = [json.dumps(row, ensure_ascii=False) for row in cells]
        header = {"format": _FORMAT, "command": self.command, "key": self.key, "columns": list(rows.columns)}
        path.parent.mkdir(parents=True, exist_ok=True)
        prefix = json.dumps(header, ensure_ascii=False).removesuffix("}")
        with stage_file(path) as staged:
            staged.write_text(prefix + ', "rows": [\n' + ",\n".join(lines) + "\n]}\n", encoding="utf-8")

    @classmethod
    def load(cls, path: Path) -> "StoredTable | None":
        if not path.exists():
            return None
        stored = json.loads(path.read_text(encoding="utf-8"))
        if stored["format"] != _FORMAT:
            raise InputError(f"{path} was written by a newer voxbook")
        return cls(pd.DataFrame(stored["rows"], columns=stored["columns"]), stored["key"], stored["command"])
