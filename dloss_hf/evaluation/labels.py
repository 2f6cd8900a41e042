"""A table of known findings, as the truth to score against."""

import re
from dataclasses import dataclass
from pathlib import Path

from dloss_hf.concepts.mention import NORMAL
from dloss_hf.concepts.vocabulary import ConceptVocabulary
from dloss_hf.evaluation.finding_reader import Finding
from dloss_hf.files.table_columns import ID_COLUMNS, UniqueIds
from dloss_hf.files.tables import open_table
from dloss_hf.targets.label_columns import LabelColumns


@dataclass(frozen=True)
class Labels:
    findings: set[Finding]  # those that the table has a column for; no other is scored
    present: dict[str, set[Finding]]  # by study id


def read_labels(path: Path, vocabulary: ConceptVocabulary, uncertain: str) -> Labels:
    """1 is present, 0 and blank are absent, and -1 is what `uncertain` says."""
    table = open_table(path)
    ids = UniqueIds(table.column(table.find(*ID_COLUMNS) or "id"))
    columns = LabelColumns(table, vocabulary)
    findings = {finding for finding in columns.concepts.values() if finding[1] != NORMAL}
    present = {}
    for row in table:
        labels = columns.read(row)
        counted = set(labels.supported)
        if uncertain == "present" and any(row.text(column) for column in columns.concepts):
            counted = findings - set(labels.unsupported)
        present[ids.read(row)] = counted & findings
    # MIMIC-CXR calls one study 50414267 among its labels and s50414267 among its reports.
    prefixed = {f"s{study}": found for study, found in present.items() if re.fullmatch(r"\d{8}", study)}
    return Labels(findings, prefixed | present)
