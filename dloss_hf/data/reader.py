"""Reading tables of scans and reports into examples."""

import os
import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, cast

from dloss_hf.data.columns import Columns
from dloss_hf.data.examples import Example, naming_row, short_hash
from dloss_hf.data.scan_cells import mask_path, scan_paths
from dloss_hf.data.splits import read_split
from dloss_hf.files.errors import DlossError
from dloss_hf.files.table_cells import is_empty
from dloss_hf.files.table_columns import (
    MASK_COLUMNS,
    PATIENT_COLUMNS,
    SCAN_COLUMNS,
    SCAN_ID_COLUMNS,
    TEXT_COLUMNS,
)
from dloss_hf.files.tables import Row, Table, open_table
from dloss_hf.imaging.feature_files import FEATURE_SUFFIXES
from dloss_hf.reports.carried_columns import PLACEHOLDER, column_or_pattern
from dloss_hf.reports.corpus import report_text
from dloss_hf.reports.organ_rows import check_length
from dloss_hf.targets.row_columns import ROW_COLUMNS

_USUAL_NAMES = {
    "id_column": SCAN_ID_COLUMNS,
    "text_column": (*TEXT_COLUMNS, "reference"),
    "image_column": SCAN_COLUMNS,
    "mask_column": MASK_COLUMNS,
    "split_column": ("split",),
    "patient_column": PATIENT_COLUMNS,
}


@dataclass
class ExampleReader:
    """Reads tables one after another, and counts in `skipped` the rows that it leaves out, by cause."""

    columns: Columns
    quoted: Sequence[str] = ()  # columns to keep beside the usual ones
    needs_text: bool = True
    has_store: bool = False  # whether features may be looked up by id, for a table that names no scans
    trained_on: Mapping[str, Any] = field(default_factory=dict)  # column names to try before the usual ones
    skipped: Counter[str] = field(default_factory=Counter)

    def read(self, paths: Sequence[str | Path]) -> list[Example]:
        paths = [Path(os.path.expanduser(path)) for path in paths]  # No shell has read a YAML file's paths.
        if len({Path(path).resolve() for path in paths}) < len(paths):
            raise DlossError("--data names one table twice. Give each once.")
        stems = [Path(path).stem for path in paths]
        sources = stems if len(set(stems)) == len(stems) else [str(path) for path in paths]
        examples = [
            example for pair in zip(sources, paths, strict=True) for example in self._read_table(*pair)
        ]
        scans = {(example["source"], example["id"]) for example in examples}
        if len({identifier for _, identifier in scans}) < len(scans):
            for example in examples:
                example["id"] = f"{example['source']}/{example['id']}"
        return examples

    def _read_table(self, source: str, path: str | Path) -> list[Example]:
        required = column_names(asdict(self.columns).values())
        usual = [*column_names(self.trained_on.values()), *SCAN_COLUMNS, *_USUAL_NAMES["text_column"]]
        table = open_table(path, required=required, usual=usual)
        names, texts = self._column_names(table)
        quoted_columns = {name: table.column(name) for name in self.quoted}
        examples = []
        for position, row in enumerate(table, 1):
            example = _example(table, row, names, source, position)
            example["quoted"] = {name: row.text(column) for name, column in quoted_columns.items()}
            with naming_row(example):
                example["text"] = report_text(row, texts)
                for cell in example["quoted"].values():
                    check_length(cell)
            if names["organ"] and texts and row.text(texts[0]) in ("None", "None."):
                example["text"] = row.text(texts[0])  # as in "Lymph nodes: None."
            typed = row.values.get(names["image_column"] or "")
            scans = typed if isinstance(typed, str) else [*map(os.path.basename, example["images"])]
            example["key"] = short_hash(example["id"], scans, example["text"], example["split"])
            examples.append(example)
        _number_repeated_ids(examples)
        _share_reports(examples)
        causes = [self._cause_to_skip(example, names) for example in examples]
        self.skipped.update(cause for cause in causes if cause)
        return [example for example, cause in zip(examples, causes, strict=True) if not cause]

    def _column_names(self, table: Table) -> tuple[dict[str, str | None], list[str]]:
        """The column, or pattern of paths, for each role, and all the columns that make up a report."""
        found: dict[str, list[str]] = {}
        for role, given in asdict(self.columns).items():
            trained, usual = self.trained_on.get(role), _USUAL_NAMES.get(role, ())
            has_trained = (own := column_names([trained])) and all(map(table.find, own))
            # Training's pattern of paths comes last, or it would pass over this table's own scans.
            names = _listed(
                given or (trained if has_trained else table.find(*usual) or (None if own else trained))
            )
            is_path = role in ("image_column", "mask_column")
            found[role] = [
                column_or_pattern(table, name) if is_path else table.column(name) for name in names
            ]
        first = {role: next(iter(columns), None) for role, columns in found.items()}
        return self._checked(table, first), list(dict.fromkeys(found["text_column"]))

    def _checked(self, table: Table, names: dict[str, str | None]) -> dict[str, str | None]:
        if names["image_column"] and names["image_column"] == names["text_column"]:
            raise DlossError(
                f"{table.path}: the column {names['text_column']!r} cannot hold both scans and reports. "
                "Check --image-column and --text-column."
            )
        # Without paths, only an id ties a row to its stored features.
        needs_ids = self.has_store and not names["image_column"]
        needs = {"text_column": self.needs_text, "image_column": not self.has_store, "id_column": needs_ids}
        for role, needed in needs.items():
            if needed:
                names[role] = names[role] or column_for(table, role, _USUAL_NAMES[role])
        return names | {key: table.find(key) for key in ROW_COLUMNS}

    def _cause_to_skip(self, example: Example, names: Mapping[str, str | None]) -> str | None:
        if names["image_column"] and not example["images"]:
            return "without an image"
        if self.needs_text and not example["text"]:
            return "without text"
        if self.needs_text and names["split_column"] and not example["split"]:
            return "without a split"
        return None


