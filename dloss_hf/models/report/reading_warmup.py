"""Teaches a decoder to name what the aligned projector shows it, before it sees any report.

From reports alone a pretrained decoder can stall at telling normal from abnormal: their findings are noisy
labels, and the wording takes most of each step. The projector's own scores are labels without noise.
"""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import get_cosine_schedule_with_warmup

from dloss_hf.concepts.vocabulary import ConceptVocabulary
from dloss_hf.data.examples import ExampleLike
from dloss_hf.files.errors import DlossError
from dloss_hf.models.report.alignment import findings_of
from dloss_hf.models.report.collator import ReportCollator
from dloss_hf.models.report.model import ReportModel
from dloss_hf.targets.token_map import ConceptTokenizerMap

_ROWS_PER_STEP = 8


def warm_up_reading(
    model: ReportModel,
    collator: ReportCollator,
    examples: Sequence[ExampleLike],
    vocabulary: ConceptVocabulary,
    *,
    steps: int,
    rate: float,
    seed: int,
) -> Iterator[float]:
    """Trains the decoder where it is, and yields each step's loss."""
    token_map = ConceptTokenizerMap(collator.tokenizer, vocabulary)
    finding_ids = [list(token_map.token_ids(*finding)) for finding in findings_of(vocabulary)]
    weights = [weight for weight in model.language_model.parameters() if weight.requires_grad]
    optimizer = torch.optim.AdamW(weights, rate)
    schedule = get_cosine_schedule_with_warmup(optimizer, steps // 10, steps)
    order = np.resize(np.random.default_rng(seed).permutation(len(examples)), (steps, _ROWS_PER_STEP))
    model.projector.eval()  # With dropout the decoder would be shown other scores than it is asked for.
    try:
        for indices in order.tolist():
            batch = collator([{**examples[index], "text": ""} for index in indices])
            loss = _loss(
                model, {name: part.to(weights[0].device) for name, part in batch.items()}, finding_ids
            )
            loss.backward(inputs=weights)
            if not torch.nn.utils.clip_grad_norm_(weights, 1.0).isfinite():
                raise DlossError("The reading warm-up diverged. Lower learning_rate, or use bf16 for fp16.")
            optimizer.step()
            schedule.step()
            optimizer.zero_grad()
            yield loss.item()
    finally:
        model.projector.train(model.training)


def _loss(model: Any, batch: dict[str, Tensor], finding_ids: list[list[int]]) -> Tensor:
    """The grounding term, with each finding weighed by its share of the row's scores."""
    report_start = (batch.pop("labels") != -100).int().argmax(dim=1)
    logits = model(**batch).logits[torch.arange(len(report_start)), report_start - 2]
    logp = logits.float().log_softmax(dim=1)
    spelt = [finding for finding, ids in enumerate(finding_ids) if ids]
    log_mass = torch.stack([logp[:, finding_ids[finding]].logsumexp(dim=1) for finding in spelt], dim=1)
    scores = model.projector.finding_scores(batch["features"], batch["feature_mask"])[:, spelt]
    return -(torch.nn.functional.normalize(scores.float(), p=1) * log_mass).sum(dim=1).mean()
