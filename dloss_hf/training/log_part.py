"""The logged keys, and the faults that show only in them."""

import warnings
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn
from transformers.trainer_utils import default_compute_objective

from dloss_hf.files.errors import DlossError
from dloss_hf.heads.alignment import require_finite
from dloss_hf.loss.target_batch import TargetBatch
from dloss_hf.training.base import TrainerPart
from dloss_hf.training.meter import Meter
from dloss_hf.training.survey import NO_ANSWER_FIX
from dloss_hf.training.window import Window

_COUNTS = ("examples", "reports", "unanswered")
_REPORTS_BEFORE_GIVING_UP = 512


class LogPart(TrainerPart):
    _evaluated: list[Tensor] | None = None

    def _start_logging(self, is_surveyed: bool) -> None:
        self._meter = Meter()
        self._due: dict[str, float] = {}
        self._has_targets = is_surveyed
        self._has_warned = False
        self._reports_seen = 0.0

    def _record(
        self,
        model: nn.Module,
        shares: Mapping[str, Tensor],
        inputs: Mapping[str, Any],
        targets: TargetBatch,
        window: Window,
    ) -> None:
        """`shares` add up, over a step's micro-batches and processes, to the step's values."""
        batch: Mapping[str, Any] = targets
        counts = {name: batch[name].sum() for name in _COUNTS}
        if self._evaluated is not None:
            # Gathered as Trainer gathers eval_loss, so that the parts add up to it.
            values = [share.detach() * window.processes for share in shares.values()]
            values += [count / len(targets["reports"]) for count in counts.values()]
            self._evaluated_names = [*shares, *counts]
            self._evaluated.append(
                self.gather_function(torch.stack(values).repeat(self.args.eval_batch_size, 1))
            )
        elif model.training:
            steps = window.examples.new_full((), 1 / (window.micro_batches * window.processes))
            self._meter.add({**shares, **counts, **self._more_counts(inputs), "steps": steps})

    def _more_counts(self, inputs: Mapping[str, Any]) -> dict[str, Tensor]:
        return {}

    def _measured(self) -> dict[str, float]:
        return {}

    def _logged(self, sums: dict[str, float]) -> dict[str, float]:
        steps, examples, reports, _ = (sums.pop(name) for name in ("steps", *_COUNTS))
        means = {name: total / steps or 0.0 for name, total in sums.items()}  # An idle term sums to -0.
        return {**means, "dloss_coverage": examples / reports}

    def _maybe_log_save_evaluate(self, *args: Any, **kwargs: Any) -> Any:
        # Here, and not in `log`, every process is sure to take part.
        control = self.control
        if (control.should_log or control.should_save or control.should_training_stop) and (
            sums := self._meter.read(self.accelerator)
        ):
            self._check(sums)
            if control.should_log:
                self._meter.clear()
                self._reports_seen += sums["reports"]
                self._due = self._logged(sums) | self._measured()
        return super()._maybe_log_save_evaluate(*args, **kwargs)

    def _check(self, sums: Mapping[str, float]) -> None:
        require_finite(torch.tensor(list(sums.values())))
        if sums["unanswered"] and not self._has_warned:
            self._has_warned = True
            count = f"{sums['unanswered']:.0f} of the last {sums['reports']:.0f} rows"
            warnings.warn(f"{count} hold no answer to learn from. {NO_ANSWER_FIX}", stacklevel=2)
        self._has_targets |= bool(sums["examples"]) or not self.diagnostic_config.needs_targets
        seen = self._reports_seen + sums["reports"]
        if not self._has_targets and (seen >= _REPORTS_BEFORE_GIVING_UP or self.control.should_training_stop):
            raise DlossError(
                f"None of the first {seen:.0f} rows has a target, so this is plain cross-entropy. Check that "
                f"{self.concepts.name!r} fits these reports, and that processing_class made the labels."
            )

    def log(self, logs: dict[str, float], *args: Any, **kwargs: Any) -> None:
        if "loss" in logs:
            logs.update(self._due)
            self._due = {}
        super().log(logs, *args, **kwargs)

    def hyperparameter_search(
        self, hp_space: Any = None, compute_objective: Any = None, *args: Any, **kwargs: Any
    ) -> Any:
        return super().hyperparameter_search(hp_space, compute_objective or _stock_objective, *args, **kwargs)

    def evaluation_loop(
        self,
        dataloader: Any,
        description: str,
        prediction_loss_only: bool | None = None,
        ignore_keys: list[str] | None = None,
        metric_key_prefix: str = "eval",
    ) -> Any:
        rows: list[Tensor] = []
        self._evaluated = rows
        try:
            output = super().evaluation_loop(
                dataloader, description, prediction_loss_only, ignore_keys, metric_key_prefix
            )
        finally:
            self._evaluated = None
        if rows:
            means = dict(zip(self._evaluated_names, torch.cat(rows).mean(dim=0).tolist(), strict=True))
            logged = self._logged({**means, "steps": 1.0})
            output.metrics.update({f"{metric_key_prefix}_{name}": value for name, value in logged.items()})
        return output


def _stock_objective(metrics: Mapping[str, float]) -> float:
    """Trainer's default adds up every metric, and would take our terms for some."""
    return default_compute_objective(
        {k: v for k, v in metrics.items() if "_dloss_" not in k and not k.endswith("_ce_loss")}
    )
