"""Steps common to all chapters: seeds, tuning, comparisons, verdicts and criteria. Needs the `book` extra.

The *quick* profile runs a few seeds and loads each variant's tuning from a stored table. The *full* profile tunes
again, and adds seeds and BrainWeb. `python run.py book --full` stores its results, which quick builds also display.
"""

import os
import re
import tomllib
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from pkgutil import resolve_name
from typing import Any

from voxbook.base.errors import InputError
from voxbook.base.extras import require_extra
from voxbook.book.figures import format_criteria_table
from voxbook.book.outcomes import Verdict
from voxbook.book.plots import ERROR_LABEL, format_data_frame, format_study_table, plot_spread, plot_sweep
from voxbook.evaluation import study
from voxbook.evaluation.fixtures import BRAINWEB, SLICE, create_scenario_cases
from voxbook.evaluation.gate import Criterion, require_criteria
from voxbook.evaluation.stored import StoredTable
from voxbook.evaluation.study import Cases, Options, Ratio
from voxbook.geometry.grid import Grid
from voxbook.io.samples import find_sample_directory

with require_extra("book"):
    import pandas as pd
    from IPython.display import Markdown, display
    from myst_nb import glue

_SEED_COUNTS = {"quick": 3, "full": 16}
_FIRST_SEED, _TUNING_SEEDS = 300, (100, 101)
_FACTOR_COLUMN = "stiffness factor"


def display_items(*items: Any) -> None:
    """Display figures, Markdown strings and data frames."""
    for item in items:
        text = format_data_frame(item) if isinstance(item, pd.DataFrame) else item
        display(Markdown(text) if isinstance(text, str) else text)


def quote(**values: float) -> None:
    """Export `values` for the text, which cites them as {glue:text}`name:.2f`."""
    for name, value in values.items():
        glue(name, float(value), display=False)


def check(*criteria: Criterion | Iterable[Criterion]) -> None:
    """Display `criteria`, and raise `AssertionError` unless all hold."""
    flat = [item for group in criteria for item in ([group] if isinstance(group, Criterion) else group)]
    display_items(format_criteria_table(flat))
    require_criteria(flat)


def resolve_descriptor(name: str) -> Any:
    """Resolve a chapter parameter: import `"module:name"`, and return `"ssc"` or `"mind"` unchanged."""
    return resolve_name(name) if ":" in name else name


def _format_details(title: str, body: str) -> str:
    return f"<details><summary>{title}</summary>\n\n{body}\n\n</details>"


