"""How much each clause counts, given what the model makes of the image."""

import torch
from torch import Tensor

from dloss_hf.loss.scores import ScoredPositions, Scores
from dloss_hf.loss.target_batch import TargetBatch

_LOWEST_LOG_MASS = -100.0
# Added to a finding's usual mass, so that a rise from nothing to next to nothing is no evidence.
_LEAST_MASS = 0.003
_FACTOR_PER_LIFT, _LARGEST_FACTOR = 5.0, 10.0


def grounding_log_masses(scores: Scores, scored: ScoredPositions, targets: TargetBatch) -> Tensor:
    """[B, A, C], without gradient: each concept's log-mass at each grounding position."""
    columns, length = targets["grounding_column"], targets["token_weight"].shape[1]
    rows = torch.arange(len(columns), device=columns.device)[:, None]
    places = torch.searchsorted(scored.rows * length + scored.columns, rows * length + columns)
    # Padding may point one past the scored positions, and padded ids point at the last column.
    logp = torch.nn.functional.pad(scores.id_logp.detach(), (0, 1, 0, 1), value=-torch.inf)[places]
    return logp[:, :, targets["concept_ids"][0]].logsumexp(dim=3).clamp(min=_LOWEST_LOG_MASS)


def evidence_weights(log_mass: Tensor, usual_mass: Tensor, push: Tensor, targets: TargetBatch) -> Tensor:
    """[B, T]: a clause counts as far as this image raises its finding's mass above the usual one.

    `log_mass` is [B, A, C]. `usual_mass` is [C], and so is `push`: from 0 for a finding that the model
    cannot read, to 1.
    """
    lift = log_mass.exp() / (usual_mass + _LEAST_MASS)
    return token_weights(push * (_FACTOR_PER_LIFT * (lift - 1)).clamp(0, _LARGEST_FACTOR), targets)


def token_weights(factor: Tensor, targets: TargetBatch) -> Tensor:
    """[B, T], from a `factor` for each concept's clause, [A, C] or [B, A, C]."""
    weight, counts = targets["clause_weight"] * factor, targets["token_weight"] > 0
    spans = targets["clause"].flatten(1, 2).unflatten(2, (2, 2))[..., None]
    columns = torch.arange(counts.shape[1], device=counts.device)
    applies = ((spans[:, :, :, 0] <= columns) & (columns < spans[:, :, :, 1])).any(dim=2)
    return (weight.flatten(1)[..., None] * applies).amax(dim=1) * counts
