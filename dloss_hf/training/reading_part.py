"""Following a run's `Reading`, which the clause term waits for: its log, its checkpoints, its warning."""

import warnings
from pathlib import Path
from typing import Any

from dloss_hf.files.versioned import read_versioned, write_versioned
from dloss_hf.loss.reading import FINDINGS_PER_MEASUREMENT, READING_NEEDED, Reading
from dloss_hf.training.log_part import LogPart

READING_FILE = "dloss_reading.json"
_KIND, _VERSION = "reading", 1


class ReadingPart(LogPart):
    _reading: Reading | None = None

    def _start_reading(self, checkpoint: str | None) -> None:
        self._reading, self._said_clause_is_on = None, False
        if self.diagnostic_config.lambda_grounding:
            self._reading = Reading(sum(map(len, self.concepts.organs.values())), self.args.device)
            if checkpoint and (path := Path(checkpoint, READING_FILE)).is_file():
                state = read_versioned(path, _KIND, _VERSION)
                if state["vocabulary"] == self.concepts.fingerprint():
                    self._reading.restore(state)

    def _maybe_log_save_evaluate(self, *args: Any, **kwargs: Any) -> Any:
        if self._reading:
            self._reading.end_step(lambda sums: self.accelerator.reduce(sums, "sum"))
        return super()._maybe_log_save_evaluate(*args, **kwargs)

    def _measured(self) -> dict[str, float]:
        if not self._reading or self._reading.value.isnan():
            return {}
        is_on = bool(self._reading.value >= READING_NEEDED)
        if self.diagnostic_config.clause_waits and is_on != self._said_clause_is_on:
            self._said_clause_is_on = is_on
            self._say(
                f"By step {self.state.global_step} the model reads the image. The clause term is on."
                if is_on
                else f"By step {self.state.global_step} dloss_reading has fallen under {READING_NEEDED}. "
                "The clause term waits again."
            )
        return {"dloss_reading": self._reading.value.item()}

    def _has_read(self) -> bool:
        return bool(self._reading and self._reading.best >= READING_NEEDED)

    def _save_checkpoint(self, model: Any, trial: Any) -> None:
        if self._reading and self.args.should_save:
            state = {"vocabulary": self.concepts.fingerprint(), **self._reading.state()}
            write_versioned(self._checkpoint_folder(trial) / READING_FILE, _KIND, _VERSION, state)
        super()._save_checkpoint(model, trial)

    def _warn_if_clause_never_started(self) -> None:
        reading, config = self._reading, self.diagnostic_config
        if not (reading and config.clause_waits and reading.has_begun()) or self._has_read():
            return
        cause = (
            f"the run was too short to tell whether the model reads the image, which takes about "
            f"{FINDINGS_PER_MEASUREMENT} stated findings. Train for longer"
            if reading.best.isnan()
            else "the model did not learn to read the image (dloss_reading reached "
            f"{reading.best.item():.2f} of {READING_NEEDED}). Train for longer, or train or align "
            "the projector"
        )
        warnings.warn(
            f"The clause term never started: {cause}. clause_weighting='flat' starts it at once, at "
            "the risk of invented findings.",
            stacklevel=3,
        )
