"""What a model expects from a batch's prompts alone: a pass without gradients, on blank pictures."""

from collections.abc import Callable, Mapping
from typing import Any, cast

import torch
from torch import Tensor, nn

from dloss_hf.heads.model_head import Forward
from dloss_hf.heads.probe import undisturbed
from dloss_hf.loss.clause_weights import grounding_log_masses
from dloss_hf.loss.target_batch import TargetBatch
from dloss_hf.targets.batch_images import with_blank_images


def log_masses_without_image(
    model: nn.Module,
    run: Callable[[dict[str, Any], TargetBatch], Forward],
    inputs: Mapping[str, Any],
    targets: TargetBatch,
) -> Tensor:
    """[B, A, C], as `grounding_log_masses`. `run` makes one forward pass of `model`."""
    shape = targets["stated"].shape
    if _has_one_prompt(inputs, targets):
        row = int(targets["grounding_column"].argmax())
        inputs, targets = _one_row(inputs, row), cast(TargetBatch, _one_row(targets, row))
    with undisturbed(model, inputs["labels"].device):
        forward = run(with_blank_images(inputs), targets)
        return grounding_log_masses(forward.scores, forward.scored, targets).expand(shape)


def _has_one_prompt(inputs: Mapping[str, Any], targets: TargetBatch) -> bool:
    """Whether one row can stand for all, as in most scripts. That makes the pass cheap."""
    columns, ids = targets["grounding_column"], inputs.get("input_ids")
    if ids is None or ids.shape != inputs["labels"].shape or columns.shape[1] > 1:
        return False
    for value in inputs.values():
        is_setting = value is None or isinstance(value, bool | int | float | str)
        if not (is_setting or (torch.is_tensor(value) and value.shape[:1] == (len(ids),))):
            return False
    end = int(columns.max())
    return bool(((columns == end) | (columns == 0)).all() and (ids[:, :end] == ids[:1, :end]).all())


def _one_row(batch: Mapping[str, Any], row: int) -> dict[str, Any]:
    return {name: value[row : row + 1] if torch.is_tensor(value) else value for name, value in batch.items()}
