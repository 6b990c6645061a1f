"""The index page's table, collected from the verdicts that the chapters displayed."""

import sys
import tomllib
from pathlib import Path

import jupytext

_PARTS = {
    "supervoxels": "Supervoxels. Match regions by their graph's spectrum.",
    "surfaces": "Thin surfaces. Keep sheets whole with topology.",
}


def _load_cards(root: Path, directory: str) -> dict:
    return tomllib.loads((root / "notebooks" / directory / "cards.toml").read_text(encoding="utf-8"))


def format_verdict_table(root: Path, stage: Path, chapters: list[Path]) -> str:
    """Markdown: each card's idea, and under it each of its predictions with what was measured."""
    cards = _load_cards(root, "registration")
    findings = {
        output["metadata"]["finding"]["key"]: (output["metadata"]["finding"], chapter.with_suffix("").as_posix())
        for chapter in chapters
        for cell in jupytext.read(stage / chapter.with_suffix(".ipynb")).cells
        for output in cell.get("outputs", [])
        if "finding" in output.get("metadata", {})
    }
    parts = {title: _load_cards(root, directory)["predictions"] for directory, title in _PARTS.items()}
    if missing := set(cards["predictions"]).union(*parts.values()) - set(findings):
        sys.exit(f"No chapter gave a verdict on: {', '.join(sorted(missing))}")
    lines = ["| Card and prediction | Measured | Verdict |", "|---|---|---|"]
    groups = {
        f"{f'Card {number}' if number else 'All cards'}. {idea}": {
            key: prediction
            for key, prediction in cards["predictions"].items()
            if (prediction["cards"] or [0])[0] == number
        }
        for number, idea in enumerate(cards["ideas"])
    }
    for title, predictions in (groups | parts).items():
        lines.append(f"| **{title}** | | |")
        for key, prediction in predictions.items():
            (finding, page), other_cards = (
                findings[key],
                "".join(f" (Card {n} too.)" for n in prediction.get("cards", [])[1:]),
            )
            full_run_note = f" (full run: {finding['full']})" if finding["full"] not in ("", finding["verdict"]) else ""
            verdict = f"[{finding['verdict']}](../{page}){full_run_note}"
            lines.append(f"| {prediction['says']}{other_cards} | {finding['measured']} | {verdict} |")
    return "\n".join(lines) + "\n"
