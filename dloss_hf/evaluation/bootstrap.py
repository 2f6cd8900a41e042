"""The paper's two paired bootstraps: over seeds, and over studies."""

from collections import defaultdict
from collections.abc import Sequence

import numpy as np
from scipy import sparse, special

from dloss_hf.evaluation.statistics import MetricValues, Statistics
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
) -> MetricValues:
    """For each metric, [resamples]: the candidates' mean less the baselines', on a resample of the studies.

    Every run sees the same resample, and every score is computed again from that resample's totals.
    `study_index` [scans] counts from 0.
    """
    studies, scans = int(study_index.max()) + 1, np.arange(len(study_index))
    pooling = sparse.csr_matrix((np.ones(len(scans)), (study_index, scans)))
    sides = [(-1 / len(baselines), baselines), (1 / len(candidates), candidates)]
    signed = [(share, one) for share, runs in sides for run in runs for one in run]
    by_study = [(pooling @ one.per_scan).T for _, one in signed]
    generator = np.random.default_rng(seed)
    step = max(1, min(_RESAMPLES_AT_ONCE, _WEIGHTS_AT_ONCE // studies))
    differences: dict[str, np.ndarray] = defaultdict(lambda: np.zeros(resamples))
    for start in progress_if_slow(range(0, resamples, step), "Resampling"):
        drawn = generator.integers(studies, size=(min(step, resamples - start), studies))
        weights = np.stack([np.bincount(one, minlength=studies) for one in drawn], axis=1, dtype=float)
        for (share, one), columns in zip(signed, by_study, strict=True):
            for metric, values in one.score((columns @ weights).T).items():
                differences[metric][start : start + step] += share * values
    return dict(differences)


def seed_differences(differences: Sequence[float], resamples: int, seed: int) -> np.ndarray:
    """[resamples]: the mean of the within-seed differences, on a resample of the seeds."""
    return np.random.default_rng(seed).choice(differences, size=(resamples, len(differences))).mean(axis=1)


def unpaired_interval(before: np.ndarray, after: np.ndarray) -> list[float]:
    """The 95% interval of the difference of two means, from each side's scores [runs].

    It has the degrees of freedom of the smaller side, since Welch's are too many for a side of two or three.
    A side of one run is taken to vary as much as the other.
    """
    varied = [side for side in (before, after) if len(side) > 1]
    variance = varied[0].var(ddof=1) / len(before) + varied[-1].var(ddof=1) / len(after)
    reach = special.stdtrit(min(map(len, varied)) - 1, 0.975) * np.sqrt(variance)
    return (after.mean() - before.mean() + np.array([-reach, reach])).tolist()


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
