"""Pooling a concept's mass over its positions. Everything is in logs, so tiny masses keep their gradient."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

# Below this, log(1 - exp(-x)) and log(-log(1 - x)) both equal log(x) in float32.
_LOG_TINY = -20.0


class Groups:
    """Reductions of P values into `size` groups. An empty group reduces to a finite, meaningless value."""

    def __init__(self, index: Tensor, size: int) -> None:
        """`index` is [P]: the group of each value."""
        self._index = index
        self._size = size
        self.counts = self._sum(torch.ones_like(index))

    def _sum(self, values: Tensor) -> Tensor:
        return values.new_zeros(self._size).index_add(0, self._index, values)

    def max(self, values: Tensor) -> Tensor:
        lowest = values.new_full((self._size,), -math.inf)
        return torch.where(self.counts > 0, lowest.scatter_reduce(0, self._index, values, "amax"), 0.0)

    def logsumexp(self, values: Tensor) -> Tensor:
        peak = self.max(values.detach())
        return (self._sum((values - peak.gather(0, self._index)).exp()) + (self.counts == 0)).log() + peak


def _log_one_minus_exp(x: Tensor) -> Tensor:
    """log(1 - exp(x)) for x < 0. Each branch is clamped so that the unused one has a finite gradient."""
    split = -math.log(2)
    near_zero = torch.log(-torch.expm1(x.clamp(min=2 * split)))
    return torch.where(x > split, near_zero, torch.log1p(-x.clamp(max=split / 2).exp()))


def _noisy_or(log_mass: Tensor, groups: Groups, tau: float) -> Tensor:
    # 1 - prod(1 - m) is 1 - exp(-sum(h)), with the hazards h = -log(1 - m).
    hazard = -_log_one_minus_exp(log_mass.clamp(min=2 * _LOG_TINY))
    log_total = groups.logsumexp(torch.where(log_mass < _LOG_TINY, log_mass, hazard.log()))
    pooled = _log_one_minus_exp(-log_total.clamp(min=2 * _LOG_TINY).exp())
    return torch.where(log_total < _LOG_TINY, log_total, pooled)


def _max(log_mass: Tensor, groups: Groups, tau: float) -> Tensor:
    return groups.max(log_mass)


def _mean(log_mass: Tensor, groups: Groups, tau: float) -> Tensor:
    return groups.logsumexp(log_mass) - groups.counts.clamp(min=1).to(log_mass.dtype).log()


def _logsumexp(log_mass: Tensor, groups: Groups, tau: float) -> Tensor:
    return groups.logsumexp(tau * log_mass) / tau


# Each maps the log-masses [P] to the log of the pooled mass of every group.
POOLINGS: dict[str, Callable[[Tensor, Groups, float], Tensor]] = {
    "noisy_or": _noisy_or,
    "max": _max,
    "mean": _mean,
    "logsumexp": _logsumexp,
}
