"""Scores from logits that the model has already built."""

from typing import Any

import torch
from torch import Tensor

from dloss_hf.loss.scores import ScoredPositions, Scores


def chunk_elements(device: torch.device) -> int:
    """How many logits to hold at once: within a CPU's cache, or enough to keep a GPU busy."""
    return 2**20 if device.type == "cpu" else 2**26


def wanted_ids(scored: ScoredPositions) -> Tensor:
    """[N, 1 + K]: each position's label, then the table."""
    return torch.cat([scored.labels[:, None], scored.table.expand(len(scored.labels), -1)], dim=1)


class _LogProbabilities(torch.autograd.Function):
    """Works through the scored rows in chunks, so the only full-size tensor is the logits' gradient."""

    @staticmethod
    def forward(
        ctx: Any, logits: Tensor, rows: Tensor, columns: Tensor, wanted: Tensor, statistics: bool
    ) -> tuple[Tensor, ...]:
        ctx.step = max(1, chunk_elements(logits.device) // logits.shape[-1])
        normaliser, mean, entropy, peak = logits.new_zeros((4, len(rows)), dtype=torch.float32)
        for start in range(0, len(rows), ctx.step):
            part = slice(start, start + ctx.step)
            chunk = logits[rows[part], columns[part]].float()
            normaliser[part] = chunk.logsumexp(dim=1)
            mean[part] = chunk.mean(dim=1)
            if statistics:
                peak[part] = chunk.amax(dim=1)
                entropy[part] = torch.special.entr(chunk.softmax(dim=1)).sum(dim=1)
        picked = logits[rows[:, None], columns[:, None], wanted].float()
        entropy, is_top = entropy.clone(), picked[:, 0] >= peak
        ctx.save_for_backward(logits, rows, columns, wanted, normaliser)
        ctx.mark_non_differentiable(entropy, is_top)
        return picked - normaliser[:, None], mean - normaliser, entropy, is_top

    @staticmethod
    def backward(ctx: Any, grad_logp: Tensor, grad_mean: Tensor, *unused: Tensor) -> tuple[Any, ...]:
        logits, rows, columns, wanted, normaliser = ctx.saved_tensors
        grad_normaliser = -grad_logp.sum(dim=1) - grad_mean
        grad_logits = torch.zeros_like(logits)
        for start in range(0, len(rows), ctx.step):
            part = slice(start, start + ctx.step)
            chunk = logits[rows[part], columns[part]].float()
            chunk.sub_(normaliser[part, None]).exp_().mul_(grad_normaliser[part, None])
            chunk.add_(grad_mean[part, None] / logits.shape[-1])
            chunk.scatter_add_(1, wanted[part], grad_logp[part])
            grad_logits[rows[part], columns[part]] = chunk.to(logits.dtype)
        return grad_logits, None, None, None, None


def dense_scores(
    logits: Tensor, columns: Tensor, scored: ScoredPositions, statistics: bool = False
) -> Scores:
    """`logits` is [B, L, V]. `columns` [N] says which of the L predicts each scored position."""
    scored = scored.to(logits.device)
    logp, mean_logp, entropy, is_top = _LogProbabilities.apply(
        logits, scored.rows, columns.to(logits.device), wanted_ids(scored), statistics
    )
    if not statistics:
        entropy = is_top = None
    return Scores(logp[:, 0], logp[:, 1:], mean_logp, entropy, is_top)
