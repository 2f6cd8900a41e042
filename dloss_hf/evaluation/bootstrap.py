"""The paper's two paired bootstraps: over seeds, and over studies."""

from collections import defaultdict
from collections.abc import Sequence

import numpy as np
from scipy import sparse, special

from dloss_hf.evaluation.statistics import Scores, Statistics
from dloss_hf.files.progress import progress_if_slow

RESAMPLES = 5000
MAX_RESAMPLES = 1_000_000
_WEIGHTS_AT_ONCE = 4_000_000
_RESAMPLES_AT_ONCE = 250

RunStatistics = Sequence[Statistics]


def study_differences(
    baselines: Sequence[RunStatistics],
    candidates: Sequence[RunStatistics],
    study_index: np.ndarray,
    resamples: int,
    seed: int,
) -> Scores:
    """For each metric, [resamples]: the mean within-seed difference on a resample of the studies.

    Every run sees the same resample, and every score is computed again from that resample's totals.
    `study_index` [scans] counts from 0.
    """
    studies, scans = int(study_index.max()) + 1, np.arange(len(study_index))
    pooling = sparse.csr_matrix((np.ones(len(scans)), (study_index, scans)))
    runs = [_Totals(run, pooling) for run in [*baselines, *candidates]]
    generator = np.random.default_rng(seed)
    step = max(1, min(_RESAMPLES_AT_ONCE, _WEIGHTS_AT_ONCE // studies))
    differences: dict[str, np.ndarray] = defaultdict(lambda: np.zeros(resamples))
    for start in progress_if_slow(range(0, resamples, step), "Resampling"):
        drawn = generator.integers(studies, size=(min(step, resamples - start), studies))
        weights = np.stack([np.bincount(one, minlength=studies) for one in drawn], axis=1, dtype=float)
        scores = [run.scores(weights) for run in runs]
        for before, after in zip(scores[: len(baselines)], scores[len(baselines) :], strict=True):
            for metric in before:
                differences[metric][start : start + step] += (after[metric] - before[metric]) / len(baselines)
    return dict(differences)


def seed_differences(differences: Sequence[float], resamples: int, seed: int) -> np.ndarray:
    """[resamples]: the mean of the within-seed differences, on a resample of the seeds."""
    return np.random.default_rng(seed).choice(differences, size=(resamples, len(differences))).mean(axis=1)


def percentile_interval(resampled: np.ndarray) -> list[float]:
    return np.quantile(resampled, [0.025, 0.975]).tolist()


def interval(estimate: float, resampled: np.ndarray, units: int) -> list[float]:
    """The 95% percentile interval, widened about the estimate for the number of seeds or studies.

    Resampling n units understates their variance by (n - 1) / n, and has a normal's tails where a
    mean of few has Student's. The plain interval covers about 90% at nine seeds and 75% at three.
    """
    widening = np.sqrt(units / (units - 1)) * special.stdtrit(units - 1, 0.975) / special.ndtri(0.975)
    low, high = percentile_interval(resampled)
    return [
        float(low - (widening - 1) * max(estimate - low, 0)),
        float(high + (widening - 1) * max(high - estimate, 0)),
    ]


class _Totals:
    """One run's statistics, with the dense ones side by side so that a product reads the weights once."""

    def __init__(self, statistics: RunStatistics, pooling: sparse.csr_matrix) -> None:
        """`pooling` [studies, scans] adds up the scans of each study."""
        self._sparse = [one for one in statistics if sparse.issparse(one.per_scan)]
        self._dense = [one for one in statistics if not sparse.issparse(one.per_scan)]
        self._pooled = [(pooling @ one.per_scan).T for one in self._sparse]
        self._joined = pooling @ np.hstack([one.per_scan for one in self._dense]) if self._dense else None
        self._ends = np.cumsum([one.per_scan.shape[1] for one in self._dense])

    def scores(self, weights: np.ndarray) -> Scores:
        """`weights` [studies, resamples] says how often each study was drawn."""
        totals = [(pooled @ weights).T for pooled in self._pooled]
        if self._joined is not None:
            totals += np.split(weights.T @ self._joined, self._ends[:-1], axis=1)
        scores: Scores = {}
        for one, total in zip([*self._sparse, *self._dense], totals, strict=True):
            scores |= one.score(total)
        return scores
