"""Generated reports, read from a file or from memory, and lined up across runs."""

import re
import sys
import unicodedata
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from itertools import pairwise
from os import PathLike
from typing import Any, NamedTuple

import numpy as np

from dloss_hf.files.errors import DlossError
from dloss_hf.files.table_cells import cell_text, fold_name
from dloss_hf.files.tables import Row, open_table

# ROUGE-L takes time and memory in the product of two lengths. Long real reports have a quarter of this.
MAX_CHARACTERS = 30_000

_FURTHER_SCAN = re.compile(r"#\d+$")

ReportSource = str | PathLike[str] | Iterable[Mapping[str, Any]]


class Report(NamedTuple):
    """One row. `organ`, `reference`, `group` and `study_id` are "" where the row has none."""

    id: str
    organ: str
    prediction: str
    reference: str
    group: str
    study_id: str
    row: int

    @property
    def label(self) -> str:
        return f"id {self.id!r}" + (f", organ {self.organ!r}" if self.organ else "")


@dataclass(frozen=True)
class Run:
    """One model's reports, sorted by id and organ, so that the order of a file changes nothing."""

    name: str
    reports: list[Report]

    @property
    def has_references(self) -> bool:
        return bool(self.reports[0].reference)

    def where(self, report: Report) -> str:
        return f"{self.name}, row {report.row}"

    def scan_index(self) -> np.ndarray:
        """[rows]: the scan (the id) of each row, counted from 0. A scan's organ rows are adjacent."""
        ids = [report.id for report in self.reports]
        return np.cumsum([0, *(later != earlier for earlier, later in pairwise(ids))])

    def study_names(self) -> list[str]:
        """[scans]: its `study_id` if there is one. `generate` calls further scans of study 7 `7#2`, `7#3`."""
        given = {report.id: report.study_id for report in self.reports}
        firsts = {scan: _FURTHER_SCAN.sub("", scan) for scan in given}
        return [given[scan] or (first if first in given else scan) for scan, first in firsts.items()]

    def study_index(self) -> np.ndarray:
        """[scans]: the study of each scan, counted from 0."""
        return np.unique(self.study_names(), return_inverse=True)[1]

    def subset(self, rows: Sequence[int]) -> "Run":
        return replace(self, reports=[self.reports[row] for row in rows])

    def groups(self) -> dict[str, list[int]]:
        """The rows of each group, under its commonest spelling; empty when no grouping was asked for."""
        names: dict[str, str] = {}
        spellings = Counter(report.group for report in self.reports).most_common()
        name_of = {spelling: names.setdefault(spelling.casefold(), spelling) for spelling, _ in spellings}
        rows: dict[str, list[int]] = {}
        for index, report in enumerate(self.reports):
            if report.group:
                rows.setdefault(name_of[report.group], []).append(index)
        return dict(sorted(rows.items()))


def read_run(
    source: ReportSource,
    *,
    group_by: str | None = None,
    skip_unreferenced: bool = False,
    name: str = "the reports",
) -> Run:
    """Read and check one run. `name` stands in messages for rows that come from memory."""
    if isinstance(source, str | PathLike):
        name = str(source)
        table = open_table(name, required=["id", "prediction", *([group_by] if group_by else [])])
        rows: Iterable[Row] = table
    else:
        rows = _memory_rows(source, name)
    reports = [_report(row, group_by) for row in rows]
    if not reports:
        raise DlossError(f"There are no rows in {name}.")
    if skip_unreferenced and any(report.reference for report in reports):
        reports = [report for report in reports if report.reference]
    run = Run(name, reports)
    _check_references(run)
    run.reports.sort(key=lambda report: (report.id, report.organ))
    _check_keys(run)
    return run


def rows_from_texts(predictions: Sequence[str], references: Sequence[str]) -> list[dict[str, Any]]:
    if len(predictions) != len(references):
        raise DlossError(
            f"There are {len(predictions)} predictions for {len(references)} references. "
            "Give one of each for every report."
        )
    pairs = enumerate(zip(predictions, references, strict=True), start=1)
    return [{"id": number, "prediction": written, "reference": true} for number, (written, true) in pairs]


