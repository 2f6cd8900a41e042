"""Which logits predict which labels."""

from typing import Any

import torch
from torch import Tensor

from dloss_hf.files.errors import DlossError
from dloss_hf.loss.scores import ScoredPositions
from dloss_hf.loss.target_batch import IGNORE_INDEX


def require_logits(logits: Any) -> Tensor:
    if not torch.is_tensor(logits) or logits.ndim != 3:
        raise DlossError(
            "The model returned no logits, and Diagnostic Loss cannot be computed without them. With Liger, "
            "set liger_kernel_config={'fused_linear_cross_entropy': False}. With Unsloth, set the "
            "environment variable UNSLOTH_RETURN_LOGITS=1 before importing it."
        )
    return logits


def same_length_columns(logits: Tensor, labels: Tensor, scored: ScoredPositions, shifted: bool) -> Tensor:
    """[N]: the column of `logits` [B, T, V] that predicts each scored position of `labels` [B, T]."""
    if logits.shape[:2] != labels.shape:
        raise _mismatch(logits, labels, "and nothing says where the difference lies")
    return scored.columns - int(shifted)


def next_token_labels(labels: Tensor) -> Tensor:
    """[B, T]: the label that each position of a causal model predicts."""
    return torch.nn.functional.pad(labels[:, 1:], (0, 1), value=IGNORE_INDEX)


def matched_columns(logits: Tensor, predicted: Tensor, labels: Tensor, scored: ScoredPositions) -> Tensor:
    """[N]: columns of `logits` [B, L, V] for a model that inserts positions, such as image tokens.

    `predicted` [B, L] is the model's own account of the label that each column predicts. Its labels are
    ours in the same order, and a grounding position keeps its distance from the label that follows it.
    """
    predicted = predicted.to(labels.device)
    rows, columns = (predicted != IGNORE_INDEX).nonzero(as_tuple=True)
    ours = scored.is_label
    if not (torch.equal(rows, scored.rows[ours]) and torch.equal(predicted[rows, columns], scored.labels[ours])):
        raise _mismatch(logits, labels, "and the model cut or changed labels inside forward")
    following = ours.cumsum(0) - ours.long()
    return columns[following] - (scored.columns[ours][following] - scored.columns)


def _mismatch(logits: Tensor, labels: Tensor, cause: str) -> DlossError:
    return DlossError(
        f"The logits have shape {list(logits.shape)} and the labels {list(labels.shape)}, {cause}. "
        "Expand image placeholders and truncate in the collator, so that the labels match the logits; or "
        "have the model pass its expanded labels, whole, to self.loss_function."
    )
