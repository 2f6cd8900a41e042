"""Following a run's `ClauseGate`: its log, its checkpoints, its closing lines."""

import json
import warnings
from pathlib import Path
from typing import Any

from dloss_hf.training.clause_gate import ClauseGate
from dloss_hf.training.log_part import LogPart


class ReadingPart(LogPart):
    _gate: ClauseGate | None = None

    def _start_reading(self, checkpoint: str | None) -> None:
        gate = self._gate
        if not self.diagnostic_config.lambda_grounding:
            self._gate = None
        elif gate and not checkpoint and self.model_init is None and gate.vocabulary == self.concepts:
            gate.begin()
        else:
            self._gate = ClauseGate(self.concepts, self.accelerator)
            if checkpoint:
                epoch = json.loads(Path(checkpoint, "trainer_state.json").read_bytes()).get("epoch") or 0
                self._gate.resume(Path(checkpoint), epoch)

    def _maybe_log_save_evaluate(self, *args: Any, **kwargs: Any) -> Any:
        if self._gate:
            self._gate.end_step(self.state.epoch, self.control.should_training_stop)
            if self.diagnostic_config.clause_waits and (lines := self._gate.news(self.state.global_step)):
                self._say(*lines)
        return super()._maybe_log_save_evaluate(*args, **kwargs)

    def _measured(self) -> dict[str, float]:
        return {} if not self._gate or self._gate.reading is None else {"dloss_reading": self._gate.reading}

    def _save_checkpoint(self, model: Any, trial: Any) -> None:
        if self._gate and self.args.should_save:
            self._gate.save(self._checkpoint_folder(trial))
        super()._save_checkpoint(model, trial)

    def _warn_if_clause_never_started(self) -> None:
        if self._gate and self.diagnostic_config.clause_waits and (cause := self._gate.why_never_started()):
            warnings.warn(f"The clause term never started, so no finding was pushed: {cause}.", stacklevel=3)
