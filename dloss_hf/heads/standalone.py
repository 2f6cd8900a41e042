"""The loss as one function of logits, for hand-written loops."""

from collections.abc import Mapping
from typing import cast

import torch
from torch import Tensor

from dloss_hf.files.errors import DlossError
from dloss_hf.heads.alignment import aligned_logits, require_logits
from dloss_hf.heads.dense import dense_scores
from dloss_hf.loss.config import DiagnosticLossConfig
from dloss_hf.loss.objective import DiagnosticTerms, as_divisor
from dloss_hf.loss.scores import find_scored_positions, predicted_labels
from dloss_hf.loss.target_batch import TargetBatch


def diagnostic_loss(
    logits: Tensor,
    labels: Tensor,
    targets: Mapping[str, Tensor],
    config: DiagnosticLossConfig | None = None,
    *,
    shift: bool = True,
    num_examples: Tensor | float | None = None,
    num_labels: Tensor | float | None = None,
) -> Tensor:
    """The float32 scalar to add to the model's cross-entropy.

    It keeps no state, so it cannot learn which findings the model reads. Its clause term is therefore 0,
    unless the config has `clause_weighting="flat"`.

    ```python
    targets = batch.pop("dloss_targets")
    outputs = model(**batch)
    loss = outputs.loss + diagnostic_loss(outputs.logits, batch["labels"], targets)
    ```

    Args:
        logits: [B, T, V], of any float type, as the model returned them.
        labels: [B, T], as the model was given them, with -100 where there is no label.
        targets: the `dloss_targets` entry of a batch from `DiagnosticDataCollator`.
        config: the config that the collator was given.
        shift: true for a decoder-only model, whose logits at t predict the label at t + 1. False for an
            encoder-decoder.
        num_examples: what the paper's terms are divided by; by default this batch's reports with a target.
            Under gradient accumulation, give the sum of `targets["examples"]` over the whole step.
        num_labels: what the other terms are divided by; by default this batch's count of labels. Under
            gradient accumulation, give what cross-entropy is divided by, Trainer's `num_items_in_batch`.
    """
    config = config or DiagnosticLossConfig()
    if config.abnormal_weight != 1:
        raise DlossError(
            "abnormal_weight changes cross-entropy, which diagnostic_loss does not compute. Use "
            "DiagnosticTrainer, or weight your own cross-entropy by targets['label_weight'] and pass a "
            "config with abnormal_weight=1 here."
        )
    if (config.lambda_clause or config.lambda_grounding) and (num_examples is None) != (num_labels is None):
        raise DlossError(
            "Give both num_examples and num_labels, each summed over the whole step, or neither."
        )
    device = require_logits(logits).device
    batch = cast(TargetBatch, {name: tensor.to(device) for name, tensor in targets.items()})
    labels = predicted_labels(labels.to(device), shift)
    scored = find_scored_positions(labels, batch)
    scores = dense_scores(*aligned_logits(logits, None, labels, scored, shift), scored)
    totals = (
        torch.as_tensor(own if given is None else given).to(device)
        for given, own in [(num_examples, batch["examples"].sum()), (num_labels, scored.is_label.sum())]
    )
    return DiagnosticTerms.compute(config, scores, scored, batch, *map(as_divisor, totals)).total
