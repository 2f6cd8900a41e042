"""The flags that say where a table keeps what."""

# ruff: noqa: RUF009 (`option` makes a field)
from dataclasses import dataclass, field
from typing import Any


def option(default: Any, text: str) -> Any:
    """A dataclass field that becomes a flag, with `text` as its help."""
    return field(default=default, metadata={"help": text})


@dataclass(frozen=True)
class Columns:
    """Where a table keeps what. A column left out is looked for under its usual names."""

    id_column: str | None = option(None, "default: id, uid, study id, ..., else the position of the row")
    text_column: str | list[str] | None = option(None, "default: text, findings or report; repeat it to join")
    image_column: str | None = option(None, "paths, or a pattern such as scans/{id}.png; default: image")
    mask_column: str | None = option(None, "the same for volumes' organ masks; default: mask")
    split_column: str | None = option(None, "train, validation or test; default: split")
    study_column: str | None = option(None, "scans with one value here share a report and a split")
    patient_column: str | None = option(None, "rows that share a split; default: patient, subject id")
