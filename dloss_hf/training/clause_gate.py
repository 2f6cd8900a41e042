"""Decides, while a model trains, which findings the clause term pushes and how far."""

import json
from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from accelerate.utils import gather_object
from torch import Tensor

from dloss_hf.concepts.vocabulary import ConceptVocabulary
from dloss_hf.files.versioned import read_versioned, write_versioned
from dloss_hf.loss.calibration import CALIBRATION_FILE, Calibration, calibrate
from dloss_hf.loss.clause_weights import evidence_weights, token_weights
from dloss_hf.loss.readability import LEAST_REPORTS, Readability, judge
from dloss_hf.loss.target_batch import UNKNOWN, TargetBatch, concept_token_ids
from dloss_hf.training.checkpoints import STATE_FILE
from dloss_hf.training.held_out import HeldOutTable, StudyScores
from dloss_hf.training.recent_scores import RecentScores
from dloss_hf.training.showing import Showing

READING_FILE, SCORES_FILE = "dloss_reading.json", "dloss_scores.safetensors"
RECENT_FILE = "dloss_recent.safetensors"
_KIND, _VERSION = "reading", 2
# The table is judged again when it has grown by this many rows and by this factor, or by the most.
LEAST_NEW_ROWS, _GROWTH, _MOST_NEW_ROWS = 64, 1.1, 2000
# A finding's usual mass is a moving average over about this many reports.
USUAL_REPORTS = 256
_MODEL, _ALIGNED, _FITTED = "the model", "the aligned projector", "the projector's classifier"


