"""Scores straight from hidden states. The logits exist only a slice of the vocabulary at a time."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from dloss_hf.heads.dense import chunk_elements, wanted_ids
from dloss_hf.loss.scores import ScoredPositions, Scores

_NARROWEST_SLICE = 256


@dataclass(frozen=True)
class LogitTransform:
    """What a model does to its head's output: `cap * tanh(scale * z / cap) + offset`."""

    scale: float = 1.0
    cap: float | None = None
    offset: Tensor | None = None  # [1, V], never trained

    def apply_(self, logits: Tensor, part: slice = slice(None)) -> Tensor | float:
        """Transform `logits` [N, len(part)] in place, and return the derivative."""
        slope: Tensor | float = self.scale
        if self.cap is not None:
            logits.mul_(self.scale / self.cap).tanh_()
            slope = (1 - logits.square()).mul_(self.scale)
            logits.mul_(self.cap)
        elif self.scale != 1:
            logits.mul_(self.scale)
        if self.offset is not None:
            logits.add_(self.offset[:, part].to(logits.device))
        return slope


def _slices(
    hidden: Tensor, weight: Tensor, bias: Tensor | None, transform: LogitTransform
) -> Iterator[tuple[slice, Tensor, Tensor, Tensor | float]]:
    """For each slice of the vocabulary: it, its weights, its float32 logits, and their derivative."""
    width = max(_NARROWEST_SLICE, chunk_elements(hidden.device) // max(len(hidden), 1))
    for start in range(0, len(weight), width):
        part = slice(start, min(start + width, len(weight)))
        block = weight[part].to(hidden.dtype)
        offset = None if bias is None else bias[part].to(hidden.dtype)
        logits = torch.nn.functional.linear(hidden, block, offset).float()
        yield part, block, logits, transform.apply_(logits, part)


def _locate(ids: Tensor, part: slice) -> tuple[Tensor, Tensor]:
    """Where token `ids` lie within a slice, and whether they do."""
    local = ids - part.start
    clamped = local.clamp(0, part.stop - part.start - 1)
    return clamped, clamped == local


def _times_(values: Tensor, slope: Tensor | float) -> Tensor:
    return values if isinstance(slope, float) and slope == 1 else values.mul_(slope)


class _ProjectedLogProbabilities(torch.autograd.Function):
    """The log-normaliser and the wanted logits, by an online softmax over slices of the vocabulary.

    The normaliser's gradient for a hidden state is `softmax @ weight`, whatever the loss. With a frozen
    head it is summed during the forward pass, so the backward pass never projects again: two matrix
    products in all, where recomputing takes three. The label's own column stays out of that sum and is
    added in float32, because for a confident label the two would cancel in half precision.
    """

    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        wanted: Tensor,
        transform: LogitTransform,
        statistics: bool,
    ) -> tuple[Tensor, ...]:
        ctx.transform = transform
        ctx.trains_head = any(ctx.needs_input_grad[1:3])
        sums_gradient = ctx.needs_input_grad[0] and not ctx.trains_head
        peak = hidden.new_full((len(hidden), 1), -math.inf, dtype=torch.float32)
        total, weighted_logits = torch.zeros_like(peak), torch.zeros_like(peak)
        picked = peak.new_zeros(wanted.shape)
        picked_slope = torch.full_like(picked, transform.scale)
        expected = peak.new_zeros(hidden.shape if sums_gradient else (len(hidden), 0))

        for part, block, logits, slope in _slices(hidden, weight, bias, transform):
            local, inside = _locate(wanted, part)
            picked = torch.where(inside, logits.gather(1, local), picked)
            if isinstance(slope, Tensor):
                picked_slope = torch.where(inside, slope.gather(1, local), picked_slope)
            new_peak = torch.maximum(peak, logits.amax(dim=1, keepdim=True))
            decay, peak = (peak - new_peak).exp_(), new_peak
            odds = (logits - peak if statistics else logits.sub_(peak)).exp_()
            total.mul_(decay).add_(odds.sum(dim=1, keepdim=True))
            if statistics:
                weighted_logits.mul_(decay).add_(logits.mul_(odds).sum(dim=1, keepdim=True))
            if sums_gradient:
                odds.scatter_(1, local[:, :1], odds.gather(1, local[:, :1]) * ~inside[:, :1])
                expected.mul_(decay).add_(_times_(odds, slope).to(block.dtype) @ block)

        normaliser = peak + total.log()
        logp = picked - normaliser
        entropy, is_top = (normaliser - weighted_logits / total)[:, 0].clone(), picked[:, 0] >= peak[:, 0]
        ctx.save_for_backward(hidden, weight, bias, wanted, normaliser, logp, picked_slope, expected / total)
        ctx.mark_non_differentiable(entropy, is_top)
        return logp, entropy, is_top

    @staticmethod
    def backward(ctx: Any, grad_logp: Tensor, *unused: Tensor) -> tuple[Any, ...]:
        hidden, weight, bias, wanted, normaliser, logp, picked_slope, expected = ctx.saved_tensors
        grad_normaliser = -grad_logp.sum(dim=1, keepdim=True)
        grad_weight = torch.empty_like(weight) if ctx.needs_input_grad[1] else None
        grad_bias = torch.empty_like(bias) if ctx.needs_input_grad[2] else None

        if ctx.trains_head:
            grad_hidden = torch.zeros_like(hidden, dtype=torch.float32)
            for part, block, logits, slope in _slices(hidden, weight, bias, ctx.transform):
                local, inside = _locate(wanted, part)
                grad = logits.sub_(normaliser).exp_().mul_(grad_normaliser)
                grad = _times_(grad.scatter_add_(1, local, grad_logp * inside), slope)
                if grad_bias is not None:
                    grad_bias[part] = grad.sum(dim=0)
                grad = grad.to(block.dtype)
                grad_hidden += grad @ block
                if grad_weight is not None:
                    grad_weight[part] = grad.T @ hidden
        else:
            grad_label = (grad_logp[:, :1] + grad_normaliser * logp[:, :1].exp()) * picked_slope[:, :1]
            grad_hidden = grad_normaliser * expected + grad_label * weight[wanted[:, 0]].float()
            if len(wanted):
                grad_hidden += (grad_logp * picked_slope)[:, 1:] @ weight[wanted[0, 1:]].float()
        return grad_hidden.to(hidden.dtype), grad_weight, grad_bias, None, None, None


def fused_scores(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    scored: ScoredPositions,
    transform: LogitTransform,
    statistics: bool = False,
) -> Scores:
    """`hidden` is [N, H], the states that predict the scored positions. `weight` is [V, H], `bias` [V]."""
    device = hidden.device.type
    dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else weight.dtype
    with torch.autocast(device, enabled=False):
        logp, entropy, is_top = _ProjectedLogProbabilities.apply(
            hidden.to(dtype), weight, bias, wanted_ids(scored).to(hidden.device), transform, statistics
        )
    if not statistics:
        entropy = is_top = None
    return Scores(logp[:, 0], logp[:, 1:], None, entropy, is_top)