class Chapter:
    """The state of one chapter, whose directory must be the working directory. `seeds` overrides the seed count."""

    def __init__(self, name: str, profile: str, seeds: int | None = None) -> None:
        if profile not in _SEED_COUNTS:
            raise InputError(f"profile must be 'quick' or 'full', got {profile!r}")
        self.full, self.fixtures = profile == "full", Path("../../fixtures").resolve()
        self.seeds = list(range(_FIRST_SEED, _FIRST_SEED + (seeds or _SEED_COUNTS[profile])))
        self.command = f"python run.py book --full --only {name}"
        self.stores_tables = self.full and "VOXBOOK_STORE_TABLES" in os.environ
        self._table_directory = self.fixtures / "tables" / name
        self._predictions = tomllib.loads(Path("cards.toml").read_text(encoding="utf-8"))["predictions"]
        self._tunings: list[tuple[str, str, str, str]] = []

    def cases(self, *scenarios: str, grid: Grid = SLICE, seeds: Sequence[int] = ()) -> Cases:
        """The scenarios of `fixtures/cases.toml` on the phantom and, in the full profile, on BrainWeb."""
        return create_scenario_cases(
            self.fixtures, scenarios, seeds or self.seeds, grid, find_sample_directory() if self.full else None
        )

    def tune(
        self, name: str, cases: Callable[..., Cases], build: Callable[..., Options] = dict, **axes: Sequence[Any]
    ) -> Options:
        """`build(**setting)` for the setting in `axes` with the lowest error on `cases(seeds=...)`, on tuning seeds."""
        key, stored = {axis: list(values) for axis, values in axes.items()}, self._load_table(f"tuning {name}")
        if self.full or stored is None or stored.key != key:
            trials = study.tune_variant(build, axes, cases(seeds=_TUNING_SEEDS))
            self._store_table(f"tuning {name}", trials, key)
        else:
            trials = stored.rows
        best = trials.to_dict("records")[0]
        setting = {axis: values[list(values).index(best[axis])] for axis, values in axes.items()}
        candidates = "; ".join(f"{axis} {', '.join(map(str, values))}" for axis, values in axes.items())
        chosen = "; ".join(f"{axis} {value}" for axis, value in setting.items())
        self._tunings.append((name, candidates or "only the stiffness", chosen or "–", f"{best[_FACTOR_COLUMN]:g}"))
        return study.apply_stiffness_factor(build(**setting), best[_FACTOR_COLUMN])

    def compare(
        self, name: str, variants: Mapping[Any, Options], cases: Cases, label: str = ERROR_LABEL
    ) -> pd.DataFrame:
        """Run every variant on every case, and show the errors. The first variant is the baseline."""
        runs = study.compare_variants(variants, cases)
        display_items(
            plot_spread(self.select_phantom_runs(runs), label=label), format_study_table(self.select_phantom_runs(runs))
        )
        return self.store_runs(name, runs)

    def sweep_parameter(
        self, name: str, variants: Mapping[float, Options], cases: Cases, x_label: str, log: str = "xy"
    ) -> pd.DataFrame:
        """Like `compare`, for variants keyed by the value of one numeric parameter."""
        runs = study.compare_variants(variants, cases)
        display_items(plot_sweep(self.select_phantom_runs(runs), x_label, log=log))
        return self.store_runs(name, runs)

    def store_runs(
        self, name: str, runs: pd.DataFrame, summary: Callable[[pd.DataFrame], str] = format_study_table
    ) -> pd.DataFrame:
        """Store `runs`, and display pending tunings and the full profile's table. Returns the phantom's rows."""
        self._store_table(name, runs, None)
        origin = "this run" if self.full else f"stored by <code>{self.command}</code>"
        if self._tunings:
            tunings = pd.DataFrame(self._tunings, columns=["variant", "tried", "chosen", _FACTOR_COLUMN])
            note = "The stiffness factor scales what the automatic rule would choose, so 1 is the default.\n\n"
            display_items(
                _format_details(f"How each was tuned, on other seeds ({origin})", note + format_data_frame(tunings))
            )
            self._tunings = []
        stored = self._load_table(name)
        full = runs if self.full else None if stored is None else stored.rows
        if full is not None:
            on_brainweb = full.scenario.str.startswith(BRAINWEB)
            tables = [summary(rows) for rows in (full[~on_brainweb], full[on_brainweb]) if len(rows)]
            display_items(_format_details(f"With {full.seed.nunique()} seeds ({origin})", "\n\n".join(tables)))
        return self.select_phantom_runs(runs)

    def select_full_runs(self, name: str, runs: pd.DataFrame, summary: Callable[[pd.DataFrame], str]) -> pd.DataFrame:
        """For runs with one seed in a quick build: display and return the stored full runs, and collapse `runs`."""
        self._store_table(name, runs, None)
        stored = None if self.full else self._load_table(name)
        if stored is None:
            display_items(summary(runs))
            return runs
        display_items(f"From the full profile, stored by `{self.command}`:", summary(stored.rows))
        display_items(_format_details("This build's own, shorter run", summary(runs)))
        return stored.rows

    def run_or_load_full(self, name: str, run: Callable[[], pd.DataFrame]) -> pd.DataFrame:
        """Call `run` in the full profile or if nothing is stored. Otherwise return the stored rows."""
        stored = None if self.full else self._load_table(name)
        if stored is None:
            self._store_table(name, runs := run(), None)
            return runs
        display_items(f"From the full profile, stored by `{self.command}`.")
        return stored.rows

    @staticmethod
    def select_phantom_runs(runs: pd.DataFrame) -> pd.DataFrame:
        return runs[~runs.scenario.str.startswith(BRAINWEB)]

    def predict(self, *keys: str) -> None:
        """Display predictions from `cards.toml`."""
        display_items("\n>\n".join(_format_prediction(self._predictions[key]) for key in keys))

    def verdict(self, key: str, measured: Ratio | str, held: bool | None = None, timed: bool = False) -> None:
        """Evaluate a prediction: a `Ratio` against its `at_most`, otherwise by `held`. The index page lists these.

        A `timed` verdict depends on the machine and its load, so it is not stored.
        """
        prediction = self._predictions[key]
        verdict = (
            Verdict.of_ratio(measured, prediction["at_most"]) if isinstance(measured, Ratio) else Verdict.of(bool(held))
        )
        if not timed:
            row = {"measured": str(measured), "verdict": str(verdict)}
            self._store_table(f"verdict {key}", pd.DataFrame([row]), None)
        text, full = f"> **Verdict: {verdict}.** {prediction['says']} Measured: {measured}.", verdict.value
        if not self.full:
            stored = self._load_table(f"verdict {key}")
            full = "" if stored is None else stored.rows.verdict[0]
            if stored is not None and stored.rows.measured[0] != str(measured):
                text += f" In the stored full run: *{full}*, {stored.rows.measured[0]}."
        finding = {"key": key, "measured": str(measured), "verdict": verdict.value, "full": full}
        display(Markdown(text), metadata={"finding": finding})

    def _get_table_path(self, name: str) -> Path:
        return self._table_directory / (re.sub(r"[^a-z0-9.]+", "-", name.lower()).strip("-") + ".json")

    def _load_table(self, name: str) -> StoredTable | None:
        return StoredTable.load(self._get_table_path(name))

    def _store_table(self, name: str, rows: pd.DataFrame, key: Any) -> None:
        if self.stores_tables:
            StoredTable(rows, key, self.command).save(self._get_table_path(name))


def _format_prediction(prediction: Mapping[str, Any]) -> str:
    return f"> **{prediction.get('source') or _format_source(prediction['cards'])}:** {prediction['says']}"


def _format_source(cards: list[int]) -> str:
    if not cards:
        return "All the cards assume"
    return f"Card {cards[0]} predicts" if len(cards) == 1 else f"Cards {' and '.join(map(str, cards))} predict"
