"""The tensors that carry targets from the collator to the loss."""

from enum import IntEnum
from typing import TypedDict

from torch import Tensor

TARGETS_KEY = "dloss_targets"
IGNORE_INDEX = -100
STATED, UNSTATED, UNKNOWN = 1, 0, -1


class Term(IntEnum):
    PADDING = 0
    SUPPORTED = 1
    UNSUPPORTED = 2
    GROUNDING = 3


class TargetBatch(TypedDict):
    """M targets for each of B rows of T labels. Positions index the labels, unshifted.

    A row also has up to A reports that follow an image and a prompt. For those, the mass of each of the
    vocabulary's C concepts is measured at the grounding position.

    Every tensor is row-first, because Accelerate slices a dispatched batch along dimension 0.
    """

    table: Tensor  # [B, K] long: the token ids that any concept uses, the same in every row
    ids: Tensor  # [B, M, W] long: a target's tokens as indices into `table`, padded with -1
    positions: Tensor  # [B, M, T] bool
    term: Tensor  # [B, M] long: a `Term`
    weight: Tensor  # [B, M]: sample weight * concept weight; in the paper's terms, over the report's total
    token_weight: Tensor  # [B, T]: each label's weight in the clause term, if all clauses count alike
    label_weight: Tensor  # [B, T]: each label's weight in cross-entropy

    concept_ids: Tensor  # [B, C, W] long: as `ids`, for every concept; the same in every row
    grounding_column: Tensor  # [B, A] long: 0 for padding
    stated: Tensor  # [B, A, C] long: STATED, UNSTATED or UNKNOWN
    clause: Tensor  # [B, A, C, 4] long: the columns [start, stop) of a finding's clause, and of the ending
    clause_weight: Tensor  # [B, A, C]: sample weight * concept weight
    study_keys: Tensor  # [B, A, 2] long: digests of the image and of the text, to recognise a copy

    examples: Tensor  # [B] long: reports with any target
    reports: Tensor  # [B] long: reports with or without one
    unanswered: Tensor  # [B] long: those of `reports` that hold no answer, as after truncation


def concept_token_ids(targets: TargetBatch) -> list[list[int]]:
    return [targets["table"][0][ids[ids >= 0]].tolist() for ids in targets["concept_ids"][0]]
