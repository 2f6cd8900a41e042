"""How well the model reads the image, measured at the grounding position while it trains."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from dloss_hf.loss.scores import ScoredPositions
from dloss_hf.loss.target_batch import TargetBatch, Term

# About this many stated findings make one measurement, whose error by chance is then near 0.07.
FINDINGS_PER_MEASUREMENT = 200
READING_NEEDED = 0.3
# In nats. Without a floor, rounding alone could separate the reports of a model that ignores its input.
_LEAST_DEVIATION = 0.1
# Added to a finding's usual mass, so that a rise from nothing to next to nothing is no evidence.
_LEAST_MASS = 0.003
_FACTOR_PER_LIFT, _LARGEST_FACTOR = 5.0, 10.0


class Reading:
    """By how many standard deviations a finding's log-mass is higher in the reports that state it.

    A model that has learnt only how common each finding is scores 0. Everything stays on the device.
    """

    def __init__(self, concepts: int, device: torch.device) -> None:
        self.value = torch.tensor(torch.nan, device=device)  # the latest measurement
        self.best = self.value.clone()
        self._usual_mass = torch.ones(concepts, device=device)  # over that measurement's reports
        self._sums = torch.zeros(concepts, 6, device=device)  # towards the next one
        self._own = torch.zeros_like(self._sums)  # this process's, since the last step

    def add(self, log_mass: Tensor, scored: ScoredPositions, targets: TargetBatch) -> None:
        """`log_mass` is [P], from `log_masses`."""
        finding, term = (of.flatten()[scored.pair_target] for of in (targets["finding"], targets["term"]))
        x, stated = log_mass.detach(), (term == Term.GROUNDING).float()
        moments = torch.stack([torch.ones_like(x), x, x**2, x.exp(), stated, stated * x], dim=1)
        moments = torch.where(finding[:, None] >= 0, moments, 0.0)
        self._own.index_add_(0, finding.clamp(min=0).to(self._own.device), moments.to(self._own.device))

    def end_step(self, sum_over_processes: Callable[[Tensor], Tensor]) -> None:
        sums = self._sums + sum_over_processes(self._own)
        seen, total, squares, mass, stated, stated_total = sums.unbind(dim=1)
        unstated, count = seen - stated, seen.clamp(min=1)
        deviation = (squares / count - (total / count) ** 2).clamp(min=_LEAST_DEVIATION**2).sqrt()
        gap = stated_total / stated.clamp(min=1) - (total - stated_total) / unstated.clamp(min=1)
        evidence = stated * unstated / count
        is_due = evidence.sum() >= FINDINGS_PER_MEASUREMENT
        self.value = torch.where(is_due, (evidence * gap / deviation).sum() / evidence.sum(), self.value)
        self.best = torch.fmax(self.best, self.value)
        self._usual_mass = torch.where(is_due & (seen > 0), mass / count, self._usual_mass)
        self._sums = torch.where(is_due, 0.0, sums)
        self._own = torch.zeros_like(sums)

    def clause_weights(self, log_mass: Tensor, scored: ScoredPositions, targets: TargetBatch) -> Tensor:
        """[B, T]: a clause counts as far as the image raises its finding's mass above the usual one.

        An answer with no grounding position keeps its `token_weight`.
        """
        finding, device = targets["finding"], log_mass.device
        mass = log_mass.new_zeros(finding.numel()).index_add(0, scored.pair_target, log_mass.detach().exp())
        lift = mass.view_as(finding) / (self._usual_mass.to(device)[finding] + _LEAST_MASS)
        factor = (_FACTOR_PER_LIFT * (lift - 1)).clamp(0, _LARGEST_FACTOR)
        weight = (targets["weight"] * factor * (self.value >= READING_NEEDED).to(device))[..., None]
        spans = targets["clause"].unflatten(2, (2, 2))[..., None]
        columns = torch.arange(targets["token_weight"].shape[1], device=device)
        applies = ((spans[:, :, :, 0] <= columns) & (columns < spans[:, :, :, 1])).any(dim=2)
        return torch.where(applies.any(dim=1), (weight * applies).amax(dim=1), targets["token_weight"])

    def has_begun(self) -> bool:
        """False where no report has a grounding position."""
        return bool(self._sums.any() or not self.value.isnan())

    def state(self) -> dict[str, Any]:
        measured = {} if self.value.isnan() else {"value": self.value.item(), "best": self.best.item()}
        return {**measured, "usual_mass": self._usual_mass.tolist(), "sums": self._sums.tolist()}

    def restore(self, state: Mapping[str, Any]) -> None:
        self.value.fill_(state.get("value", torch.nan))
        self.best.fill_(state.get("best", torch.nan))
        self._usual_mass = self._usual_mass.new_tensor(state["usual_mass"])
        self._sums = self._sums.new_tensor(state["sums"])
