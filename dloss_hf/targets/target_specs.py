"""The DLoss authors' target files: JSONL rows that carry their own phrases and weights."""

import math
import warnings
from pathlib import Path
from typing import Any

from dloss_hf.concepts.vocabulary import ConceptVocabulary
from dloss_hf.files.errors import DlossError
from dloss_hf.files.table_columns import UniqueIds
from dloss_hf.files.tables import Row, open_table
from dloss_hf.targets.sample_labels import SampleLabels, WeightedConcepts

SCHEMA_VERSION = "diagnostic-loss-spec-v1"
_SIDES = ("positive_concepts", "negative_concepts")
# Stands in as the organ of rows that name none.
_WHOLE_REPORT = "report"


def read_target_specs(
    path: str | Path, vocabulary: ConceptVocabulary | None
) -> tuple[ConceptVocabulary, dict[str, SampleLabels]]:
    """The vocabulary (made from the file's phrases if none is given) and the labels by sample id."""
    table = open_table(path, required=["schema_version", "sample_id", *_SIDES])
    ids = UniqueIds("sample_id")
    names = _OwnPhrases() if vocabulary is None else _Lookup(vocabulary)
    samples = {}
    for row in table:
        sample_id = ids.read(row)
        try:
            samples[sample_id] = _read_row(row, names)
        except DlossError as error:
            raise DlossError(f"{row.where}: {error}") from error
    return names.vocabulary(table.path), samples


class _OwnPhrases:
    def __init__(self) -> None:
        self._organs: dict[str, dict[str, list[str]]] = {}
        self._varying: set[str] = set()

    def organ(self, name: str | None) -> str | None:
        return name

    def concept(self, organ: str | None, name: str, phrases: Any) -> tuple[str, str]:
        if not isinstance(phrases, list) or not phrases or not all(map(_is_text, phrases)):
            raise DlossError(f"the concept {name!r} needs 'phrases', a list of non-empty strings.")
        # The tokenizer map adds the form with a leading space itself.
        phrases = list(dict.fromkeys(phrase.strip() for phrase in phrases))
        organ = organ or _WHOLE_REPORT
        known = self._organs.setdefault(organ, {}).setdefault(name, phrases)
        if set(known) != set(phrases):
            self._varying.add(f"{organ}/{name}")
            known.extend([phrase for phrase in phrases if phrase not in known])
        return organ, name

    def vocabulary(self, path: Path) -> ConceptVocabulary:
        if not self._organs:
            raise DlossError(f"{path} has no concept in any row.")
        if self._varying:
            warnings.warn(
                f"{path}: the phrases of {', '.join(sorted(self._varying)[:5])} differ between rows. "
                "Every row uses all of them.",
                stacklevel=4,
            )
        try:
            return ConceptVocabulary(self._organs, name=path.stem)
        except DlossError as error:
            raise DlossError(f"{path}: {error}") from error


class _Lookup:
    def __init__(self, vocabulary: ConceptVocabulary) -> None:
        self._vocabulary = vocabulary

    def organ(self, name: str | None) -> str | None:
        return self._vocabulary.find_organ(name) if name else None

    def concept(self, organ: str | None, name: str, phrases: Any) -> tuple[str, str]:
        return self._vocabulary.find_concept(name, organ)

    def vocabulary(self, path: Path) -> ConceptVocabulary:
        return self._vocabulary


def _read_row(row: Row, names: _OwnPhrases | _Lookup) -> SampleLabels:
    if row.text("schema_version") != SCHEMA_VERSION:
        raise DlossError(f"schema_version is {row.text('schema_version')!r}, and must be {SCHEMA_VERSION!r}.")
    organ = names.organ(_organ_name(row))
    sides: list[WeightedConcepts] = []
    for side in _SIDES:
        entries = row.values.get(side)
        if not isinstance(entries, list) or not all(
            isinstance(entry, dict) and _is_text(entry.get("name")) for entry in entries
        ):
            raise DlossError(f"{side} must be a list of objects, each with a 'name' and 'phrases'.")
        sides.append(
            {
                names.concept(organ, entry["name"].strip(), entry.get("phrases")): _weight(
                    entry.get("weight")
                )
                for entry in entries
            }
        )
    supported, unsupported = sides
    for _, concept in sorted(supported.keys() & unsupported.keys()):
        raise DlossError(f"{concept!r} is both positive and negative. Keep it on one side.")
    has_targets = bool(supported or unsupported)
    return SampleLabels(
        supported, unsupported, organ if has_targets else None, _weight(row.values.get("sample_weight"))
    )


def _organ_name(row: Row) -> str | None:
    """The authors' tools write the organ into both `text_unit` ("liver finding") and the id ("7::liver")."""
    unit, _, last_word = row.text("text_unit").rpartition(" ")
    if last_word == "finding" and unit not in ("", "organ", "one organ"):
        return unit
    _, separator, suffix = row.text("sample_id").rpartition("::")
    return suffix if separator and not suffix.isdigit() else None


def _is_text(value: Any) -> bool:
    return isinstance(value, str) and bool(value.strip())


def _weight(value: Any) -> float:
    if value is None:
        return 1.0
    if type(value) not in (int, float) or not 0 <= value < math.inf:
        raise DlossError(f"a weight must be a number, 0 or more, not {value!r}.")
    return float(value)
