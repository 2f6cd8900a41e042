"""Reading tables of scans and reports into examples.

An example is a plain dict, as Trainer's datasets hold:

    id, table_id          the scan's id, unique across tables, and the id as it was typed
    study, patient        who it is about; `study` is unique across tables
    where                 "FILE, row N", for messages
    split                 train, validation or test; "" where the table has no split column
    images, mask          absolute paths of its images or volumes, and of their organ mask
    text                  the report; "" where there is none
    source, quoted        the table's short name, and the cells that the prompt quotes
    organ, supported, …   only where known
    files_organ           the table's own organ cell, which ready features may be filed under
"""

import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from dloss_hf.data.columns import Columns
from dloss_hf.data.prompt_template import PromptTemplate
from dloss_hf.data.scan_cells import scan_paths
from dloss_hf.data.splits import read_split
from dloss_hf.files.errors import DlossError
from dloss_hf.files.table_cells import shown_cell, typed_list
from dloss_hf.files.table_columns import (
    MASK_COLUMNS,
    PATIENT_COLUMNS,
    SCAN_COLUMNS,
    SCAN_ID_COLUMNS,
    TEXT_COLUMNS,
)
from dloss_hf.files.tables import Row, Table, open_table
from dloss_hf.imaging.feature_files import FEATURE_SUFFIXES

Example = dict[str, Any]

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
    prompt: PromptTemplate | None = None
    also_quoted: Sequence[str] = ()
    needs_text: bool = True
    has_store: bool = False  # whether features may be looked up by id, for a table that names no scans
    trained_on: Mapping[str, str] = field(default_factory=dict)  # column names to try before the usual ones
    skipped: Counter[str] = field(default_factory=Counter)

    def read(self, paths: Sequence[str | Path]) -> list[Example]:
        paths = [Path(path).expanduser() for path in paths]  # No shell has read a YAML file's paths.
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
        required = [name for name in asdict(self.columns).values() if name]
        usual = [*self.trained_on.values(), *_USUAL_NAMES["image_column"], *_USUAL_NAMES["text_column"]]
        table = open_table(path, required=required, usual=usual)
        names = self._column_names(table)
        quoted = [name for name in (self.prompt.columns if self.prompt else ()) if name != "organ"]
        quoted_columns = {name: table.column(name) for name in (*quoted, *self.also_quoted)}
        examples = []
        for position, row in enumerate(table, 1):
            example = _example(table, row, names, source, position)
            example["quoted"] = {name: row.text(column) for name, column in quoted_columns.items()}
            examples.append(example)
        _number_repeated_ids(examples)
        _share_reports(examples)
        causes = [self._cause_to_skip(example, names) for example in examples]
        self.skipped.update(cause for cause in causes if cause)
        return [example for example, cause in zip(examples, causes, strict=True) if not cause]

    def _column_names(self, table: Table) -> dict[str, str | None]:
        names = {}
        for role, given in asdict(self.columns).items():
            guesses = [name for name in (self.trained_on.get(role), *_USUAL_NAMES.get(role, ())) if name]
            names[role] = table.column(given) if given else table.find(*guesses)
        if names["image_column"] and names["image_column"] == names["text_column"]:
            raise DlossError(
                f"{table.path}: the column {names['text_column']!r} cannot hold both scans and reports. "
                "Check --image-column and --text-column."
            )
        # Without paths, only an id ties a row to its stored features.
        needs_ids = self.has_store and not names["image_column"]
        needs = {"text_column": self.needs_text, "image_column": not self.has_store, "id_column": needs_ids}
        for role, needed in needs.items():
            if needed and not names[role]:
                try:
                    table.column(_USUAL_NAMES[role][0])
                except DlossError as error:
                    raise DlossError(
                        f"{error} Name the one to use with --{role.replace('_', '-')}."
                    ) from None
        return names | {
            key: table.find(key) for key in ("organ", "supported", "unsupported", "sample_weight")
        }

    def _cause_to_skip(self, example: Example, names: Mapping[str, str | None]) -> str | None:
        if names["image_column"] and not example["images"]:
            return "without an image"
        if self.needs_text and not example["text"]:
            return "without text"
        if self.needs_text and names["split_column"] and not example["split"]:
            return "without a split"
        return None


def describe_skipped(skipped: Counter[str]) -> str:
    """A sentence with a leading space, or nothing."""
    causes = ", ".join(f"{count:,} {cause}" for cause, count in skipped.items() if count)
    return f" Skipped: {causes}." if causes else ""


@contextmanager
def naming_row(example: Example) -> Iterator[None]:
    try:
        yield
    except DlossError as error:
        raise DlossError(f"{example['where']}: {error}") from error


def fill_prompts(examples: Sequence[Example], prompt: PromptTemplate) -> None:
    for example in examples:
        if "organ" in prompt.columns and "organ" not in example:
            raise DlossError(
                f"{example['where']}: the prompt quotes {{organ}}, but the row has none. Add --organ-rows."
            )
        example["prompt"] = prompt.fill({**example["quoted"], "organ": example.get("organ", "")})


def _example(table: Table, row: Row, names: Mapping[str, str | None], source: str, position: int) -> Example:
    def cell(role: str) -> str:
        return row.text(name) if (name := names[role]) else ""

    for role in ("id_column", "patient_column", "organ"):
        if names[role] and not cell(role):
            raise DlossError(
                f"{row.where}: the {names[role]!r} cell is empty. Fill it in, or remove the row."
            )
    if isinstance(row.values.get(names["text_column"] or ""), list | dict):
        raise DlossError(f"{row.where}: {names['text_column']!r} must hold text, not a list or an object.")
    identifier = cell("id_column") or str(position)
    example: Example = {
        "id": identifier,
        "table_id": identifier,
        "source": source,
        "study": f"{source}/{cell('study_column') or identifier}",
        # pandas saves 10 as 10.0, and one patient must stay one across pooled tables.
        "patient": re.sub(r"^(\d+)\.0$", r"\1", cell("patient_column")),
        "where": row.where,
        "split": read_split(cell("split_column"), row.where) if cell("split_column") else "",
        "images": scan_paths(table, row, names["image_column"]),
        "mask": str(table.resolve(cell("mask_column")).absolute()) if cell("mask_column") else "",
        "text": cell("text_column"),
    }
    if names["organ"]:
        example["organ"] = example["files_organ"] = cell("organ")
    for key in ("supported", "unsupported"):
        if (column := names[key]) and row.values.get(column) is not None:
            example[key] = _concept_names(row, column)
    if cell("sample_weight"):
        example["sample_weight"] = _weight(cell("sample_weight"), row.where)
    return example


def _concept_names(row: Row, column: str) -> list[str]:
    value = row.values[column]
    if isinstance(value, str) and value.lstrip().startswith("["):
        try:
            value = typed_list(value)
        except ValueError as error:
            raise DlossError(f"{row.where}: {column!r} is not a list of concept names: {error}.") from error
    names = value if isinstance(value, list) else row.text(column).replace(",", ";").split(";")
    return [str(name).strip() for name in names if str(name).strip()]


def _weight(cell: str, where: str) -> float:
    try:
        if 0 <= float(cell) < float("inf"):
            return float(cell)
    except ValueError:
        pass
    raise DlossError(
        f"{where}: sample_weight must be a number from 0 up, such as 1.5, not {shown_cell(cell)}."
    )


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
