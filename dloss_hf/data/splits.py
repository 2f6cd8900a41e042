"""Which rows are for training, validation and test, and that no study or patient is in two of them."""

import hashlib
from collections.abc import Iterable, Sequence

from dloss_hf.data.examples import Example
from dloss_hf.files.errors import DlossError
from dloss_hf.files.table_cells import shown_cell
from dloss_hf.files.table_columns import SPLIT_SPELLINGS

TRAIN, VALIDATION, TEST = "train", "validation", "test"


def read_split(cell: str, where: str) -> str:
    try:
        return SPLIT_SPELLINGS[cell.strip().casefold()]
    except KeyError:
        raise DlossError(
            f"{where}: the split {shown_cell(cell)} is not known. Use one of: {', '.join(SPLIT_SPELLINGS)}."
        ) from None


def check_splits_are_apart(examples: Iterable[Example]) -> None:
    """Refuses a study, patient or scan that is in two splits, since scores would then flatter the model."""
    first_seen: dict[tuple[str, str], Example] = {}
    for example in examples:
        for kind, key in _identities(example):
            first = first_seen.setdefault((kind, key), example)
            if first["split"] != example["split"]:
                raise DlossError(
                    f"One {kind} is in two splits: {first['split']} at {first['where']}, and "
                    f"{example['split']} at {example['where']}. Put all its rows in one split."
                )


def hold_out(examples: Sequence[Example], fraction: float) -> None:
    """Moves about `fraction` of the training rows to validation, by whole patients or else whole studies.

    The choice follows the ids alone, so every seed, process and row order gets the same one.
    """
    training = [example for example in examples if example["split"] == TRAIN]
    patients = {example["study"]: example["patient"] for example in training if example["patient"]}
    groups = [patients.get(example["study"], example["study"]) for example in training]
    ranked = sorted(set(groups), key=lambda group: hashlib.sha256(group.encode()).digest())
    chosen = set(ranked[: max(1, round(fraction * len(ranked)))])
    for example, group in zip(training, groups, strict=True):
        if group in chosen:
            example["split"] = VALIDATION


def _identities(example: Example) -> Iterable[tuple[str, str]]:
    yield "study", example["study"]
    if example["patient"]:
        yield "patient", example["patient"]
    for path in example["images"]:
        yield "scan", path
