"""CheXpert-style labels: one column a concept, holding 1, 0, -1 or nothing."""

import re
import unicodedata
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from difflib import get_close_matches
from pathlib import Path

from dloss_hf.concepts.vocabulary import ConceptVocabulary
from dloss_hf.files.errors import DlossError
from dloss_hf.files.table_cells import NAME_WORDS, fold_name, shown_cell
from dloss_hf.files.table_columns import ID_COLUMNS, UniqueIds
from dloss_hf.files.tables import Row, Table, open_table
from dloss_hf.targets.row_columns import RowColumns

_PRESENT, _ABSENT, _UNCERTAIN, _BLANK = "present", "absent", "uncertain", "blank"
_MEANINGS = {
    **dict.fromkeys(("1", "true", "yes"), _PRESENT),
    **dict.fromkeys(("0", "false", "no"), _ABSENT),
    "-1": _UNCERTAIN,
    **dict.fromkeys(("", "nan", "na", "n/a", "null"), _BLANK),
}
_NUMBERS = {1.0: "1", 0.0: "0", -1.0: "-1"}
_USUAL_IDS = (*ID_COLUMNS, "path")  # CheXpert's rows have a path and no id
# It sums up the other columns and is no concept of its own.
_SUMMARY_COLUMN = "nofinding"
_BOOKKEEPING = re.compile(r"(.*[ _]|u|study|subject|patient)?id|index|fold|few.?shot|sex|age|unnamed.*", re.I)


def read_label_columns(
    path: str | Path,
    vocabulary: ConceptVocabulary,
    id_column: str | None = None,
    columns: Sequence[str] | None = None,
    blank: str = "unsupported",
    uncertain: str = "ignore",
) -> tuple[set[tuple[str, str]], dict[str, RowColumns]]:
    """The (organ, concept) pairs that have a column, and the labels by sample id.

    `uncertain` is what -1 counts as: "present", "absent", or "ignore" for no target.
    """
    if blank not in ("unsupported", "ignore"):
        raise DlossError(f"blank must be 'unsupported' or 'ignore', not {blank!r}.")
    against = {_ABSENT, _BLANK} if blank == "unsupported" else {_ABSENT}
    in_favour = {_PRESENT}
    if uncertain != "ignore":
        (in_favour if uncertain == _PRESENT else against).add(_UNCERTAIN)
    table = open_table(path, required=[*filter(None, [id_column]), *(columns or [])], usual=_USUAL_IDS)
    ids = UniqueIds(table.column(id_column or table.find(*_USUAL_IDS) or "id"))
    concepts, summary = _concept_columns(table, vocabulary, columns), table.find(_SUMMARY_COLUMN)

    def labels(row: Row) -> RowColumns:
        stated: dict[tuple[str, str], set[str]] = {}
        for column, concept in concepts.items():
            stated.setdefault(concept, set()).add(_checked_meaning(row, column))
        summarised = summary and _checked_meaning(row, summary) != _BLANK
        if not summarised and all(meanings == {_BLANK} for meanings in stated.values()):
            return RowColumns(supported={}, unsupported={})  # The row was never labelled.
        return RowColumns(
            supported={concept: 1.0 for concept, meanings in stated.items() if meanings & in_favour},
            unsupported={concept: 1.0 for concept, meanings in stated.items() if meanings <= against},
        )

    return set(concepts.values()), {ids.read(row): labels(row) for row in table}


def _concept_columns(
    table: Table, vocabulary: ConceptVocabulary, chosen: Sequence[str] | None
) -> dict[str, tuple[str, str]]:
    concepts, unknown = {}, {}
    for column in map(table.column, chosen or table.columns):
        if fold_name(column) == _SUMMARY_COLUMN or (not chosen and _BOOKKEEPING.fullmatch(column)):
            continue
        try:
            concepts[column] = vocabulary.find_concept(column)
        except DlossError as error:
            unknown[column] = error
    # A misspelt label column must not drop out of training unnoticed.
    for column in unknown if chosen else _holding_labels(table, list(unknown), vocabulary):
        raise DlossError(
            f"{table.path}, column {shown_cell(column, words=NAME_WORDS)}: {unknown[column]} "
            "Rename or remove the column; for training, you can also list the label columns to use."
        )
    if not concepts:
        raise DlossError(f"{table.path} has no column that names a concept of {vocabulary.name!r}.")
    # The order of the columns must not change a run.
    return dict(sorted(concepts.items(), key=lambda item: item[1]))


def _meaning(cell: str) -> str | None:
    if cell not in _MEANINGS and len(cell) < 30:
        cell = unicodedata.normalize("NFKC", cell).casefold().replace("\N{MINUS SIGN}", "-")
        with suppress(ValueError):
            cell = _NUMBERS.get(float(cell.replace(",", ".")), cell)
    return _MEANINGS.get(cell)


def _checked_meaning(row: Row, column: str) -> str:
    cell = row.text(column)
    meaning = _meaning(cell)
    if meaning is None:
        raise DlossError(
            f"{row.where}: column {column!r} holds {shown_cell(cell)}. A label is 1, 0, -1 or blank."
        )
    return meaning


def _holding_labels(table: Table, columns: list[str], vocabulary: ConceptVocabulary) -> Iterator[str]:
    """Those with labels and a few stray cells, and those named much like a concept with mostly labels."""
    cells = Counter((column, _meaning(row.text(column))) for row in table for column in columns)
    names = [fold_name(concept) for concepts in vocabulary.organs.values() for concept in concepts]
    for column in columns:
        labels = sum(cells[column, meaning] for meaning in (_PRESENT, _ABSENT, _UNCERTAIN))
        strays = cells[column, None]
        is_near = get_close_matches(fold_name(column), names, 1, 0.8)
        if (is_near and strays <= labels) or (strays < labels and strays <= max(1, labels / 10)):
            yield column
