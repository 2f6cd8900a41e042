"""Teaches a decoder to say what a fitted projector shows it, and nothing else.

From the true scores, which are often wrong, it would learn that a normal report is the safest. So in training
each report corrects them. The findings that the classifier fails to read share one more score, which only a
report ever raises: otherwise the decoder learns to state them unprompted, and so to invent them.

A stock decoder also hardly lets image tokens reach the text, and cross-entropy is slow to change that. So the
relay term asks its middle layer, at every token, to hold the findings that the report has yet to state.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from dloss_hf.concepts.lexicon import Concept
from dloss_hf.heads.image_tokens import ImageTokens, ShownScores
from dloss_hf.heads.model_parts import VisionParts
from dloss_hf.loss.calibration import CalibratedFinding, Calibration
from dloss_hf.loss.target_batch import IGNORE_INDEX, STATED, UNKNOWN, UNSTATED, TargetBatch

RELAY_WEIGHT = 5.0
# Of the cosine between a finding's direction and the middle layer's output, which is 0 unless it is due.
_COSINE_UNIT, _UNITS_WHEN_DUE = 0.08, 4
_RECENT_ROWS = 256
_UNREAD_THRESHOLD = 2.0  # Images score near 0 in its direction, which was not fitted to them.


class Showing:
    def __init__(
        self, model: Any, calibration: Calibration, concepts: Sequence[Concept], is_judged: Sequence[bool]
    ) -> None:
        """Findings that were too rare to judge are left alone: a pretrained decoder may know them."""
        shown = [*calibration.read, _any_unread_finding(calibration)]
        self._tokens, self._shown = ImageTokens(model), ShownScores(Calibration(shown))
        self._directions = nn.functional.normalize(torch.tensor([one.direction for one in shown]))
        self._held = VisionParts(model).trained_weights()
        self._read = [concepts.index((one.organ, one.concept)) for one in calibration.read]
        self._is_unread = torch.tensor([own and at not in self._read for at, own in enumerate(is_judged)])
        self._recent: Tensor | float = 0.0  # [3, K + 1]: moving sums of errors, due tokens and counted tokens

    @contextmanager
    def findings(self, inputs: Mapping[str, Any], targets: TargetBatch) -> Iterator[list[Tensor]]:
        """For a training pass. Yields a list whose one item is then the relay term's sum over the labels."""
        labels, prompt_ends = inputs["labels"], targets["grounding_column"][:, 0]
        is_image = self._tokens.positions(inputs, prompt_ends)
        assert is_image is not None
        is_image &= targets["weight"].any(dim=1, keepdim=True)
        stated, stops = self._of_first_reports(targets)
        # These are [B, T - 1, K + 1], for the states that predict the labels from column 1 on.
        columns = torch.arange(1, labels.shape[1], device=labels.device)
        is_report = _first_run((labels[:, 1:] != IGNORE_INDEX) & (columns > prompt_ends[:, None]))
        counts = is_report[..., None] & ((stated != UNKNOWN) & is_image.any(dim=1, keepdim=True))[:, None]
        # A finding that is only implied, or comes from a label column, has no clause to end it.
        is_ahead = (columns[:, None] < stops[:, None]) | (stops == 0)[:, None]
        is_due = counts & is_ahead & (stated == STATED)[:, None]
        relay = [torch.zeros((), device=labels.device)]

        def compare(states: Tensor) -> None:
            if states.requires_grad and states.shape[:2] == labels.shape:
                held = self._cosines(states[:, :-1]).to(labels.device) / _COSINE_UNIT
                errors = torch.where(counts, (held - _UNITS_WHEN_DUE * is_due).square(), 0.0)
                relay[0] = errors.mean(dim=2).sum()
                sums = torch.stack([errors.detach(), is_due, counts]).sum(dim=(1, 2)).nan_to_num(posinf=0)
                self._recent = self._recent * math.exp(-len(labels) / _RECENT_ROWS) + sums

        corrected = partial(self._shown.corrected, stated=stated)
        with self._tokens.changed(is_image, corrected), self._tokens.at_middle(compare):
            yield relay

    def relay_over_blind(self) -> float:
        """The term in this process's last rows, over that of a decoder that knows only the base rates."""
        if not isinstance(self._recent, Tensor):
            return 0.0
        errors, due, counted = self._recent
        blind = _UNITS_WHEN_DUE**2 * (due - due.square() / counted.clamp(min=1)).sum()
        return float(errors.sum() / blind) if blind > 0 else 0.0

    def _of_first_reports(self, targets: TargetBatch) -> tuple[Tensor, Tensor]:
        """Both [B, K + 1]: whether each shown finding is stated, and the column where its clause stops."""
        stated, stops = targets["stated"][:, 0], targets["clause"][:, 0, :, 1]
        self._is_unread = self._is_unread.to(stated.device)
        is_other = self._is_unread & (stated == STATED)
        other = torch.where(is_other.any(dim=1, keepdim=True), STATED, UNSTATED)
        other_stop = (stops * is_other).amax(dim=1, keepdim=True)
        return torch.hstack([stated[:, self._read], other]), torch.hstack([stops[:, self._read], other_stop])

    def _cosines(self, states: Tensor) -> Tensor:
        """[B, T, K + 1], from `states` [B, T, width]."""
        self._directions = self._directions.to(states.device)
        with torch.autocast(states.device.type, enabled=False):
            return nn.functional.normalize(states.float(), dim=2) @ self._directions.T

    def hold_image_side(self) -> None:
        """After a backward pass. Unlike freezing, this leaves DDP and the optimiser's groups as they are."""
        for weight in self._held:
            weight.grad = None


def _any_unread_finding(calibration: Calibration) -> CalibratedFinding:
    """Its direction is as long as the others and at right angles to them, and the same after a resume."""
    others = torch.tensor([one.direction for one in calibration.read], dtype=torch.float64)
    drawn = torch.randn(others.shape[1], generator=torch.Generator().manual_seed(0), dtype=torch.float64)
    direction = drawn - (others @ drawn / others.square().sum(dim=1)) @ others
    direction *= others[0].norm() / direction.norm()
    return CalibratedFinding("", "", 0, [0], direction=direction.tolist(), stated_above=_UNREAD_THRESHOLD)


def _first_run(flags: Tensor) -> Tensor:
    """`flags` [B, T], without those after each row's first gap."""
    starts = flags & ~nn.functional.pad(flags[:, :-1], (1, 0))
    return flags & (starts.cumsum(dim=1) == 1)
