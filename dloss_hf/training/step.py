"""From a batch to its loss: cross-entropy and Diagnostic Loss from one forward pass, scaled exactly."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, field
from typing import Any, cast

import torch
from torch import Tensor, nn

from dloss_hf.heads.blank_pass import log_masses_without_image
from dloss_hf.heads.model_head import Forward, ModelHead
from dloss_hf.loss.clause_weights import grounding_log_masses
from dloss_hf.loss.objective import DiagnosticTerms, cross_entropy_sum
from dloss_hf.loss.target_batch import TARGETS_KEY, TargetBatch
from dloss_hf.training.head_choice import choose_head, give_up_fusion
from dloss_hf.training.monitor import Monitor
from dloss_hf.training.own_loss import requiring_exact_scale
from dloss_hf.training.setups import Setup
from dloss_hf.training.shortcuts import Shortcuts
from dloss_hf.training.showing import RELAY_WEIGHT
from dloss_hf.training.window import WINDOW_KEY, Window, lone_window, missing_targets

# A user's own loss. It is called with the model, the inputs and `return_outputs`.
OwnLoss = Callable[[nn.Module, dict[str, Any], bool], Any]


@dataclass
class HeldTargets:
    """A batch's targets, held back while the Trainer handles the rest of it."""

    targets: Mapping[str, Any] | None
    loss_only: bool = False  # nothing will read the logits
    was_scored: bool = False
    has_one_pass: bool = False  # no code of the user's can run the model again before the backward pass
    until_backward: ExitStack = field(default_factory=ExitStack)


class LossStep:
    """Computes each batch's loss, and tells the monitor what it saw."""

    wants_statistics = False

    def __init__(self, monitor: Monitor, shortcuts: Shortcuts) -> None:
        self.head: ModelHead | None = None
        self._monitor, self.shortcuts = monitor, shortcuts
        self._held: HeldTargets | None = None
        self._checked_splits: set[tuple[bool, bool]] = set()  # over micro-batches, and over processes

    @contextmanager
    def holding_targets(self, inputs: Mapping[str, Any]) -> Iterator[tuple[HeldTargets, dict[str, Any]]]:
        """Keeps the targets from `generate`, a user's code, and DeepSpeed's cast to half precision."""
        rest = dict(inputs)
        self._held = HeldTargets(rest.pop(TARGETS_KEY, None))
        try:
            with self._held.until_backward:
                yield self._held, rest
        finally:
            self._held = None

    def loss(
        self,
        setup: Setup,
        model: nn.Module,
        inputs: Any,
        return_outputs: bool,
        num_items: Any,
        own: OwnLoss | None,
    ) -> Any:
        """What `Trainer.compute_loss` returns. `model` is wrapped as Accelerate prepared it."""
        inputs, held = self._model_inputs(dict(inputs)), self._held or HeldTargets(None)
        given = inputs.pop(TARGETS_KEY, held.targets)
        if given is None or (labels := inputs.get("labels")) is None:
            raise missing_targets()
        targets = cast(TargetBatch, {k: v.to(labels.device) for k, v in given.items() if k != WINDOW_KEY})
        window = given.get(WINDOW_KEY) or lone_window(labels, targets, num_items)
        if self.head is None or self.head.model is not setup.model:
            self.head = choose_head(setup, inputs, targets, has_own_loss=own is not None)
        head, is_trained = self.head, setup.is_training and model.training

        monitor = self._monitor
        gate = monitor.gate if is_trained else None
        is_measured = (gate.is_measuring if gate else monitor.is_evaluating) and not held.was_scored
        needs_logits = return_outputs and not held.loss_only

        def result_to_check() -> Tensor:
            return own(head.model, dict(inputs), False) if own else head.result(inputs, targets)

        without_image, showing = None, gate and gate.showing
        shown: Any = showing.findings(inputs, targets) if showing else nullcontext([])
        with self.shortcuts.cached_images(setup, inputs, result_to_check, is_trained), shown as relay:
            if is_measured and window.measured:
                # With sharded weights every process must make every pass, so none may skip one that it knows.
                known = {} if setup.is_sharded else window.without_image
                without_image = log_masses_without_image(head, inputs, targets, own, known)
            if own:
                with self._checking_scale(setup, window, num_items):
                    result, forward = head.watch(
                        model, labels, targets, lambda: own(model, inputs, return_outputs)
                    )
                own_loss, outputs = result if return_outputs else (result, None)
            else:
                if self._held and not needs_logits:
                    why_not = "" if held.has_one_pass else "the trainer has a step or a loss of its own"
                    unpadded = self.shortcuts.unpadded(setup, head, inputs, result_to_check, why_not)
                    held.until_backward.enter_context(unpadded)
                forward = head.run(
                    model, inputs, targets, needs_logits=needs_logits, statistics=self.wants_statistics
                )
                own_loss, outputs = 0.0, forward.outputs
        if needs_logits and is_trained and head.plan.fusion and not own:
            give_up_fusion(setup, head, "your compute_loss asks for the model's outputs")

        # Evaluation weighs every clause alike, so that eval_loss means one thing throughout a run.
        clause_weights = None if model.training else targets["token_weight"]
        if gate or without_image is not None:
            with_image = grounding_log_masses(forward.scores, forward.scored, targets)
            if not held.was_scored:
                monitor.record_masses(with_image, without_image, targets, is_trained)
            if gate and setup.config.clause_waits:
                clause_weights = gate.clause_weights(with_image, targets)
        label_total = window.label_total(head.plan.shifted)
        ce = self._cross_entropy_sum(setup, forward, targets) / label_total
        terms = DiagnosticTerms.compute(
            setup.config,
            forward.scores,
            forward.scored,
            targets,
            window.example_total,
            label_total,
            clause_weights,
        )
        share = terms.total if own else terms.total + ce + self._extra_loss(setup, forward) / window.parts
        share = share + RELAY_WEIGHT * sum(relay) / label_total
        loss = share * window.backward_scale + own_loss

        if WINDOW_KEY in given and not held.was_scored:
            shares = {"ce_loss": ce, **terms.logged(), **self._more_shares(forward, window)}
            shares |= {"dloss_relay": relay[0] / label_total} if relay else {}
            self._monitor.record(
                shares, self._running_totals(inputs, labels), targets, window, model.training
            )
        held.was_scored = True
        return (loss, outputs) if return_outputs else loss

    @contextmanager
    def _checking_scale(self, setup: Setup, window: Window, num_items: Any) -> Iterator[None]:
        processes = window.processes if setup.args.average_tokens_across_devices else 1
        split = window.micro_batches > 1, processes > 1
        is_due = any(split) and split not in self._checked_splits and not window.trainer_divides
        if not (is_due and torch.is_tensor(num_items)):
            yield
            return
        with requiring_exact_scale(num_items, window.micro_batches, processes):
            yield
        self._checked_splits.add(split)  # Not reached after a refusal, so the next `train` checks again.

    # TRL's step replaces the rest.

    def _model_inputs(self, inputs: dict[str, Any]) -> dict[str, Any]:
        return inputs

    def _cross_entropy_sum(self, setup: Setup, forward: Forward, targets: TargetBatch) -> Tensor:
        return cross_entropy_sum(
            forward.scores, forward.scored, targets["label_weight"], setup.label_smoothing
        )

    def _extra_loss(self, setup: Setup, forward: Forward) -> Tensor:
        return forward.extra_loss

    def _more_shares(self, forward: Forward, window: Window) -> dict[str, Tensor]:
        return {}

    def _running_totals(self, inputs: Mapping[str, Any], labels: Tensor) -> dict[str, Tensor]:
        return {}
