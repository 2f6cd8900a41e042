"""Choosing between the fused head and the dense one, on a trainer's first batch."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from dloss_hf.files.errors import DlossError
from dloss_hf.heads.model_head import ModelHead
from dloss_hf.heads.probe import HeadPlan
from dloss_hf.loss.target_batch import TargetBatch
from dloss_hf.training.setups import Setup


def choose_head(
    setup: Setup, inputs: Mapping[str, Any], targets: TargetBatch, has_own_loss: bool
) -> ModelHead:
    if has_own_loss and setup.config.abnormal_weight != 1:
        raise DlossError(
            "abnormal_weight changes cross-entropy, which your compute_loss or compute_loss_func "
            "computes. Leave it at 1, or drop your own loss."
        )
    head = ModelHead(setup.model)
    reason = "the trainer has a loss of its own" if has_own_loss else setup.why_dense
    try:
        head.plan = head.probe(inputs, targets).plan(reason, trusts_custom_code=setup.config.head == "fused")
    except (TypeError, DlossError):
        if not has_own_loss:
            raise
        # The model may take no labels, or need inputs that the user's code arranges first.
        is_shifted = not getattr(getattr(setup.model, "config", None), "is_encoder_decoder", False)
        head.plan = HeadPlan(is_shifted, why_dense=reason, takes_batches=False)
    if head.plan.fusion is None:
        give_up_fusion(setup, head, head.plan.why_dense)
    return head


def give_up_fusion(setup: Setup, head: ModelHead, reason: str) -> None:
    if setup.config.head == "fused":
        raise DlossError(f"head='fused' would not be exact here: {reason}. Use head='auto'.")
    head.plan = replace(head.plan, fusion=None, why_dense=reason)
    setup.say(f"The dense head runs, which builds the logits, because {reason}.")