def column_names(flags: Iterable[Any]) -> list[str]:
    """The columns that these flags' values name. A pattern of paths is none."""
    return [name for value in flags for name in _listed(value) if not PLACEHOLDER.search(name)]


def _listed(value: str | list[str] | None) -> list[str]:
    return [value] if isinstance(value, str) else value or []


def column_for(table: Table, role: str, names: Sequence[str]) -> str:
    """The first of `names` that the table has. If it has none, the error names the flag for `role`."""
    try:
        return column_or_pattern(table, table.find(*names) or names[0])
    except DlossError as error:
        raise DlossError(f"{error} Name the one to use with --{role.replace('_', '-')}.") from None


def describe_skipped(skipped: Counter[str]) -> str:
    """A sentence with a leading space, or nothing."""
    causes = ", ".join(f"{count:,} {cause}" for cause, count in skipped.items() if count)
    return f" Skipped: {causes}." if causes else ""


def _example(table: Table, row: Row, names: Mapping[str, str | None], source: str, position: int) -> Example:
    def cell(role: str) -> str:
        return row.text(name) if (name := names[role]) else ""

    for role in ("id_column", "patient_column", "organ"):
        if names[role] and not cell(role):
            raise DlossError(
                f"{row.where}: the {names[role]!r} cell is empty. Fill it in, or remove the row."
            )
    identifier = cell("id_column") or str(position)
    example: Example = {
        "id": identifier,
        "label_ids": (identifier, cell("study_column") or identifier),
        "source": source,
        "study": f"{source}/{cell('study_column') or identifier}",
        # pandas saves 10 as 10.0, and one patient must stay one across pooled tables.
        "patient": re.sub(r"^(\d+)\.0$", r"\1", cell("patient_column")),
        "where": row.where,
        "split": read_split(cell("split_column"), row.where) if cell("split_column") else "",
        "images": scan_paths(table, row, names["image_column"], identifier),
        "mask": mask_path(table, row, names["mask_column"], identifier),
    }
    if names["organ"]:
        example["organ"] = example["files_organ"] = cell("organ")
    # As the table holds them. `read_row_columns` parses them once the vocabulary is known.
    labels = {key: row.values[name] for key in ROW_COLUMNS[1:] if (name := names[key]) and name in row.values}
    labels |= {side: [] for side in ("supported", "unsupported") if side in labels and is_empty(labels[side])}
    return cast(Example, example | labels)


def _number_repeated_ids(examples: Sequence[Example]) -> None:
    """Further scans under one id and report become `id#2`, `id#3`. Any other repeat is a mistake."""
    scans_of: dict[object, dict[tuple[str, ...], int]] = {}
    first_of: dict[tuple[str, str | None], Example] = {}
    seen = set()
    for example in examples:
        key, scan = (example["id"], example.get("organ")), tuple(example["images"])
        first = first_of.setdefault(key, example)
        reports = {first["text"], example["text"]} - {""}
        if (key, scan) in seen or len(reports) > 1:
            raise DlossError(
                f"{example['where']}: duplicate id, first used at {first['where']}. "
                "Name a column of unique ids with --id-column."
            )
        seen.add((key, scan))
        # Ready features may come as one file for each organ of a scan.
        by_organ = any(Path(path).suffix.lower() in FEATURE_SUFFIXES for path in scan)
        scans = scans_of.setdefault(key if by_organ else example["id"], {})
        if scan and (number := scans.setdefault(scan, len(scans) + 1)) > 1:
            example["id"] += f"#{number}"


def _share_reports(examples: Sequence[Example]) -> None:
    """A scan with no text takes its study's report, if the study has exactly one."""
    reports: dict[tuple[str, str | None], set[str]] = {}
    for example in examples:
        if example["text"]:
            reports.setdefault((example["study"], example.get("organ")), set()).add(example["text"])
    for example in examples:
        of_study = reports.get((example["study"], example.get("organ")), set())
        if not example["text"] and len(of_study) == 1:
            (example["text"],) = of_study
