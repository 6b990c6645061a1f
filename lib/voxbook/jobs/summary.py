"""A cohort's outcomes, as a table and as a page."""

import re
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from statistics import median
from urllib.parse import quote

from voxbook import __version__
from voxbook.base.atomic import stage_outputs, write_text
from voxbook.base.ownership import has_signature, is_own_page, refuse_foreign_files
from voxbook.base.tables import format_csv
from voxbook.jobs.cohort import PAGE, SUMMARY, Row
from voxbook.jobs.pair import PREVIEW, REPORT, Record
from voxbook.visualization.pages import render_template

STATUSES = "error", "failed", "not converged", "ok"  # worst first
_METRICS = "agreement", "similarity_before", "similarity_after", "min_jacobian", "seconds"
_OUTLIER_METRICS = {"similarity_after": "similarity", "agreement": "agreement"}
_MIN_COHORT_SIZE = 4  # with fewer pairs, a median says little
_OUTLIER_DEVIATIONS = 3.5  # the usual limit for a modified z-score
_MIN_OUTLIER_DISTANCE = 0.08  # so that a very uniform cohort has no outliers by chance
_QUOTED_PATH = re.compile(r"""(['"])(/|[A-Za-z]:|\\\\)(\\.|(?!\1).)*\1""")  # as in the text of an OSError


@dataclass(frozen=True)
class Outcome:
    """How one pair ended.

    Attributes:
        record: Its `result.json`; empty after an `error`.
        reused: Whether an earlier run had done it.
        warnings: About its inputs.
    """

    row: Row = field(repr=False)
    record: Record = field(default_factory=dict, repr=False)
    reused: bool = False
    error: str = ""
    warnings: tuple[str, ...] = ()

    @property
    def id(self) -> str:
        return self.row.id

    @property
    def folder(self) -> Path:
        return self.row.job.directory

    @property
    def status(self) -> str:
        """`"ok"`, `"not converged"`, `"failed"` if the alignment is wrong, or `"error"` if there is none."""
        if not self.record:
            return "error"
        return "failed" if self.record["failed"] else "ok" if self.record["converged"] else "not converged"

    @property
    def message(self) -> str:
        if self.status == "ok":
            return ""
        return " ".join(self.error.split()) or self.record["failure"] or self.record["stop_reason"]

    def __str__(self) -> str:
        details = "; ".join(filter(None, (self.message, *self.warnings)))
        return f"{self.id}: {self.status}{' (done earlier)' * self.reused}{details and ': ' + details}"


def refuse_foreign_summary(directory: Path) -> None:
    is_own = {
        SUMMARY: has_signature(directory / SUMMARY, r"\W*id\W+status\W+(line|fixed\W+moving)\W+model\W+agreement"),
        PAGE: is_own_page(directory / PAGE, r"Registered pairs: \d+"),
    }
    refuse_foreign_files(directory / name for name in is_own if not is_own[name])


def redact_message(outcome: Outcome) -> str:
    """The message and the warnings, with roles in place of the input paths, which often carry a patient's name."""
    message, job = "; ".join(filter(None, (outcome.error or outcome.message, *outcome.warnings))), outcome.row.job
    if not outcome.error and not outcome.warnings:
        return message
    replacements = {str(job.directory): job.directory.name}
    for role, path in job.paths.items():
        if path is not None:
            with suppress(OSError):  # it is not a DICOM directory
                replacements |= {file.name: "a file" for file in path.iterdir() if file.name in message}
            placeholder = f"the {role.replace('_', ' ')} input"
            replacements |= dict.fromkeys((str(path), repr(str(path))), placeholder)
            if path.is_file():  # the DICOM reader's errors also give the bare name
                replacements[path.name] = "the file"
    names = "|".join(map(re.escape, sorted(replacements, key=len, reverse=True)))
    message = re.sub(rf"(?<!\w)({names})(?!\w)", lambda match: replacements[match[0]], message)
    return " ".join(_QUOTED_PATH.sub("a file", message).split())


def find_outliers(outcomes: list[Outcome]) -> dict[str, str]:
    """By id, why a pair scores far below the cohort's median, in robust standard deviations and in absolute terms."""
    records, reasons = {outcome.id: outcome.record for outcome in outcomes if outcome.record}, {}
    for key, name in _OUTLIER_METRICS.items() if len(records) >= _MIN_COHORT_SIZE else ():
        centre = median(record[key] for record in records.values())
        deviation = 1.4826 * median(abs(record[key] - centre) for record in records.values())
        limit = centre - max(_OUTLIER_DEVIATIONS * deviation, _MIN_OUTLIER_DISTANCE)
        for pair_id, record in records.items():
            if record[key] < limit:
                reasons[pair_id] = f"its {name} is {record[key]:.2f}, and the cohort's median is {centre:.2f}"
    return reasons


def save_summary(outcomes: list[Outcome], directory: Path) -> None:
    """The table keeps the pairs' order, and the page puts the worst first."""
    table: list[list[object]] = [["id", "status", "line", "model", *_METRICS, "folder", "message"]]
    for outcome in outcomes:
        row, record = outcome.row, outcome.record
        metrics = (round(record[name], 4) if record else "" for name in _METRICS)
        name, message = outcome.folder.name if record else "", redact_message(outcome)
        table.append([row.id, outcome.status, row.line, row.job.settings.model, *metrics, name, message])
    outliers = find_outliers(outcomes)
    ranked = sorted(
        outcomes, key=lambda one: (STATUSES.index(one.status), one.id not in outliers, one.record.get("agreement", 0))
    )
    page = render_template(
        "cohort.html",
        outcomes=ranked,
        outliers=outliers,
        counts={status: sum(outcome.status == status for outcome in outcomes) for status in STATUSES},
        link=lambda outcome, name: f"./{quote(outcome.folder.name)}/{name}",
        redact_message=redact_message,
        preview=PREVIEW,
        report=REPORT,
        version=__version__,
    )
    with stage_outputs(directory, directory) as scratch:
        write_text(scratch / SUMMARY, format_csv(table))
        write_text(scratch / PAGE, page)
