"""From a model's score for a finding to the probability that the report states it.

The probability is fitted to a score's rank among other images', since a model's scale changes as it trains.
"""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path

import numpy as np
from scipy.optimize import minimize
from scipy.special import expit, ndtr, ndtri
from scipy.stats import rankdata

from dloss_hf.concepts.mention import NORMAL
from dloss_hf.files.errors import reading, require
from dloss_hf.files.versioned import read_versioned, write_versioned
from dloss_hf.loss.target_batch import STATED, UNKNOWN

CALIBRATION_FILE = "dloss_calibration.json"
_KIND, _VERSION = "calibration", 2
RANKS = np.linspace(-2.6, 2.6, 27)  # as standard normal scores
_SCANS = 200  # made-up ones, evenly spread over the ranks, on which thresholds are tried
# Keeps the slope finite where the scores part the reports without a single mistake.
_SLOPE_PENALTY = 0.01
# Of a model that was learning, the last quarter of the rows is fitted, or enough to hold this many reports.
_ENOUGH_REPORTS = 50
_RANKED_TOGETHER = 256  # rows that much the same weights scored
# Two findings exclude each other if chance would pair them this many times, and reports do that much less.
_LEAST_PAIRINGS, _RARER = 5, 5


@dataclass(frozen=True)
class CalibratedFinding:
    """The lists are empty for a finding that the model does not read."""

    organ: str
    concept: str
    prevalence: float
    scores: list[float] = field(default_factory=list)  # one for each of `RANKS`
    probabilities: list[float] = field(default_factory=list)  # at those scores
    # Its score is their log-mass at the grounding position. With none, it is a projector's.
    token_ids: list[int] = field(default_factory=list)
    excludes: list[str] = field(default_factory=list)  # as organ/concept
    # From a fitted projector: what a score of 1 adds to each image token, and the decoder's threshold.
    direction: list[float] = field(default_factory=list)
    stated_above: float = 0.0


@dataclass(frozen=True)
class Calibration:
    findings: list[CalibratedFinding]
    token_ids: list[int] = field(default_factory=list)  # of every concept, normal wording too
    projector_sample: list[float] = field(default_factory=list)  # of a fitted one's weights, to know it by

    @property
    def read(self) -> list[CalibratedFinding]:
        return [finding for finding in self.findings if finding.scores]

    def threshold(self, wanted: str | None = None, least: float = 0.0) -> float:
        """The least probability of a chosen finding: for the best F1, or `least` "precision" or "recall".

        Recall counts the findings that are not read, too.
        """
        ranks = ndtri((np.arange(_SCANS) + 0.5) / _SCANS)
        each = [np.interp(ranks, RANKS, finding.probabilities) for finding in self.read]
        thresholds = np.sort(np.concatenate(each))[::-1]
        correct, stated = thresholds.cumsum(), np.arange(1, len(thresholds) + 1)
        true = correct[-1] + _SCANS * sum(one.prevalence for one in self.findings if not one.scores)
        if wanted is None:
            return float(thresholds[np.argmax(correct / (stated + true))])
        values = correct / (stated if wanted == "precision" else true)
        best = np.floor(100 * values.max()) / 100
        require(
            values.max() >= least,
            f"By its held-out scores, this model cannot reach a {wanted} of {least:g}. "
            f"The best that it can is {wanted}={best:g}.",
        )
        return float(thresholds[values >= least][-1 if wanted == "precision" else 0])

    def save(self, folder: Path) -> None:
        write_versioned(folder / CALIBRATION_FILE, _KIND, _VERSION, asdict(self))

    @classmethod
    def load(cls, path: Path) -> "Calibration":
        content = read_versioned(path, _KIND, _VERSION)
        with reading(path, "is damaged"):
            findings = [CalibratedFinding(**finding) for finding in content["findings"]]
            return cls(findings, content["token_ids"], content.get("projector_sample", []))


def calibrate(
    concepts: Sequence[tuple[str, str]],
    held_out: np.ndarray,
    stated: np.ndarray,
    push: Sequence[float],
    current: Sequence[np.ndarray],
    token_ids: Sequence[list[int]] | None = None,
) -> Calibration:
    """`held_out` scores and `stated` are [R, C], oldest first. A concept is read if it has a `push`.

    `current` holds each concept's scores of any rows, by the weights that will be used. With `token_ids`,
    the scores are a decoder's, which was still learning when it gave the held-out ones.
    """
    findings = []
    for column, concept in enumerate(concepts):
        if concept[1] == NORMAL:
            continue
        known = stated[:, column] != UNKNOWN
        is_stated = stated[known, column] == STATED
        prevalence = float(is_stated.sum() / max(len(is_stated), 1))
        if not (push[column] and len(current[column]) and 0 < prevalence < 1):
            findings.append(CalibratedFinding(*concept, prevalence))
            continue
        intercept, slope = _log_odds_line(held_out[known, column], is_stated, token_ids is not None)
        curve = np.quantile(current[column], ndtr(RANKS)), expit(intercept + max(slope, 0) * RANKS)
        scores, probabilities = np.round(curve, 6).tolist()
        excludes = ["/".join(concepts[other]) for other in _seldom_beside(stated[known], is_stated)]
        ids = token_ids[column] if token_ids else []
        findings.append(CalibratedFinding(*concept, prevalence, scores, probabilities, ids, excludes))
    return Calibration(findings, sorted({token for ids in token_ids or () for token in ids}))


def _log_odds_line(scores: np.ndarray, is_stated: np.ndarray, was_learning: bool) -> list[float]:
    """The intercept and slope of a logistic regression on the ranks of `scores` [R]."""
    blocks = [scores]
    if was_learning:
        enough = (np.flatnonzero(side)[-_ENOUGH_REPORTS:][0] for side in (is_stated, ~is_stated))
        start = min(*enough, len(scores) * 3 // 4)
        scores, is_stated = scores[start:], is_stated[start:]
        blocks = np.array_split(scores, max(len(scores) // _RANKED_TOGETHER, 1))
    ranks = np.concatenate([ndtri((rankdata(block) - 0.5) / len(block)) for block in blocks])

    def loss_and_gradient(line: np.ndarray) -> tuple[float, np.ndarray]:
        logits, penalty = line[0] + line[1] * ranks, _SLOPE_PENALTY * line[1]
        error = expit(logits) - is_stated
        loss = (np.logaddexp(0, logits) - is_stated * logits).sum() + penalty * line[1] / 2
        return loss, np.array([error.sum(), error @ ranks + penalty])

    return minimize(loss_and_gradient, np.zeros(2), jac=True).x.tolist()


def _seldom_beside(stated: np.ndarray, has_finding: np.ndarray) -> list[int]:
    """The columns of `stated` [R, C] that reports avoid beside a finding, as low and high lung volumes."""
    by_chance = (stated == STATED).sum(axis=0) * has_finding.mean()
    paired = (stated[has_finding] == STATED).sum(axis=0)
    return np.flatnonzero((by_chance >= _LEAST_PAIRINGS) & (_RARER * paired <= by_chance)).tolist()
