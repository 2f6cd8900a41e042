"""Decides each row's findings from its prompt's pass, and has `generate` write a report that states them."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import LogitsProcessor

from dloss_hf.concepts.lexicon import Concept
from dloss_hf.concepts.vocabulary import ConceptVocabulary
from dloss_hf.generation.findings import finding_scores, probabilities_of, threshold_for
from dloss_hf.generation.steering import Draft, Wording, implied_by
from dloss_hf.loss.calibration import Calibration

# A token may take the place of the likeliest one if the model gives it this probability.
_LIKELY, _MOST_CANDIDATES = 0.02, 8


class Guide:
    """With no `target`, such as "f1", it only gives the findings' probabilities."""

    def __init__(self, vocabulary: ConceptVocabulary, calibration: Calibration, target: str | None) -> None:
        self.vocabulary, self.calibration = vocabulary, calibration
        self.threshold = None if target is None else threshold_for(target, calibration)
        self._excludes = {(one.organ, one.concept): one.excludes for one in calibration.read}
        self._implies = {finding: implied_by(finding, vocabulary) for finding in self._excludes}
        self._wording: Wording | None = None

    def __repr__(self) -> str:
        """All that decides its results, by which `generate` knows an unfinished run's reports."""
        return f"Guide({self.vocabulary.fingerprint()}, {self.calibration}, {self.threshold})"

    def chosen(self, probabilities: dict[Concept, float]) -> list[Concept]:
        """The likeliest first. Of two that reports do not state together, only the likelier is chosen."""
        chosen: list[Concept] = []
        excluded: set[str] = set()
        passing = [one for one in self._excludes if probabilities.get(one, -1) >= (self.threshold or 0)]
        for finding in sorted(passing, key=lambda one: -probabilities[one]):
            meant = {finding, *self._implies[finding]}
            if excluded.isdisjoint(map("/".join, meant)):
                chosen.append(finding)
                excluded.update(name for one in meant for name in self._excludes.get(one, ()))
        return chosen

    @contextmanager
    def watching(
        self,
        model: Any,
        batch: Mapping[str, Any],
        organs: Sequence[str | None],
        tokenizer: Any,
        stops: list[int],
    ) -> Iterator["GuidedBatch"]:
        """For one call of `model.generate`."""

        def choose() -> list[dict[Concept, bool]]:
            rows = zip(guided.probabilities, guided.chosen, strict=True)
            return [{finding: finding in chosen for finding in asked} for asked, chosen in rows]

        is_steered = self.threshold is not None
        with finding_scores(model, self.calibration, batch, choose if is_steered else None) as caught:
            guided: GuidedBatch = GuidedBatch(self, caught, organs, tokenizer, stops)
            yield guided

    def wording(self, tokenizer: Any) -> Wording:
        self._wording = self._wording or Wording(tokenizer, self.vocabulary)
        return self._wording


class GuidedBatch(LogitsProcessor):
    """The rows of one call of `generate`. `caught` is the list that `finding_scores` fills."""

    def __init__(
        self,
        guide: Guide,
        caught: list[np.ndarray],
        organs: Sequence[str | None],
        tokenizer: Any,
        stops: list[int],
    ) -> None:
        self._guide, self._caught, self._tokenizer, self._stops = guide, caught, tokenizer, stops
        self._organs = [guide.vocabulary.find_organ(organ) if organ else None for organ in organs]

    @cached_property
    def probabilities(self) -> list[dict[Concept, float]]:
        beams = len(self._caught[0]) // len(self._organs)
        return probabilities_of(self._caught[0][::beams], self._guide.calibration, self._organs)

    @cached_property
    def chosen(self) -> list[list[Concept]]:
        return [self._guide.chosen(own) for own in self.probabilities]

    @cached_property
    def drafts(self) -> list[Draft]:
        wording = self._guide.wording(self._tokenizer)
        rows = zip(self.chosen, self._organs, strict=True)
        return [Draft(wording, own, organ, self._stops) for own, organ in rows]

    def __call__(self, input_ids: Tensor, scores: Tensor) -> Tensor:
        """`scores` is [B, V]. Each unfinished row's next token gets the highest."""
        rows = [row for row, draft in enumerate(self.drafts) if not draft.has_ended]
        top = scores[rows].softmax(dim=1).topk(_MOST_CANDIDATES)
        counts = (top.values >= _LIKELY).sum(dim=1).clamp(min=1).tolist()
        tokens = [
            self.drafts[row].next_token(ids[:count], scores[row])
            for row, ids, count in zip(rows, top.indices.tolist(), counts, strict=True)
        ]
        scores[rows, tokens] = torch.finfo(scores.dtype).max
        return scores

    def results(self, generated: list[list[int]]) -> tuple[list[list[int]], list[dict[str, Any]]]:
        """Of each row's `generated` tokens those that are kept, and its findings as JSON holds them."""
        findings: list[dict[str, Any]] = [
            {"probabilities": {"/".join(finding): round(value, 5) for finding, value in own.items()}}
            for own in self.probabilities
        ]
        if self._guide.threshold is None:
            return generated, findings
        for draft, own, chosen in zip(self.drafts, findings, self.chosen, strict=True):
            if not draft.has_ended:
                draft.end_at_limit()
            own["chosen"] = ["/".join(finding) for finding in chosen]
        return [draft.kept for draft in self.drafts], findings
