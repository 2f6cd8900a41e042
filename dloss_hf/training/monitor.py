"""What a run has seen: the logged keys, the faults that show only in them, and what the model reads."""

import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
import torch
from accelerate.utils import broadcast_object_list, gather_object
from torch import Tensor
from transformers.trainer_utils import default_compute_objective

from dloss_hf.concepts.vocabulary import ConceptVocabulary
from dloss_hf.files.errors import DlossError, require
from dloss_hf.heads.alignment import NOT_FINITE
from dloss_hf.heads.model_parts import VisionParts
from dloss_hf.loss.calibration import CALIBRATION_FILE, Calibration
from dloss_hf.loss.readability import mean_auroc
from dloss_hf.loss.target_batch import UNKNOWN, TargetBatch
from dloss_hf.training.clause_gate import ClauseGate
from dloss_hf.training.setups import Setup
from dloss_hf.training.showing import Showing
from dloss_hf.training.survey import NO_ANSWER_FIX
from dloss_hf.training.window import Window

# By model, for a script that writes guided reports with the one that it has just trained.
TRAINED_HERE: WeakKeyDictionary[Any, tuple[ConceptVocabulary, Calibration]] = WeakKeyDictionary()
_COUNTS = ("examples", "reports", "unanswered")
_REPORTS_BEFORE_GIVING_UP = 512
_OVERFLOWS_BEFORE_GIVING_UP = 5  # steps
_RELAY_OF_A_LEARNER = 0.7  # of a blind decoder's, which can gain a little from the report's own words