def check_same_rows(first: Run, other: Run) -> None:
    """Two runs can be compared only on the same studies, organs, references and groups."""
    if len(first.reports) != len(other.reports) or any(
        ours[:2] != theirs[:2] for ours, theirs in zip(first.reports, other.reports, strict=True)
    ):
        for having, lacking in [(first, other), (other, first)]:
            known = {report[:2] for report in lacking.reports}
            extra = [report for report in having.reports if report[:2] not in known]
            if extra:
                raise DlossError(
                    f"{having.where(extra[0])}: {extra[0].label} is not in {lacking.name} "
                    f"(rows like this: {len(extra):,}). Generate every file from the same table and split."
                )
    for ours, theirs in zip(first.reports, other.reports, strict=True):
        for field in ("reference", "group", "study_id"):
            one, two = getattr(ours, field), getattr(theirs, field)
            if one != two and one.split() != two.split():
                raise DlossError(
                    f"{other.where(theirs)}: the {field} of {theirs.label} differs from the one in "
                    f"{first.where(ours)}. Generate every file from the same table and split."
                )


def _memory_rows(records: Iterable[Mapping[str, Any]], name: str) -> Iterator[Row]:
    for number, record in enumerate(records, start=1):
        if not isinstance(record, Mapping):
            raise DlossError(
                f"{name}, row {number}: a row must be a dict with 'id' and 'prediction'. "
                "For plain strings, pass `references` too."
            )
        yield Row(number, f"{name}, row {number}", dict(record))


@lru_cache(maxsize=64)
def _columns(names: tuple[str, ...], group_by: str | None) -> list[str | None]:
    """The row's own name for each field of a report. Rows mostly share their names, so this is kept."""
    folded = {fold_name(str(name)): name for name in reversed(names)}
    wanted = ("id", "organ", "prediction", "reference", group_by or "", "study_id")
    return [name and (name if name in names else folded.get(fold_name(name))) for name in wanted]


def _cell(row: Row, column: str | None) -> str:
    value = row.values[column] if column else ""
    if isinstance(value, (list, dict)):
        raise DlossError(f"{row.where}: {column!r} must be one piece of text, not a {type(value).__name__}.")
    # Runs repeat ids and references, and interning keeps one copy of each.
    return sys.intern(unicodedata.normalize("NFC", cell_text(value)))


def _report(row: Row, group_by: str | None) -> Report:
    columns = _columns(tuple(row.values), group_by)
    if not columns[Report._fields.index("prediction")]:
        raise DlossError(f"{row.where}: there is no 'prediction'. Write \"\" for an empty output.")
    scan, organ, prediction, reference, group, study = [_cell(row, column) for column in columns]
    report = Report(scan, sys.intern(organ.lower()), prediction, reference, group, study, row.number)
    if not report.id:
        raise DlossError(f"{row.where}: there is no 'id'. Every row needs the id of its study.")
    if group_by and not report.group:
        raise DlossError(f"{row.where}: there is no {group_by!r} to group by. Give every row one.")
    if max(len(report.prediction), len(report.reference)) > MAX_CHARACTERS:
        raise DlossError(
            f"{row.where}: the text is over the limit of {MAX_CHARACTERS:,} characters. "
            "A row holds one report."
        )
    return report


def _check_references(run: Run) -> None:
    lacking = [report for report in run.reports if not report.reference]
    if 0 < len(lacking) < len(run.reports):
        raise DlossError(
            f"{run.where(lacking[0])}: the 'reference' is missing or empty "
            f"(rows like this: {len(lacking):,}). "
            "Fill it in, or leave such rows out with --skip-unreferenced."
        )


def _check_keys(run: Run) -> None:
    for earlier, later in pairwise(run.reports):
        if earlier.id != later.id:
            continue
        if earlier.organ == later.organ:
            raise DlossError(
                f"{run.where(later)}: {later.label} is a duplicate of row {earlier.row}. "
                "Keep one row for each id and organ."
            )
        if not earlier.organ:
            raise DlossError(
                f"{run.where(earlier)}: {earlier.label} has no 'organ', but row {later.row} "
                "of the same study has one. Score whole reports and organ rows in separate files."
            )
