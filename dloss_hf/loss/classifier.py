"""A linear classifier of findings, fitted in closed form, and its scores of rows left out of the fit."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor, nn

from dloss_hf.loss.readability import Readability, judge

# The ridge penalty for each feature: it expects them to explain a ninth of a finding's variance.
_PENALTY = 8.0
# About 2.5 true ones: each row is in the fit of every other, which doubles the variance.
_STANDARD_ERRORS = 3.5


def ridge_operator(centred: Tensor, strength: float = _PENALTY) -> Tensor:
    """From features [rows, width] to the [width, rows] that turns centred targets into weights."""
    penalty = strength * centred.var(dim=0).sum().clamp(min=1e-12) * torch.eye(centred.shape[1])
    return torch.linalg.solve(centred.T @ centred + penalty, centred.T)


def left_out_scores(features: Tensor, targets: Tensor, operator: Tensor) -> np.ndarray:
    """[rows, findings], in standard deviations, from centred `features` [rows, width] and centred `targets`.

    Each row is scored by a fit to all the others, which cannot have memorised it. `operator` is the ridge's.
    """
    leverage = (features * operator.T).sum(dim=1, keepdim=True)
    left_out = (features @ (operator @ targets) - leverage * targets) / (1 - leverage)
    return (left_out / left_out.std(dim=0).nan_to_num().clamp(min=1e-12)).numpy()


def judge_left_out(scores: np.ndarray, stated: np.ndarray) -> Readability:
    """Both are [rows, findings]."""
    return judge(scores, np.zeros_like(scores), stated, np.ones(len(scores)), _STANDARD_ERRORS)


def word_embeddings(embed: nn.Module, token_ids: Sequence[Sequence[int]], uses: Tensor) -> Tensor:
    """[findings, width]: the mean embedding of each finding's tokens, weighted by their `uses` [V]."""
    words = []
    for own in token_ids:
        ids = torch.tensor(own, dtype=torch.long)
        shares = uses[ids].double() + 0.01
        words.append(shares / shares.sum() @ embed(ids.to(next(embed.parameters()).device)).cpu().double())
    return torch.stack(words)
