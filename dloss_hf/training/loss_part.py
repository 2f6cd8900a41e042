"""Cross-entropy and Diagnostic Loss from one forward pass, scaled exactly."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, replace
from typing import Any, cast

import torch
from torch import Tensor, nn

from dloss_hf.files.errors import DlossError
from dloss_hf.heads.blank_pass import log_masses_without_image
from dloss_hf.heads.model_head import Forward, ModelHead
from dloss_hf.heads.probe import Plan
from dloss_hf.loss.clause_weights import grounding_log_masses
from dloss_hf.loss.objective import TERM_NAMES, cross_entropy_sum, log_masses, term_means, weigh_terms
from dloss_hf.loss.target_batch import TARGETS_KEY, TargetBatch
from dloss_hf.training.own_loss import requiring_exact_scale
from dloss_hf.training.reading_part import ReadingPart
from dloss_hf.training.setups import why_setup_is_dense
from dloss_hf.training.window import WINDOW_KEY, Window, attach_window, count_batches

_STOCK_LOSSES = ("transformers.trainer", "trl.trainer.sft_trainer")


@dataclass
class _Step:
    """A batch's targets, held back while the Trainer handles the rest of it."""

    targets: Mapping[str, Any] | None
    loss_only: bool = False
    was_scored: bool = False


