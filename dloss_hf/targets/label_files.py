"""Labels that users already have, as the row keys that the collator reads."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Literal

from dloss_hf.concepts.vocabulary import ConceptVocabulary, as_vocabulary
from dloss_hf.files.errors import DlossError
from dloss_hf.files.table_cells import cell_text, shown_cell
from dloss_hf.targets.label_columns import read_label_columns
from dloss_hf.targets.row_columns import RowColumns, find_labels
from dloss_hf.targets.target_specs import read_target_specs

VocabularySource = str | Path | ConceptVocabulary


class LabelFile:
    """Labels by sample id, to train on in place of the tagger's.

    ```python
    labels = LabelFile.from_columns("chexpert.csv", "chest-xray", id_column="study_id")
    dataset = dataset.map(lambda row: labels.for_row(row["study_id"]))
    trainer = DiagnosticTrainer(..., train_dataset=dataset, concepts=labels.vocabulary)
    ```
    """

    def __init__(self, path: Path, vocabulary: ConceptVocabulary, samples: Mapping[str, RowColumns]) -> None:
        if not samples:
            raise DlossError(f"{path} has no rows of labels.")
        self.path = path
        self.vocabulary = vocabulary
        self._samples = samples

    @classmethod
    def from_targets(cls, path: str | Path, concepts: VocabularySource | None = None) -> "LabelFile":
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
        concepts: VocabularySource,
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
        _, samples = read_label_columns(path, vocabulary, id_column, columns, blank)
        return cls(Path(path), vocabulary, samples)

    def for_row(self, sample_id: str | int, organ: str | None = None) -> dict[str, Any]:
        """The keys to add to a row: `supported`, `unsupported`, their `_weights`, `sample_weight`, `organ`.

        With `organ`, the id `ID::organ` is tried first, and only that organ's concepts are kept.
        `organ` is among the keys only for one organ's row; otherwise names read "organ/concept".
        """
        typed = cell_text(sample_id)
        labels = find_labels(self._samples, *([f"{typed}::{organ}"] if organ else []), typed)
        if labels is None:
            raise DlossError(
                f"{self.path} has no labels for the id {shown_cell(typed)}. "
                f"Its ids look like {shown_cell(next(iter(self._samples)))}. Add a row for every sample."
            )
        return labels.row_keys(self.vocabulary.find_organ(organ) if organ else None)
