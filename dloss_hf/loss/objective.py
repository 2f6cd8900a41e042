"""The terms of Diagnostic Loss, from log-probabilities and targets."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from dloss_hf.loss.config import MASS_EPSILON, DiagnosticLossConfig
from dloss_hf.loss.pooling import POOLINGS, Groups
from dloss_hf.loss.scores import ScoredPositions, Scores
from dloss_hf.loss.target_batch import TargetBatch, Term

TERM_NAMES = ("pos", "neg", "clause", "grounding")
# Finite, so that a set whose tokens are all impossible still has a finite loss and gradient.
_LOG_ZERO = -1e9


def _log_masses(
    scores: Scores, scored: ScoredPositions, targets: TargetBatch, config: DiagnosticLossConfig
) -> Tensor:
    """[P]: the log of each target's mass at each of its positions."""
    # One entry for each real member of a pair's set: most sets are far smaller than the widest.
    ids, floor = targets["ids"].flatten(0, 1).sort(dim=1, descending=True).values, config.mass_floor
    sizes = (ids >= 0).sum(dim=1)[scored.pair_target]
    pair = torch.repeat_interleave(sizes, output_size=scored.member_count)
    place = torch.arange(len(pair), device=pair.device)
    place += (scored.pair_target * ids.shape[1] - sizes.cumsum(0) + sizes).gather(0, pair)
    flat = (scored.pair_position * scores.id_logp.shape[1]).gather(0, pair) + ids.flatten().gather(0, place)
    logp = scores.id_logp.flatten().gather(0, flat).clamp(min=_LOG_ZERO)
    log_mass = Groups(pair, len(sizes)).logsumexp(logp)
    return log_mass.clamp(min=math.log(floor) if floor else None, max=math.log1p(-MASS_EPSILON))


@dataclass(frozen=True)
class DiagnosticTerms:
    """A batch's share of each added term, before its lambda, and the `total` to add to cross-entropy."""

    values: Tensor  # [4], in the order of `TERM_NAMES`
    total: Tensor

    @classmethod
    def compute(
        cls,
        config: DiagnosticLossConfig,
        scores: Scores,
        scored: ScoredPositions,
        targets: TargetBatch,
        examples: Tensor,
        labels: Tensor,
        clause_weights: Tensor | None = None,
    ) -> "DiagnosticTerms":
        """`examples` and `labels` are the whole step's counts of reports with a target, and of labels.

        The paper's terms are means over reports. Ours share cross-entropy's divisor, so that their weight
        against one token of a report depends neither on its length nor on a prompt left in the labels.
        Without `clause_weights` [B, T], clauses count only where the config asks for flat ones.
        """
        if clause_weights is None:
            clause_weights = targets["token_weight"] * (config.clause_weighting == "flat")
        term, log_mass = targets["term"].flatten(), _log_masses(scores, scored, targets, config)
        groups = Groups(scored.pair_target, len(term))
        weight = targets["weight"].flatten() * (groups.counts > 0)

        def pooled_sum(kind: Term, pooling: str) -> Tensor:
            pooled = POOLINGS[pooling](log_mass, groups, config.tau)
            return torch.where(term == kind, weight * pooled, 0.0).sum()

        values = torch.stack(
            [
                -pooled_sum(Term.SUPPORTED, config.pos_pooling) / examples,
                pooled_sum(Term.UNSUPPORTED, config.neg_pooling) / examples,
                cross_entropy_sum(scores, scored, clause_weights) / labels,
                -pooled_sum(Term.GROUNDING, "mean") / labels,
            ]
        )
        weighted = [getattr(config, f"lambda_{name}") * v for name, v in zip(TERM_NAMES, values, strict=True)]
        return cls(values, sum(weighted[1:], weighted[0]))

    def logged(self) -> dict[str, Tensor]:
        return {f"dloss_{name}": value for name, value in zip(TERM_NAMES, self.values, strict=True)}


def as_divisor(total: Tensor) -> Tensor:
    """One for a total of zero, whose sums are zero too."""
    return torch.where(total > 0, total, 1.0)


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
