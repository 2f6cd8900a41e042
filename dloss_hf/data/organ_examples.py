"""From examples of whole reports to examples of one organ each, and from organ texts back to a report."""

from collections import Counter
from collections.abc import Mapping, Sequence

from dloss_hf.concepts.mention import NORMAL
from dloss_hf.concepts.vocabulary import ConceptVocabulary
from dloss_hf.data.examples import Example, naming_row
from dloss_hf.files.progress import progress_if_slow
from dloss_hf.reports.organ_rows import OrganRow, split_report

_SIDES = ("supported", "unsupported")
_LABEL_KEYS = (*_SIDES, *(f"{side}_weights" for side in _SIDES))


def split_into_organs(
    examples: Sequence[Example], vocabulary: ConceptVocabulary, skipped: Counter[str]
) -> list[Example]:
    """A row for each organ that a report describes. Rows that have an organ already stay as they are."""
    rows = []
    for example in progress_if_slow(examples, "Splitting reports"):
        if "organ" in example:
            rows.append(example)
            continue
        with naming_row(example):
            organs = split_report(example["text"], vocabulary)
            rows += [_for_organ(example, described, vocabulary) for described in organs]
        skipped["with a report that describes no organ of the vocabulary"] += not organs
    return rows


def undescribed_organs(examples: Sequence[Example]) -> list[Example]:
    """A row with no text for each organ that a scan's report leaves out and some other report describes."""
    organs = dict.fromkeys(example["organ"] for example in examples)
    described = {(example["id"], example["organ"]) for example in examples}
    scans = {example["id"]: example for example in examples}
    return [
        {**_without_labels(example), "organ": organ, "text": ""}
        for scan, example in scans.items()
        for organ in organs
        if (scan, organ) not in described
    ]


def ask_for_each_organ(
    rows: Sequence[Example], organs: Sequence[str], vocabulary: ConceptVocabulary
) -> list[Example]:
    """What to generate. A whole scan is asked about every organ, whichever ones its reference describes."""
    examples = []
    for row in rows:
        with naming_row(row):
            if "organ" in row:
                examples.append({**row, "organ": vocabulary.find_organ(row["organ"])})
                continue
            references = _organ_texts(row, vocabulary)
        examples += [{**row, "organ": organ, "text": references.get(organ, "")} for organ in organs]
    return examples


def assemble_report(texts: Mapping[str, str], vocabulary: ConceptVocabulary) -> str:
    """One line an organ. A line gets a heading where it does not say what it is about: "Unremarkable."."""
    lines = (
        text if _names_its_organ(text, organ, vocabulary) else f"{organ[:1].upper()}{organ[1:]}: {text}"
        for organ, text in texts.items()
        if text
    )
    return "\n".join(dict.fromkeys(lines))


def _names_its_organ(text: str, organ: str, vocabulary: ConceptVocabulary) -> bool:
    named = {name for name, _, _ in vocabulary.organ_spans(text)}
    return organ in named or {mention.organ for mention in vocabulary.tag(text)} == {organ}


def _organ_texts(example: Example, vocabulary: ConceptVocabulary) -> dict[str, str]:
    return {row.organ: row.text for row in split_report(example["text"], vocabulary)}


def _for_organ(example: Example, described: OrganRow, vocabulary: ConceptVocabulary) -> Example:
    organ = described.organ
    row = {**example, "organ": organ, "text": described.text}
    if described.abnormal and not described.supported:
        row["supported"] = []  # Tagged alone, "normal in size but retracted" would be taught as normal.
    for side in _SIDES:
        if side in example:
            found = (vocabulary.find_concept(name) for name in example[side] if name.casefold() != NORMAL)
            row[side] = [concept for owner, concept in found if owner == organ]
    return row


def _without_labels(example: Example) -> Example:
    return {key: value for key, value in example.items() if key not in _LABEL_KEYS}
