"""The terms of Diagnostic Loss, from log-probabilities and targets."""

import math

import torch
from torch import Tensor

from dloss_hf.loss.config import MASS_EPSILON, DiagnosticLossConfig
from dloss_hf.loss.pooling import POOLINGS, Groups
from dloss_hf.loss.scores import ScoredPositions, Scores
from dloss_hf.loss.target_batch import TargetBatch, Term

TERM_NAMES = ("pos", "neg", "clause", "grounding")
# Finite, so that a set whose tokens are all impossible still has a finite loss and gradient.
_LOG_ZERO = -1e9


def term_sums(
    scores: Scores, scored: ScoredPositions, targets: TargetBatch, config: DiagnosticLossConfig
) -> Tensor:
    """[4]: each term of `TERM_NAMES`, summed over the batch's reports, before its lambda."""
    term = targets["term"].flatten()
    groups = Groups(scored.pair_target, len(term))
    log_mass = _log_mass(scores.id_logp, scored, targets["ids"], config.mass_floor)
    weight = targets["weight"].flatten() * (groups.counts > 0)

    def pooled_sum(kind: Term, pooling: str) -> Tensor:
        return torch.where(term == kind, weight * POOLINGS[pooling](log_mass, groups, config.tau), 0.0).sum()

    clause_weight = targets["token_weight"][scored.rows, scored.columns]
    return torch.stack(
        [
            -pooled_sum(Term.SUPPORTED, config.pos_pooling),
            pooled_sum(Term.UNSUPPORTED, config.neg_pooling),
            -torch.where(scored.is_label, clause_weight * scores.label_logp, 0.0).sum(),
            -pooled_sum(Term.GROUNDING, "mean"),
        ]
    )


def weigh_terms(terms: Tensor, config: DiagnosticLossConfig) -> Tensor:
    """The scalar that `terms` [4] add to cross-entropy."""
    pos, neg, clause, grounding = terms.unbind()
    return (
        config.lambda_pos * pos
        + config.lambda_neg * neg
        + config.lambda_clause * clause
        + config.lambda_grounding * grounding
    )


def cross_entropy_sum(
    scores: Scores, scored: ScoredPositions, label_weight: Tensor | None = None, smoothing: float = 0.0
) -> Tensor:
    """The sum over the labels of -log P, weighted by `label_weight` [B, T]."""
    logp = scores.label_logp
    if smoothing:
        assert scores.mean_logp is not None
        logp = (1 - smoothing) * logp + smoothing * scores.mean_logp
    if label_weight is not None:
        logp = logp * label_weight[scored.rows, scored.columns]
    return -torch.where(scored.is_label, logp, 0.0).sum()


def _log_mass(id_logp: Tensor, scored: ScoredPositions, ids: Tensor, floor: float) -> Tensor:
    """[P]: the log of each target's mass at each of its positions. `id_logp` is [N, K], `ids` [B, M, W]."""
    members = ids.flatten(0, 1)[scored.pair_target]
    flat = scored.pair_position[:, None] * id_logp.shape[1] + members.clamp(min=0)
    logp = id_logp.clamp(min=_LOG_ZERO).flatten().gather(0, flat.flatten()).view_as(flat)
    log_mass = logp.masked_fill(members < 0, _LOG_ZERO).logsumexp(dim=1)
    return log_mass.clamp(min=math.log(floor) if floor else None, max=math.log1p(-MASS_EPSILON))