class Monitor:
    """Sums stay on the device until they are logged. Every process must make the same calls."""

    def __init__(self) -> None:
        self.gate: ClauseGate | None = None
        self.ever_nonzero: set[str] = set()  # logged keys, whether or not a line was logged
        self._sums: dict[str, Tensor] = {}
        self._totals: dict[str, int] = {}  # logged as sums over the whole run, not as means
        self._due: dict[str, float] = {}
        self._record_evaluated: Callable[[dict[str, Tensor]], None] | None = None
        self._evaluated: list[np.ndarray] = []  # each [3, C]: the two log-masses, and what is stated
        self._has_targets = self._has_warned = False
        self._reports_seen = self._overflowed = 0.0
        self._trained: tuple[Any, Any] | None = None  # the last run's model and data set
        # From a checkpoint whose weights have not been trained since they were loaded.
        self._is_loaded = False
        self._loaded: Calibration | None = None

    def begin(
        self, setup: Setup, checkpoint: Path | None, has_targets: bool, dataset: Any, is_new_model: bool
    ) -> None:
        last, self._trained = self._trained, (setup.bare_model, dataset)
        is_new_model |= last is not None and last[0] is not setup.bare_model
        self._sums, self._due, self._reports_seen, self._overflowed = {}, {}, 0.0, 0.0
        self._has_targets, self._has_warned = has_targets, False
        TRAINED_HERE.pop(setup.bare_model, None)
        if not setup.config.lambda_grounding:
            self.gate = None
        elif self.gate and self.gate.vocabulary == setup.concepts and not (checkpoint or is_new_model):
            self.gate.forget_step()  # The rest stays: this model has been fitted to the rows in the table.
            if last and last[1] is not dataset:
                self.gate.measure_again()
        else:
            self.gate = ClauseGate(setup.concepts, setup.args.device)
            if checkpoint:
                self.gate.resume(checkpoint)
            if left_out := getattr(getattr(setup.bare_model, "config", None), "left_out_reading", None):
                self.gate.adopt(**left_out)
            elif setup.config.clause_waits and not (self.gate.is_measuring or any(self.gate.push)):
                setup.say("The checkpoint is past its first epoch with no finding read, so none is pushed.")

    @property
    def is_evaluating(self) -> bool:
        return self._record_evaluated is not None

    def record_masses(
        self, with_image: Tensor, without_image: Tensor | None, targets: TargetBatch, is_trained: bool
    ) -> None:
        """Both are log-masses [B, A, C]. The second is None where nothing is being measured."""
        if is_trained and self.gate:
            self.gate.record(with_image, without_image, targets)
        elif without_image is not None:
            rows = (
                torch.stack([with_image, without_image, targets["stated"]], dim=2).flatten(0, 1).cpu().numpy()
            )
            self._evaluated += [row for row in rows if (row[2] != UNKNOWN).any() and np.isfinite(row).all()]

    def record(
        self,
        shares: Mapping[str, Tensor],
        totals: Mapping[str, Tensor],
        targets: Mapping[str, Any],
        window: Window,
        is_trained: bool,
    ) -> None:
        """`shares` add up, over a step's micro-batches and processes, to the step's values."""
        counts = {name: targets[name].sum() for name in _COUNTS}
        self._totals = dict.fromkeys(totals, 0) | self._totals
        if self._record_evaluated:
            means = {name: share.detach() * window.processes for name, share in shares.items()}
            self._record_evaluated(means | {name: n / len(targets["reports"]) for name, n in counts.items()})
        elif is_trained:
            # A batch that overflowed is counted, and left out of the means.
            is_finite = torch.stack([share.detach().float() for share in shares.values()]).isfinite().all()
            shares = {name: torch.where(is_finite, share.detach(), 0.0) for name, share in shares.items()}
            parts = {"steps": is_finite / window.parts, "overflowed": ~is_finite / window.parts}
            for name, value in {**shares, **counts, **totals, **parts}.items():
                self._sums[name] = self._sums.get(name, 0.0) + value.detach().float()

    def end_step(self, setup: Setup, state: Any, control: Any) -> None:
        """`state` and `control` are the Trainer's, after an optimiser step."""
        self._is_loaded, self._loaded = False, None
        if self.gate:
            self.gate.end_step(setup.accelerator, state.epoch, control.should_training_stop)
            if setup.config.clause_waits:
                setup.say(*self.gate.news(state.global_step))
        if not (self._sums and (control.should_log or control.should_save or control.should_training_stop)):
            return
        summed = setup.accelerator.reduce(torch.stack(list(self._sums.values())), "sum")
        sums = dict(zip(self._sums, summed.tolist(), strict=True))
        self._check_overflows(setup, sums, control.should_log)
        self.ever_nonzero.update(name for name, total in sums.items() if total)
        self._check_targets(setup, sums, control.should_training_stop)
        if control.should_log:
            self._reports_seen += sums["reports"]
            self._sums, self._due = {}, self._logged(sums)
            if self.gate and self.gate.reading is not None:
                self._due["dloss_reading"] = self.gate.reading

    def take_logs(self) -> dict[str, float]:
        """Our keys for the training log's next line."""
        due, self._due = self._due, {}
        return due

    def note_weights_from(self, checkpoint: Path) -> bool:
        """Returns whether their projector was fitted."""
        path = checkpoint / CALIBRATION_FILE
        self._is_loaded, self._loaded = True, Calibration.load(path) if path.is_file() else None
        return bool(self._loaded and self._loaded.projector_sample)

    def save_calibration(self, setup: Setup, folder: Path) -> None:
        if calibration := self._calibration(setup):
            calibration.save(folder)
        elif self._trained:  # One that is there belongs to other weights.
            (folder / CALIBRATION_FILE).unlink(missing_ok=True)

    def _calibration(self, setup: Setup) -> Calibration | None:
        if isinstance(own := getattr(setup.bare_model, "calibration", None), Calibration):
            return own
        return self.gate.calibration() if self.gate and not self._is_loaded else self._loaded

    def end(self, setup: Setup) -> None:
        if calibration := broadcast_object_list([self._calibration(setup)])[0]:
            TRAINED_HERE[setup.bare_model] = setup.concepts, calibration
        if not (self.gate and setup.config.clause_waits):
            return
        if verdict := self.gate.verdict():
            setup.say(
                *verdict,
                _remedy(VisionParts(setup.model), self.gate.showing),
                "None of that scores a report: compare them with a baseline's.",
            )
        if cause := self.gate.why_never_started():
            warnings.warn(f"The clause term never started, so no finding was pushed: {cause}.", stacklevel=3)

    @contextmanager
    def evaluating(self, gather: Callable[[Tensor], Tensor], batch_size: int) -> Iterator[dict[str, float]]:
        """Yields our metrics, which are filled in when the block ends."""
        metrics: dict[str, float] = {}
        names: list[str] = []
        rows: list[Tensor] = []

        def record(values: dict[str, Tensor]) -> None:
            names[:] = values
            # Gathered as Trainer gathers eval_loss, so that the parts add up to it.
            rows.append(gather(torch.stack(list(values.values())).repeat(batch_size, 1)))

        self._record_evaluated, self._evaluated = record, []
        try:
            yield metrics
        finally:
            self._record_evaluated = None
        if rows:
            means = dict(zip(names, torch.cat(rows).mean(dim=0).tolist(), strict=True))
            metrics.update(self._logged({**means, "steps": 1.0}))
        if scored := gather_object(self._evaluated):
            *masses, stated = np.stack(scored, axis=1)
            for name, mass in zip(("dloss_auroc", "dloss_auroc_no_image"), masses, strict=True):
                if (auroc := mean_auroc(mass, stated)) is not None:
                    metrics[name] = auroc

    def _logged(self, sums: dict[str, float]) -> dict[str, float]:
        self._totals = {name: total + round(sums.pop(name, 0)) for name, total in self._totals.items()}
        steps, examples, reports, _ = (sums.pop(name) for name in ("steps", *_COUNTS))
        # An idle term sums to -0. There are no steps if every batch overflowed.
        means = {name: total / steps or 0.0 for name, total in sums.items() if steps}
        return {**means, "dloss_coverage": examples / reports, **self._totals}

    def _check_overflows(self, setup: Setup, sums: dict[str, float], is_logged: bool) -> None:
        """Float16 training skips a step that overflows, so only a lasting overflow ends it."""
        if not (overflowed := sums.pop("overflowed")):
            self._overflowed = 0.0
            return
        lasting = self._overflowed + overflowed if overflowed >= sums["steps"] else 0.0
        require(setup.skips_overflows and lasting < _OVERFLOWS_BEFORE_GIVING_UP, NOT_FINITE)
        if is_logged:
            self._overflowed = lasting
            setup.say("A batch overflowed in float16, and its step was skipped. bf16=True avoids that.")

    def _check_targets(self, setup: Setup, sums: Mapping[str, float], is_last_step: bool) -> None:
        if sums["unanswered"] and not self._has_warned:
            self._has_warned = True
            count = f"{sums['unanswered']:.0f} of the last {sums['reports']:.0f} rows"
            warnings.warn(f"{count} hold no answer to learn from. {NO_ANSWER_FIX}", stacklevel=2)
        self._has_targets |= bool(sums["examples"]) or not setup.config.needs_targets
        seen = self._reports_seen + sums["reports"]
        if not self._has_targets and (seen >= _REPORTS_BEFORE_GIVING_UP or is_last_step):
            raise DlossError(
                f"None of the first {seen:.0f} rows has a target, so this is plain cross-entropy. Check that "
                f"{setup.concepts.name!r} fits these reports, and that processing_class made the labels."
            )


def _remedy(parts: VisionParts, showing: Showing | None) -> str:
    if showing and (relay := showing.relay_over_blind()) > _RELAY_OF_A_LEARNER:
        return (
            "The decoder hardly carries those findings to the text: in the last steps, dloss_relay was "
            f"{relay:.2f} times that of a decoder that ignores the image. More steps or a higher learning "
            "rate may help, and a guide works regardless."
        )
    if parts.has_constant_projector():
        return f"The projector is frozen. Training it too may help: {parts.how_to_train_projector()}."
    return "More rows that state a finding may help, and so may an encoder that was trained on such images."


def stock_objective(metrics: Mapping[str, float]) -> float:
    """What a hyperparameter search minimises. Trainer's default would add our logged terms to it."""
    return default_compute_objective(
        {k: v for k, v in metrics.items() if "_dloss_" not in k and not k.endswith("_ce_loss")}
    )