class LossPart(ReadingPart):
    _head: ModelHead | None = None
    _step: _Step | None = None
    _wants_statistics = False
    _is_scale_checked = False

    def get_batch_samples(self, *args: Any, **kwargs: Any) -> tuple[list[Any], Any]:
        batches, num_items = super().get_batch_samples(*args, **kwargs)
        if any(TARGETS_KEY not in batch for batch in batches):
            raise _no_targets()
        is_scaled = getattr(self, "loss_is_scaled_for_ga", None)
        if is_scaled is None:
            counts_labels = self.model_accepts_loss_kwargs and num_items is not None
            is_scaled = counts_labels or self.compute_loss_func is not None
        attach_window(batches, self.accelerator, self.args.average_tokens_across_devices, not is_scaled)
        return batches, num_items

    def training_step(self, model: nn.Module, inputs: Any, *args: Any, **kwargs: Any) -> Tensor:
        with self._holding_targets(inputs) as (step, rest):
            if self.is_in_train and WINDOW_KEY not in (step.targets or {}):
                raise DlossError(
                    "Your get_batch_samples must call super(), which counts each step's reports."
                )
            loss = super().training_step(model, rest, *args, **kwargs)
        if not step.was_scored:
            raise DlossError(
                f"{type(self).__name__} trained a step without Diagnostic Loss: its compute_loss does "
                "not call super(). Call it, or keep your class on Trainer and put the mixin in front: "
                "class Mine(DiagnosticTrainerMixin, YourTrainer)."
            )
        return loss

    def prediction_step(
        self, model: nn.Module, inputs: Any, prediction_loss_only: bool, *args: Any, **kwargs: Any
    ) -> tuple[Any, Any, Any]:
        if TARGETS_KEY in inputs:
            inputs = dict(inputs)
            attach_window([inputs], self.accelerator, self.args.average_tokens_across_devices, False)
        with self._holding_targets(inputs) as (step, rest):
            # A subclass's compute_loss may read the logits even when the evaluation loop does not.
            step.loss_only = prediction_loss_only and type(self).compute_loss is LossPart.compute_loss
            loss, *others = super().prediction_step(model, rest.copy(), prediction_loss_only, *args, **kwargs)
            if step.targets is not None and loss is not None and not step.was_scored:
                # predict_with_generate bypasses compute_loss, but eval_loss should mean one thing.
                with torch.no_grad(), self.compute_loss_context_manager():
                    loss = self.compute_loss(model, self._prepare_inputs(rest)).detach()
        return loss, others[0], others[1]

    @contextmanager
    def _holding_targets(self, inputs: Mapping[str, Any]) -> Iterator[tuple[_Step, dict[str, Any]]]:
        """Keeps the targets from `generate`, a user's code, and DeepSpeed's cast to half precision."""
        rest = dict(inputs)
        self._step = _Step(rest.pop(TARGETS_KEY, None))
        try:
            yield self._step, rest
        finally:
            self._step = None

    def compute_loss(
        self, model: nn.Module, inputs: Any, return_outputs: bool = False, num_items_in_batch: Any = None
    ) -> Any:
        inputs, step = dict(inputs), self._step or _Step(None)
        given = inputs.pop(TARGETS_KEY, step.targets)
        if given is None or inputs.get("labels") is None:
            raise _no_targets()
        labels, config = inputs["labels"], self.diagnostic_config
        tensors = {name: value.to(labels.device) for name, value in given.items() if name != WINDOW_KEY}
        targets = cast(TargetBatch, tensors)
        window = given.get(WINDOW_KEY) or _lone_window(labels, targets, num_items_in_batch)

        gate = self._gate if self.is_in_train and model.training else None
        without_image = None
        if gate and gate.is_measuring and not step.was_scored and window.measured:
            without_image = self._without_image(model, inputs, targets, num_items_in_batch)
        if self._has_own_loss():
            head = self._planned_head(inputs, targets)
            compute = super().compute_loss
            with self._checking_scale(window, num_items_in_batch):
                result, forward = head.watch(
                    model,
                    labels,
                    targets,
                    lambda: compute(
                        model, inputs, return_outputs=return_outputs, num_items_in_batch=num_items_in_batch
                    ),
                )
            own_loss, outputs = result if return_outputs else (result, None)
        else:
            inputs = self._model_inputs(inputs)
            head = self._planned_head(inputs, targets)
            needs_logits = return_outputs and not step.loss_only
            forward = head.run(
                model, inputs, targets, needs_logits=needs_logits, statistics=self._wants_statistics
            )
            own_loss, outputs = None, forward.outputs
            if needs_logits and self.is_in_train and model.training and head.plan and head.plan.fusion:
                self._give_up_fusion(head, "your compute_loss asks for the model's outputs")

        assert head.plan is not None
        label_total = window.label_total(head.plan.shifted)
        ce = self._cross_entropy_sum(forward, targets) / label_total
        log_mass = log_masses(forward.scores, forward.scored, targets, config)
        # Evaluation weighs every clause alike, so that eval_loss means one thing throughout a run.
        clause_weights = targets["token_weight"]
        if gate:
            with_image = grounding_log_masses(forward.scores, forward.scored, targets)
            if not step.was_scored:
                gate.record(with_image, without_image, targets)
            if config.clause_waits:
                clause_weights = gate.clause_weights(with_image, targets)
        elif model.training and config.clause_waits:
            clause_weights = torch.zeros_like(clause_weights)
        terms = term_means(
            log_mass,
            forward.scores,
            forward.scored,
            targets,
            config,
            window.example_total,
            label_total,
            clause_weights,
        )
        share = weigh_terms(terms, config)
        if own_loss is None:
            share = share + ce + self._extra_loss(forward) / (window.micro_batches * window.processes)
        loss = share * window.backward_scale + (0.0 if own_loss is None else own_loss)

        if WINDOW_KEY in given and not step.was_scored:
            shares = {
                "ce_loss": ce,
                **{f"dloss_{n}": term for n, term in zip(TERM_NAMES, terms, strict=True)},
            }
            self._record(model, {**shares, **self._more_shares(forward, window)}, inputs, targets, window)
        step.was_scored = True
        return (loss, outputs) if return_outputs else loss

    def _without_image(self, model: nn.Module, inputs: Any, targets: TargetBatch, num_items: Any) -> Tensor:
        inputs = self._model_inputs(inputs)
        head, compute = self._planned_head(inputs, targets), super().compute_loss

        def run(blank: dict[str, Any], own: TargetBatch) -> Forward:
            assert head.plan is not None
            if head.plan.takes_batches:
                return head.run(self.model, blank, own, needs_logits=False, statistics=False)
            call = lambda: compute(self.model, blank, return_outputs=True, num_items_in_batch=num_items)  # noqa: E731
            return head.watch(self.model, blank["labels"], own, call)[1]

        return log_masses_without_image(self.model, run, inputs, targets)

    @contextmanager
    def _checking_scale(self, window: Window, num_items: Any) -> Iterator[None]:
        processes = window.processes if self.args.average_tokens_across_devices else 1
        is_due = not (self._is_scale_checked or window.trainer_divides) and torch.is_tensor(num_items)
        is_due = is_due and window.micro_batches * processes > 1
        with requiring_exact_scale(num_items, window.micro_batches, processes) if is_due else nullcontext():
            yield
        self._is_scale_checked |= is_due  # Not reached after a refusal, so the next `train` checks again.

    def _has_own_loss(self) -> bool:
        return self.compute_loss_func is not None or super().compute_loss.__module__ not in _STOCK_LOSSES

    def _planned_head(self, inputs: Mapping[str, Any], targets: TargetBatch) -> ModelHead:
        if self._head is not None and self._head.model is self.model:
            return self._head
        head, choice = ModelHead(self.model), self.diagnostic_config.head
        if self._has_own_loss():
            head.plan = self._plan_beside_own_loss(head, inputs, targets)
        else:
            reason = "head='dense' is set" if choice == "dense" else why_setup_is_dense(self)
            head.plan = head.probe(inputs, targets).plan(reason, trusts_custom_code=choice == "fused")
        if head.plan.fusion is None:
            self._give_up_fusion(head, head.plan.why_dense)
        self._head = head
        return head

    def _give_up_fusion(self, head: ModelHead, reason: str) -> None:
        assert head.plan is not None
        if self.diagnostic_config.head == "fused":
            raise DlossError(f"head='fused' would not be exact here: {reason}. Use head='auto'.")
        head.plan = replace(head.plan, fusion=None, why_dense=reason)
        self._say(f"The dense head runs, which builds the logits, because {reason}.")

    def _plan_beside_own_loss(self, head: ModelHead, inputs: Mapping[str, Any], targets: TargetBatch) -> Plan:
        if self.diagnostic_config.abnormal_weight != 1:
            raise DlossError(
                "abnormal_weight changes cross-entropy, which your compute_loss or compute_loss_func "
                "computes. Leave it at 1, or drop your own loss."
            )
        reason = "the trainer has a loss of its own"
        try:
            return head.probe(inputs, targets).plan(reason)
        except (TypeError, DlossError):
            # The model may take no labels, or need inputs that the user's code arranges first.
            config = getattr(self.model, "config", None)
            return Plan(
                not getattr(config, "is_encoder_decoder", False), why_dense=reason, takes_batches=False
            )

    def _model_inputs(self, inputs: dict[str, Any]) -> dict[str, Any]:
        return inputs

    def _cross_entropy_sum(self, forward: Forward, targets: TargetBatch) -> Tensor:
        smoothing = self.label_smoother.epsilon if self.label_smoother else 0.0
        return cross_entropy_sum(forward.scores, forward.scored, targets["label_weight"], smoothing)

    def _extra_loss(self, forward: Forward) -> Tensor:
        return forward.extra_loss

    def _more_shares(self, forward: Forward, window: Window) -> dict[str, Tensor]:
        return {}


def _lone_window(labels: Tensor, targets: TargetBatch, num_items: Any) -> Window:
    """For a direct call of `compute_loss`, outside a training or evaluation loop."""
    counts = count_batches([{"labels": labels, TARGETS_KEY: targets}], labels.device)
    if num_items is not None:
        counts[:2] = torch.as_tensor(num_items).to(counts).reshape(())
    return Window(counts[:2], counts[2], counts[3])


def _no_targets() -> DlossError:
    return DlossError(
        f"A batch has no 'labels' or no {TARGETS_KEY!r}. The collator must return labels, and a data loader "
        "of your own must use trainer.data_collator, which adds the targets."
    )
