"""Teaches a decoder to say what a fitted projector shows it.

From the true scores, which are often wrong, it would learn that a normal report is the safest. So in training
each report corrects them. A stock decoder also hardly lets image tokens reach the text, and cross-entropy is
slow to change that. So the relay term asks its middle layer to hold the scores at every labelled token.
"""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from dloss_hf.concepts.lexicon import Concept
from dloss_hf.heads.image_tokens import ImageTokens, ShownScores, mean_token
from dloss_hf.heads.model_parts import VisionParts
from dloss_hf.loss.calibration import Calibration
from dloss_hf.loss.target_batch import IGNORE_INDEX, TargetBatch

# A stock decoder then carries the scores within about a hundred steps.
RELAY_WEIGHT = 10.0


class Showing:
    def __init__(self, model: Any, calibration: Calibration, concepts: Sequence[Concept]) -> None:
        self._tokens, self._shown = ImageTokens(model), ShownScores(calibration)
        self._held = VisionParts(model).trained_weights()
        self._columns = [concepts.index(finding) for finding in self._shown.findings]

    @contextmanager
    def findings(self, inputs: Mapping[str, Any], targets: TargetBatch) -> Iterator[list[Tensor]]:
        """For a training pass. Yields a list whose one item is then the relay term's sum over the labels."""
        stated = targets["stated"][:, 0, self._columns]
        is_image = self._tokens.positions(inputs, targets["grounding_column"][:, 0])
        assert is_image is not None
        counts = (inputs["labels"] != IGNORE_INDEX) & is_image.any(dim=1, keepdim=True)
        scores: list[Tensor] = []
        relay = [torch.zeros((), device=counts.device)]

        def correct(embeddings: Tensor, is_image: Tensor) -> Tensor:
            embeddings = self._shown.corrected(embeddings, is_image, stated)
            scores[:] = [self._shown.of_means(mean_token(embeddings, is_image))]
            return embeddings

        def compare(states: Tensor) -> None:
            if scores and states.requires_grad and states.shape[:2] == counts.shape:
                errors = self._shown.relay_errors(states, scores.pop()).to(counts.device)
                relay[0] = torch.where(counts, errors, 0.0).sum()

        with self._tokens.changed(is_image, correct), self._tokens.at_middle(compare):
            yield relay

    def hold_image_side(self) -> None:
        """After a backward pass. Unlike freezing, this leaves DDP and the optimiser's groups as they are."""
        for weight in self._held:
            weight.grad = None
