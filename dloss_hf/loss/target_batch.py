"""The tensors that carry targets from the collator to the loss."""

from enum import IntEnum
from typing import TypedDict

from torch import Tensor

TARGETS_KEY = "dloss_targets"
IGNORE_INDEX = -100


class Term(IntEnum):
    PADDING = 0
    SUPPORTED = 1
    UNSUPPORTED = 2
    GROUNDING = 3
    WATCHED = 4  # a finding that the report does not state, at the grounding position: measured, not trained


class TargetBatch(TypedDict):
    """M targets for each of B rows of T labels. Positions index the labels, unshifted.

    Every tensor is row-first, because Accelerate slices a dispatched batch along dimension 0.
    """

    table: Tensor  # [B, K] long: the token ids that any concept uses, the same in every row
    ids: Tensor  # [B, M, W] long: a target's tokens as indices into `table`, padded with -1
    positions: Tensor  # [B, M, T] bool
    term: Tensor  # [B, M] long: a `Term`
    finding: Tensor  # [B, M] long: for a finding at the grounding position, its concept's number; else -1
    clause: Tensor  # [B, M, 4] long: the columns [start, stop) of a grounded clause, and of the report's end
    weight: Tensor  # [B, M]: sample weight * concept weight; in the paper's terms, over the report's total
    token_weight: Tensor  # [B, T]: the clause term's flat weight on each label's own -log P
    label_weight: Tensor  # [B, T]: each label's weight in cross-entropy
    examples: Tensor  # [B] long: reports with any target
    reports: Tensor  # [B] long: reports with or without one
    unanswered: Tensor  # [B] long: those of `reports` that hold no answer, as after truncation
