"""Labels that users already have, as the row keys that the collator reads."""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Literal

from dloss_hf.concepts.vocabulary import ConceptVocabulary, as_vocabulary
from dloss_hf.files.errors import DlossError
from dloss_hf.files.table_cells import cell_text
from dloss_hf.files.table_columns import ID_COLUMNS, UniqueIds
from dloss_hf.files.tables import open_table
from dloss_hf.targets.label_columns import LabelColumns
from dloss_hf.targets.sample_labels import SampleLabels
from dloss_hf.targets.target_specs import read_target_specs

Concepts = str | Path | ConceptVocabulary
_USUAL_IDS = (*ID_COLUMNS, "path")  # CheXpert's rows have a path and no id


class LabelFile:
    """Labels by sample id, to train on in place of the tagger's.

    ```python
    labels = LabelFile.from_columns("chexpert.csv", "chest-xray", id_column="study_id")
    dataset = dataset.map(lambda row: labels.for_row(row["study_id"]))
    trainer = DiagnosticTrainer(..., train_dataset=dataset, concepts=labels.vocabulary)
    ```
    """

    def __init__(
        self, path: Path, vocabulary: ConceptVocabulary, samples: Mapping[str, SampleLabels]
    ) -> None:
        if not samples:
            raise DlossError(f"{path} has no rows of labels.")
        self.path = path
        self.vocabulary = vocabulary
        self._samples = samples

    @classmethod
    def from_targets(cls, path: str | Path, concepts: Concepts | None = None) -> "LabelFile":
        """Read the DLoss authors' `diagnostic-loss-spec-v1` JSONL, with its weights.

        Without `concepts`, the file's own phrases make `vocabulary`. With it, names are looked up there
        and the file's phrases are not used.
        """
        vocabulary, samples = read_target_specs(path, None if concepts is None else as_vocabulary(concepts))
        return cls(Path(path), vocabulary, samples)

    @classmethod
    def from_columns(
        cls,
        path: str | Path,
        concepts: Concepts,
        *,
        id_column: str | None = None,
        columns: Sequence[str] | None = None,
        blank: Literal["unsupported", "ignore"] = "unsupported",
    ) -> "LabelFile":
        """Read a table with one column a concept: 1 is supported, 0 unsupported, -1 no target.

        `columns` defaults to every column that names a concept. A blank cell means that the report does not
        mention the concept, so it is unsupported; pass `blank="ignore"` where it means "not labelled".
        """
        vocabulary = as_vocabulary(concepts)
        required = [*([id_column] if id_column else []), *(columns or [])]
        table = open_table(path, required=required, usual=_USUAL_IDS)
        id_column = table.column(id_column or table.find(*_USUAL_IDS) or "id")
        reader = LabelColumns(table, vocabulary, columns, blank=blank)
        ids = UniqueIds(id_column)
        return cls(table.path, vocabulary, {ids.read(row): reader.read(row) for row in table})

    def for_row(self, sample_id: str | int, organ: str | None = None) -> dict[str, Any]:
        """The keys to add to a row: `supported`, `unsupported`, their `_weights`, `sample_weight`, `organ`.

        With `organ`, the id `ID::organ` is tried first, and only that organ's concepts are kept.
        `organ` is among the keys only for one organ's row; otherwise names read "organ/concept".
        """
        typed = cell_text(sample_id)
        # MIMIC-CXR calls one study s50414267 among its reports and 50414267 among its labels.
        candidates = [typed, re.sub(r"^s(?=\d{8}$)", "", typed)]
        if organ:
            candidates.insert(0, f"{typed}::{organ}")
        for candidate in candidates:
            if candidate in self._samples:
                return self._samples[candidate].row_keys(self.vocabulary.find_organ(organ) if organ else None)
        raise DlossError(
            f"{self.path} has no labels for the id {' or '.join(map(repr, dict.fromkeys(candidates)))}. "
            f"Its ids look like {next(iter(self._samples))[:80]!r}. Add a row for every sample."
        )
