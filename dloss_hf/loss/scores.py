"""What the loss asks of a head, and what it gets back."""

from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from dloss_hf.files.errors import DlossError
from dloss_hf.loss.target_batch import IGNORE_INDEX, TargetBatch, Term


@dataclass(frozen=True)
class ScoredPositions:
    """The N positions that any term scores, and the P pairs of a target and one of its positions."""

    rows: Tensor  # [N]
    columns: Tensor  # [N]: into the unshifted labels
    labels: Tensor  # [N]: 0 where `is_label` is false
    is_label: Tensor  # [N] bool: false at grounding positions
    table: Tensor  # [K]: the token ids whose log-probabilities are wanted
    pair_target: Tensor  # [P]: into the flattened [B * M] targets
    pair_position: Tensor  # [P]: into N
    label_count: int
    member_count: int  # the sizes of the P pairs' token sets, added up

    def to(self, device: torch.device) -> "ScoredPositions":
        return replace(self, **_moved(self, device))


@dataclass(frozen=True)
class Scores:
    """Float32 log-probabilities at the scored positions."""

    label_logp: Tensor  # [N]
    id_logp: Tensor  # [N, K]
    mean_logp: Tensor | None = None  # [N]: the mean over the vocabulary, for label smoothing
    entropy: Tensor | None = None  # [N], without gradient
    is_top: Tensor | None = None  # [N] bool: the label is the likeliest token

    def to(self, device: torch.device) -> "Scores":
        return replace(self, **_moved(self, device))


def _moved(record: ScoredPositions | Scores, device: torch.device) -> dict[str, Any]:
    return {name: value.to(device) for name, value in vars(record).items() if torch.is_tensor(value)}


def predicted_labels(labels: Tensor, shifted: bool) -> Tensor:
    """`labels` [B, T] without the first column if the model is `shifted`: nothing predicts that one."""
    if not shifted:
        return labels
    labels = labels.clone()
    labels[:, 0] = IGNORE_INDEX
    return labels


def find_scored_positions(
    labels: Tensor, targets: TargetBatch, measured: Tensor | None = None
) -> ScoredPositions:
    """`labels` is [B, T], from `predicted_labels`. This holds the micro-batch's one host sync.

    `measured` [B, A] are further columns to score, with 0 for none.
    """
    positions = targets["positions"]
    batch, slots, length = positions.shape
    if labels.shape != (batch, length):
        raise DlossError(
            f"The labels have shape {list(labels.shape)}, but the targets were built for {[batch, length]}. "
            "Pad or cut the labels inside the collator that DiagnosticDataCollator wraps, not after it."
        )
    labelled = labels != IGNORE_INDEX
    is_grounding = (targets["term"] == Term.GROUNDING)[:, :, None]
    positions = positions & (labelled[:, None] | is_grounding)
    scored = labelled | positions.any(dim=1)
    if measured is not None:
        scored |= torch.zeros_like(scored).scatter(1, measured, measured > 0)

    spans, sizes = positions.count_nonzero(dim=2), (targets["ids"] >= 0).sum(dim=2)
    counts = torch.stack([labelled.sum(), scored.sum(), spans.sum(), (spans * sizes).sum()]).tolist()
    flat, rank = _true_indices(scored, counts[1])
    pairs, _ = _true_indices(positions, counts[2])
    pair_target = pairs // length
    return ScoredPositions(
        rows=flat // length,
        columns=flat % length,
        labels=labels.flatten()[flat].clamp(min=0),
        is_label=labelled.flatten()[flat],
        table=targets["table"][0],
        pair_target=pair_target,
        pair_position=rank[pair_target // slots * length + pairs % length].long() - 1,
        label_count=counts[0],
        member_count=counts[3],
    )


def _true_indices(mask: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """The flat indices of the `count` true entries, and the running count. `nonzero` would sync again."""
    running = mask.flatten().cumsum(0, dtype=torch.int32)
    wanted = torch.arange(1, count + 1, dtype=torch.int32, device=mask.device)
    return torch.searchsorted(running, wanted), running
