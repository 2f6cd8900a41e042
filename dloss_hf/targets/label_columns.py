"""CheXpert-style labels: one column a concept, holding 1, 0, -1 or nothing."""

import re
import unicodedata
from collections.abc import Sequence
from contextlib import suppress

from dloss_hf.concepts.vocabulary import ConceptVocabulary
from dloss_hf.files.errors import DlossError
from dloss_hf.files.table_cells import fold_name
from dloss_hf.files.tables import Row, Table
from dloss_hf.targets.sample_labels import SampleLabels

_PRESENT, _ABSENT, _UNCERTAIN, _BLANK = "present", "absent", "uncertain", "blank"
_MEANINGS = {
    **dict.fromkeys(("1", "true", "yes"), _PRESENT),
    **dict.fromkeys(("0", "false", "no"), _ABSENT),
    "-1": _UNCERTAIN,
    **dict.fromkeys(("", "nan", "na", "n/a", "null"), _BLANK),
}
_NUMBERS = {1.0: "1", 0.0: "0", -1.0: "-1"}
# It sums up the other columns and is no concept of its own.
_SUMMARY_COLUMN = "nofinding"
_BOOKKEEPING = re.compile(r"(.*[ _]|u|study|subject|patient)?id|index|fold|few.?shot|sex|age|unnamed.*", re.I)


class LabelColumns:
    """Reads the label columns of a table, which may be the training table itself."""

    def __init__(
        self,
        table: Table,
        vocabulary: ConceptVocabulary,
        columns: Sequence[str] | None = None,
        *,
        blank: str = "unsupported",
    ) -> None:
        if blank not in ("unsupported", "ignore"):
            raise DlossError(f"blank must be 'unsupported' or 'ignore', not {blank!r}.")
        self._against = {_ABSENT, _BLANK} if blank == "unsupported" else {_ABSENT}
        self._summary = table.find(_SUMMARY_COLUMN)
        self.concepts: dict[str, tuple[str, str]] = {}
        unknown = {}
        for column in map(table.column, columns or table.columns):
            if fold_name(column) == _SUMMARY_COLUMN or (not columns and _BOOKKEEPING.fullmatch(column)):
                continue
            try:
                self.concepts[column] = vocabulary.find_concept(column)
            except DlossError as error:
                unknown[column] = error
        # A misspelt label column must not drop out of training unnoticed.
        for column in unknown if columns else _holding_labels(table, list(unknown)):
            raise DlossError(
                f"{table.path}, column {column!r}: {unknown[column]} "
                "Rename the column, or list the label columns to use."
            )
        if not self.concepts:
            raise DlossError(f"{table.path} has no column that names a concept of {vocabulary.name!r}.")
        # The order of the columns must not change a run.
        self.concepts = dict(sorted(self.concepts.items(), key=lambda item: item[1]))

    def read(self, row: Row) -> SampleLabels:
        """A row with nothing but blanks was never labelled, and gets no target."""
        stated: dict[tuple[str, str], set[str]] = {}
        for column, concept in self.concepts.items():
            stated.setdefault(concept, set()).add(_checked_meaning(row, column))
        summarised = self._summary and _checked_meaning(row, self._summary) != _BLANK
        if not summarised and all(meanings == {_BLANK} for meanings in stated.values()):
            return SampleLabels({}, {})
        return SampleLabels(
            supported={concept: 1.0 for concept, meanings in stated.items() if _PRESENT in meanings},
            unsupported={concept: 1.0 for concept, meanings in stated.items() if meanings <= self._against},
        )


def _meaning(cell: str) -> str | None:
    if cell not in _MEANINGS:
        cell = unicodedata.normalize("NFKC", cell).casefold().replace("\N{MINUS SIGN}", "-")
        with suppress(ValueError):
            cell = _NUMBERS.get(float(cell.replace(",", ".")), cell)
    return _MEANINGS.get(cell)


def _checked_meaning(row: Row, column: str) -> str:
    cell = row.text(column)
    meaning = _meaning(cell)
    if meaning is None:
        shown = repr(cell) if len(cell) <= 12 else "text"
        raise DlossError(f"{row.where}: column {column!r} holds {shown}. A label is 1, 0, -1 or blank.")
    return meaning


def _holding_labels(table: Table, columns: list[str]) -> list[str]:
    filled: set[str] = set()
    for row in table:
        meanings = {column: _meaning(row.text(column)) for column in columns}
        columns = [column for column in columns if meanings[column]]
        filled.update(column for column in columns if meanings[column] != _BLANK)
        if not columns:
            break
    return [column for column in columns if column in filled]