class ClauseGate:
    """Scores the rows of the first epoch, which the model has not been fitted to, and judges them.

    Every process holds the same state, and all must call `end_step` together.
    """

    fitted: Calibration | None  # of the classifier that was written into the projector
    showing: Showing | None
    reading: float | None

    def __init__(self, vocabulary: ConceptVocabulary, device: torch.device) -> None:
        self.vocabulary = vocabulary
        self._device = device
        concepts = vocabulary.concepts()
        uses = Counter(name for _, name in concepts)
        self._names = [name if uses[name] == 1 else f"{organ}/{name}" for organ, name in concepts]
        self._concepts = concepts
        self._announced: list[str] = []
        self._first_push: int | None = None  # the step
        self.table, self._recent = HeldOutTable(), RecentScores()
        self._token_ids: list[list[int]] | None = None  # each concept's, from the first batch
        self._judged_rows = 0
        self.drop_fit()
        # [2, C]: the sum of each concept's masses, and their number.
        self._usual = torch.zeros(2, len(self._names), device=device)
        self.forget_step()

    def adopt(self, reading: float | None, push: Mapping[str, float]) -> None:
        """Takes the judgement of a projector that was fitted to the training rows, since none is new."""
        self.reading, self.is_measuring, self._reader = reading, False, _ALIGNED
        self._set_push([push.get("/".join(concept), 0.0) for concept in self._concepts])

    def adopt_fitted(self, verdict: Readability, calibration: Calibration) -> None:
        """As `adopt`, for a stock model's projector."""
        self.reading, self.is_measuring, self._reader = verdict.reading, False, _FITTED
        self.fitted, self.is_new = calibration, False
        self._set_push(verdict.push.tolist())
        self.is_judged = verdict.is_judged.tolist()

    def drop_fit(self) -> None:
        """For a model or data set that it no longer describes. The projector may then be fitted again."""
        self.fitted = self.showing = self.reading = None
        self.is_new = True  # until a step has been taken, here or before a checkpoint
        self._reader, self.is_measuring = _MODEL, True
        self.is_judged = [False] * len(self._names)
        self._set_push([0.0] * len(self._names))

    def measure_again(self) -> None:
        """For the first epoch on another data set."""
        self.is_measuring = self._reader != _ALIGNED
        if self.fitted:
            self.drop_fit()

    def forget_step(self) -> None:
        self._step_usual = torch.zeros_like(self._usual)
        self._step_scores: list[StudyScores] = []

    def news(self, step: int) -> list[str]:
        """A line for the log, if the findings that are pushed have changed since the last call."""
        pushed = [name for name, push in zip(self._names, self.push, strict=True) if push]
        if pushed == self._announced:
            return []
        self._announced, self._first_push = pushed, self._first_push or step
        if not pushed:
            return [f"By step {step} no finding is read well enough any more. The clause term waits again."]
        return [
            f"By step {step} {self._reader} reads {', '.join(pushed)}. The clause term is on for those alone."
        ]

    def why_never_started(self) -> str | None:
        """None if it has started, or if no report had a grounding position, as the summary has said."""
        if self._first_push or not self._usual[1].any():
            return None
        if self._reader == _ALIGNED:
            return f"{_ALIGNED} reads none in rows that are left out of its fit"
        if not self.table.count:
            return "the run went on from after its first epoch, when the model had been trained on every row"
        if self.reading is None:
            return (
                f"the run was too short to tell what the model reads. It scored {self.table.count:,} "
                f"different images before training on them, and no finding was stated in {LEAST_REPORTS}"
            )
        return (
            "in its first epoch the model did not learn to read the image well enough to tell one finding "
            f"from the others (dloss_reading {self.reading:.2f})"
        )

    def verdict(self) -> list[str]:
        """What was measured, for the end of a run."""
        if self.reading is None:
            return []
        states = list(zip(self._names, self.push, self.is_judged, strict=True))
        read = ", ".join(name for name, push, _ in states if push)
        unread = ", ".join(name for name, push, is_judged in states if is_judged and not push)
        lines = [f"In images that it had not been fitted to, {self._reader} read: {read or 'nothing'}."]
        if unread:
            lines.append(f"Not read well enough: {unread}. Any others were too rare to judge.")
        if unread and self.fitted:
            lines.append(
                "The decoder was taught to leave the unread ones out. fit_projector=False keeps them."
            )
        if self._first_push:
            lines.append(f"The clause term was on from step {self._first_push}, for what was read by then.")
        return lines

    def calibration(self) -> Calibration | None:
        """For the weights as they are now. None if no row was scored before it was trained on."""
        if self.fitted or not (self.table.count and self._token_ids):
            return self.fitted
        rows = self.table.scores()
        lift = rows.with_image - rows.without_image  # All scores drift together from step to step.
        return calibrate(self._concepts, lift, rows.stated, self.push, self._recent.latest(), self._token_ids)

    def clause_weights(self, log_mass: Tensor, targets: TargetBatch) -> Tensor:
        """[B, T], from `log_mass` [B, A, C]."""
        if self.fitted:  # Each row's first report has been shown its findings, so masses are no evidence.
            is_shown = torch.arange(log_mass.shape[1], device=log_mass.device)[:, None] == 0
            return token_weights(is_shown & (self._push.to(log_mass.device) > 0), targets)
        mass, count = self._usual.to(log_mass.device)
        usual = torch.where(count > 0, mass / count, 1.0)
        return evidence_weights(log_mass, usual, self._push.to(log_mass.device), targets)

    def record(self, log_mass: Tensor, without_image: Tensor | None, targets: TargetBatch) -> None:
        """Both masses are [B, A, C]. The second is None once nothing is being measured."""
        is_known = (targets["stated"] != UNKNOWN) & log_mass.isfinite()
        moments = torch.stack([torch.where(is_known, log_mass.exp(), 0.0), is_known])
        self._step_usual += moments.sum(dim=(1, 2)).to(self._usual.device)
        self._recent.add(torch.where(is_known, log_mass, torch.nan).flatten(0, 1))
        if self._token_ids is None:
            self._token_ids = concept_token_ids(targets)
        if without_image is not None:
            kept = is_known.any(dim=2) & (log_mass + without_image).isfinite().all(dim=2)
            columns = (log_mass, without_image, targets["stated"].to(torch.int8), targets["study_keys"])
            self._step_scores.append(StudyScores(*(column[kept].cpu().numpy() for column in columns)))

    def end_step(self, accelerator: Any, epoch: float, is_last: bool) -> None:
        """`epoch` is how many have been trained, this step included."""
        step, self.is_new = accelerator.reduce(self._step_usual, "sum"), False
        self._usual = self._usual * torch.exp(-step[1] / USUAL_REPORTS) + step
        if self.is_measuring:
            for scores in gather_object(self._step_scores):
                self.table.add(scores)
            self.is_measuring = epoch < 1
            new_rows = self.table.count - self._judged_rows
            due = np.clip((_GROWTH - 1) * self._judged_rows, LEAST_NEW_ROWS, _MOST_NEW_ROWS)
            if new_rows >= (due if self.is_measuring and not is_last else 1):
                rows, self._judged_rows = self.table.scores(), self.table.count
                # Later rows count for more, since a better model scored them.
                verdict = judge(
                    rows.with_image, rows.without_image, rows.stated, np.arange(1.0, len(rows) + 1)
                )
                self._set_push(verdict.push.tolist())
                self.is_judged = verdict.is_judged.tolist()
                self.reading = self.reading if verdict.reading is None else verdict.reading
        self.forget_step()

    def _set_push(self, push: list[float]) -> None:
        self.push, self._push = push, torch.tensor(push, device=self._device)

    def save(self, folder: Path) -> None:
        state: dict[str, Any] = {
            "vocabulary": self.vocabulary.fingerprint(),
            "value": self.reading,
            "push": self.push,
        }
        state |= {"judged_rows": self._judged_rows, "usual": self._usual.tolist()}
        state |= {"first_push": self._first_push, "is_judged": self.is_judged}
        write_versioned(folder / READING_FILE, _KIND, _VERSION, {**state, "is_measuring": self.is_measuring})
        if self.table.count:
            self.table.save(folder / SCORES_FILE)
            self._recent.save(folder / RECENT_FILE)

    def resume(self, folder: Path) -> None:
        path = folder / CALIBRATION_FILE
        calibration = Calibration.load(path) if path.is_file() else Calibration([])
        self.is_new = bool(calibration.projector_sample)  # It is fitted again if the vocabulary has changed.
        self.is_measuring = (json.loads((folder / STATE_FILE).read_bytes()).get("epoch") or 0) < 1
        if not (folder / READING_FILE).is_file():
            return
        state = read_versioned(folder / READING_FILE, _KIND, _VERSION)
        if state["vocabulary"] != self.vocabulary.fingerprint():
            return
        self.reading = state.get("value")
        if "usual_mass" in state:
            # Version 1 measured all findings together, so it shows none of them to be read.
            self._usual = self._usual.new_tensor([state["usual_mass"], [1.0] * len(self._names)])
            return
        self._set_push(state["push"])
        self._usual = self._usual.new_tensor(state["usual"])
        self._judged_rows, self.is_measuring = state["judged_rows"], state["is_measuring"]
        self._first_push, self.is_judged = state.get("first_push"), state.get("is_judged", self.is_judged)
        if (folder / SCORES_FILE).is_file():
            self.table = HeldOutTable.load(folder / SCORES_FILE)
            self._recent.resume(folder / RECENT_FILE)
        if calibration.projector_sample:
            verdict = Readability(np.array(self.push), self.reading, np.array(self.is_judged))
            self.adopt_fitted(verdict, calibration)
