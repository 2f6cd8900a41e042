"""What a model expects from a batch's prompts alone: a pass without gradients, on blank pictures."""

from collections.abc import Callable, Mapping
from typing import Any, cast

import torch
from torch import Tensor

from dloss_hf.heads.model_head import ModelHead
from dloss_hf.heads.probe import undisturbed
from dloss_hf.loss.clause_weights import grounding_log_masses
from dloss_hf.loss.target_batch import TargetBatch
from dloss_hf.targets.batch_images import with_blank_images


def log_masses_without_image(
    head: ModelHead,
    inputs: Mapping[str, Any],
    targets: TargetBatch,
    own_loss: Callable[..., Any] | None,
    known: dict[tuple[int, ...], Tensor],
) -> Tensor:
    """[B, A, C], as `grounding_log_masses`. `own_loss` is called only if nothing else can run the model.

    In most scripts all rows have one prompt, and then one row stands for all. `known` keeps its result by
    prompt, for as long as the weights stay the same.
    """
    if (prompt := _shared_prompt(inputs, targets)) is None:
        return _run(head, inputs, targets, own_loss)
    if prompt not in known:
        row = int(targets["grounding_column"].argmax())
        known[prompt] = _run(head, _one_row(inputs, row), cast(TargetBatch, _one_row(targets, row)), own_loss)
    return known[prompt].expand(targets["stated"].shape)


def _run(
    head: ModelHead, inputs: Mapping[str, Any], targets: TargetBatch, own_loss: Callable[..., Any] | None
) -> Tensor:
    model, blank = head.model, with_blank_images(inputs)
    with undisturbed(model, blank["labels"].device):
        if own_loss and not head.plan.takes_batches:
            _, forward = head.watch(model, blank["labels"], targets, lambda: own_loss(model, blank, True))
        else:
            forward = head.run(model, blank, targets, needs_logits=False, statistics=False)
        return grounding_log_masses(forward.scores, forward.scored, targets)


def _shared_prompt(inputs: Mapping[str, Any], targets: TargetBatch) -> tuple[int, ...] | None:
    """The ids before the grounding position, if all rows have the same ones and a row can be taken alone."""
    columns, ids = targets["grounding_column"], inputs.get("input_ids")
    if ids is None or ids.shape != inputs["labels"].shape or columns.shape[1] > 1:
        return None
    for value in inputs.values():
        is_setting = value is None or isinstance(value, bool | int | float | str)
        if not (is_setting or (torch.is_tensor(value) and value.shape[:1] == (len(ids),))):
            return None
    end = int(columns.max())
    is_shared = ((columns == end) | (columns == 0)).all() and (ids[:, :end] == ids[:1, :end]).all()
    return tuple(ids[0, :end].tolist()) if is_shared else None


def _one_row(batch: Mapping[str, Any], row: int) -> dict[str, Any]:
    return {name: value[row : row + 1] if torch.is_tensor(value) else value for name, value in batch.items()}
