"""The paper's six metrics for several runs on one test set. Each distinct pair of texts is scored once."""

from collections.abc import Callable, Iterable, Sequence
from functools import cache, partial

import numpy as np

from dloss_hf.evaluation import overlap
from dloss_hf.evaluation.clinical import CLINICAL_METRICS, clinical_statistics
from dloss_hf.evaluation.meteor import meteor_score, meteor_statistics
from dloss_hf.evaluation.metric_names import TEXT_METRICS
from dloss_hf.evaluation.statistics import MetricValues, Statistics, mean_of_rows
from dloss_hf.files.errors import DlossError

_ROW_STATISTICS: dict[str, Callable[[Sequence[overlap.Pair]], np.ndarray]] = {
    "bleu4": overlap.bleu_statistics,
    "rouge_l": overlap.rouge_statistics,
    "meteor": meteor_statistics,
}
_CORPUS_SCORES = {"bleu4": overlap.bleu_score, "meteor": meteor_score}


def check_computable(metrics: Iterable[str], trust_remote_code: bool = False) -> None:
    """Raise now if a metric lacks its package, Java or its weights."""
    # It scores one row, since on several GPUs GREEN looks for its weights only when it is called.
    scorer = TextScorer(["Clear."], [["Clear."]], list(metrics), trust_remote_code=trust_remote_code)
    scorer.statistics([0], np.zeros(1, dtype=int))
    for metric, reason in scorer.not_computed.items():
        raise DlossError(f"{TEXT_METRICS[metric]} was asked for, but cannot be computed. {reason}")


class TextScorer:
    """Scores subsets of one test set's rows. Only CIDEr's row scores depend on the subset."""

    def __init__(
        self,
        references: Sequence[str],
        runs: Sequence[Sequence[str]],
        metrics: Sequence[str],
        controls: Sequence[Sequence[str]] = (),
        trust_remote_code: bool = False,
    ) -> None:
        """`controls` are further runs, numbered after `runs`, that the costly clinical metrics skip."""
        self.not_computed: dict[str, str] = {}
        self._with_cider = "cider" in metrics
        tokenized = cache(overlap.tokenized)
        self._references = [tokenized(text) for text in references]
        self._pairs, self._pair_of_row = _distinct_pairs(
            self._references,
            [
                ["" if overlap.is_empty(text) else tokenized(text) for text in run]
                for run in [*runs, *controls]
            ],
        )
        # metric -> (statistics [pairs, columns], the pair of each row [runs, rows])
        self._scored: dict[str, tuple[np.ndarray, np.ndarray]] = {}
        for metric in metrics:
            try:
                if metric in CLINICAL_METRICS:
                    pairs, pair_of_row = _distinct_pairs(references, runs)
                    self._scored[metric] = clinical_statistics(metric, pairs, trust_remote_code), pair_of_row
                elif metric in _ROW_STATISTICS:
                    self._scored[metric] = _ROW_STATISTICS[metric](self._pairs), self._pair_of_row
            except DlossError as error:
                self.not_computed[metric] = str(error)

    def statistics(self, rows: Sequence[int], scan_index: np.ndarray) -> list[list[Statistics]]:
        """For each run, one entry for each metric. `scan_index` [rows] is sorted."""
        scored = {
            metric: (values, pair_of_row[:, rows]) for metric, (values, pair_of_row) in self._scored.items()
        }
        if self._with_cider:
            try:
                scored["cider"] = self._cider(rows)
            except DlossError as error:
                self.not_computed["cider"] = str(error)
        first_rows = np.flatnonzero(np.diff(scan_index, prepend=-1))
        runs: list[list[Statistics]] = [[] for _ in self._pair_of_row]
        for metric, (values, pair_of_row) in scored.items():
            for run, pairs in zip(runs, pair_of_row, strict=False):
                run.append(Statistics(np.add.reduceat(values[pairs], first_rows), partial(_score, metric)))
        return runs

    def _cider(self, rows: Sequence[int]) -> tuple[np.ndarray, np.ndarray]:
        wanted = self._pair_of_row[:, rows]
        used, renumbered = np.unique(wanted, return_inverse=True)
        references = [self._references[row] for row in rows]
        values = overlap.cider_statistics([self._pairs[pair] for pair in used], references)
        return values, renumbered.reshape(wanted.shape)


def _score(metric: str, totals: np.ndarray) -> MetricValues:
    return {metric: _CORPUS_SCORES.get(metric, mean_of_rows)(totals)}


def _distinct_pairs(
    references: Sequence[str], runs: Sequence[Sequence[str]]
) -> tuple[list[overlap.Pair], np.ndarray]:
    """The distinct pairs, with those of one row adjacent, and the pair of each row [runs, rows]."""
    numbers: dict[overlap.Pair, int] = {}
    by_row = [
        [numbers.setdefault((reference, prediction), len(numbers)) for prediction in predictions]
        for reference, *predictions in zip(references, *runs, strict=True)
    ]
    return list(numbers), np.array(by_row).T
