"""The paper's comparison of two recipes: matched seeds, and a paired bootstrap over seeds and studies."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain
from operator import attrgetter
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np

from dloss_hf.evaluation import bootstrap
from dloss_hf.evaluation.cautions import data_warnings, model_warnings
from dloss_hf.evaluation.metric_names import TITLES
from dloss_hf.evaluation.page import write_page
from dloss_hf.evaluation.predictions import ReportSource, RunReports, check_same_rows
from dloss_hf.evaluation.scoring import Scored, ScoringPlan, score_runs
from dloss_hf.evaluation.verdict import outcome, verdict
from dloss_hf.files.errors import DlossError, require
from dloss_hf.files.outputs import check_output_file

_FEW_SEEDS = 5
_OUTPUT = attrgetter("prediction", "scores")
_TIE = 1e-12  # a smaller difference is rounding


def compare_reports(
    baseline: ReportSource | Sequence[ReportSource],
    candidate: ReportSource | Sequence[ReportSource],
    *,
    page: str | PathLike[str] | None = None,
    page_text: bool = False,
    names: tuple[str, str] = ("Baseline", "Candidate"),
    notes: Sequence[str] = (),
    resamples: int = bootstrap.RESAMPLES,
    seed: int = 0,
    **settings: Any,
) -> dict[str, Any]:
    """Compare two recipes. The result is the object that `dloss-hf compare --json` prints.

    Example: `compare_reports("ce.jsonl", "dloss.jsonl", concepts="chest-xray")["verdict"]["headline"]`

    Args:
        baseline, candidate: a prediction file each, or lists with one for each training seed. Lists of one
            length are paired by order. A run that is given twice counts once. Row dicts may stand for a file.
        page: where to write the comparison as one self-contained HTML file.
        page_text: True puts the reports, their ids and the file names into the page.
        names: what to call the two sides.
        notes: warnings of your own, to stand first among the comparison's.
        seed: the seed of the resampling.
        settings: those of `evaluate_reports`, such as `concepts` and `metrics`.
    """
    baselines, candidates = _as_list(baseline), _as_list(candidate)
    require(baselines and candidates, "Give at least one baseline and one candidate.")
    if not 100 <= resamples <= bootstrap.MAX_RESAMPLES or seed < 0:
        raise DlossError(f"resamples must be from 100 to {bootstrap.MAX_RESAMPLES:,}, and seed 0 or more.")
    plan = ScoringPlan(**settings)
    if page is not None:
        check_output_file(Path(page), [*baselines, *candidates, plan.labels, plan.concepts])
    given = [
        [plan.read(source, f"{side} {number}") for number, source in enumerate(sources, start=1)]
        for side, sources in [("baseline", baselines), ("candidate", candidates)]
    ]
    for run in chain(*given):
        check_same_rows(given[0][0], run)
    before, after, paired = _distinct_runs(*given)
    scored = score_runs([*before, *after], plan)
    design = _Design(names, len(before), paired, resamples, seed)
    comparison: dict[str, Any] = {
        "format": "dloss-hf/comparison",
        "format_version": 1,
        "names": list(names),
        "seeds": (seeds := min(len(before), len(after))),
        "runs": [len(before), len(after)],
        "paired": paired,
        "resamples": resamples,
        **design.compare(scored),
        "not_computed": scored.not_computed,
        "groups": {name: design.compare(group) for name, group in scored.groups.items()},
    }
    if repeats := len(baselines) + len(candidates) - len(scored.runs):
        notes = [*notes, f"Files with the same predictions as another of their side count once ({repeats})."]
    rough = [f"With {seeds} seeds the interval over seeds is rough. The paper uses nine."]
    comparison["warnings"] = [*notes, *comparison["warnings"], *rough * (1 < seeds < _FEW_SEEDS)]
    if page is not None:
        write_page(Path(page), comparison, scored, with_text=page_text)
    return comparison


def _as_list(runs: Any) -> list[ReportSource]:
    if isinstance(runs, str | PathLike):
        return [runs]
    runs = list(runs)
    return [runs] if runs and isinstance(runs[0], Mapping) else runs


def _distinct_runs(
    baselines: list[RunReports], candidates: list[RunReports]
) -> tuple[list[RunReports], list[RunReports], bool]:
    """Each side without its repeats, and whether what is left still forms pairs, one for each seed."""
    texts = [[tuple(map(_OUTPUT, run.reports)) for run in side] for side in (baselines, candidates)]
    before, after = ([side.index(run) for run in dict.fromkeys(side)] for side in texts)
    paired = before == after and (len(baselines) == len(candidates) or len(before) == 1)
    return [baselines[at] for at in before], [candidates[at] for at in after], paired


@dataclass(frozen=True)
class _Design:
    """How scored runs are compared. The first `baselines` of them are one side, and the rest the other."""

    names: tuple[str, str]
    baselines: int
    paired: bool
    resamples: int
    seed: int

    def compare(self, scored: Scored) -> dict[str, Any]:
        sides = {"baseline": slice(self.baselines), "candidate": slice(self.baselines, None)}
        figures = [scores | variety for scores, variety in zip(scored.scores, scored.variety, strict=True)]
        values = {key: np.array([own[key] for own in figures]) for key in figures[0]}
        by_study = {}
        if scored.studies > 1:
            before, after = (scored.statistics[runs] for runs in sides.values())
            studies = scored.runs[0].study_index()
            by_study = bootstrap.study_differences(before, after, studies, self.resamples, self.seed)
        metrics = {
            key: self._difference(scored, key, values[key], by_study.get(key)) for key in scored.scores[0]
        }
        counts = self.baselines, len(scored.runs) - self.baselines
        return {
            "rows": len(scored.runs[0].reports),
            "studies": scored.studies,
            "verdict": verdict(metrics, self.names, counts, scored.studies),
            "metrics": metrics,
            "constant": scored.constant,
            **{
                side: {key: float(own[runs].mean()) for key, own in values.items()} | scored.breakdown(runs)
                for side, runs in sides.items()
            },
            "warnings": [*data_warnings(scored), *self._side_warnings(scored)],
        }

    def _difference(
        self, scored: Scored, key: str, scores: np.ndarray, by_study: np.ndarray | None
    ) -> dict[str, Any]:
        """`scores` is [runs], and `by_study` [resamples]."""
        before, after = np.split(scores, [self.baselines])
        mean = float(_untied(after.mean() - before.mean()))
        differences = _untied(after - before).tolist() if self.paired else None
        is_lower = key in scored.plan.lower_is_better
        result: dict[str, Any] = {
            "baseline": float(before.mean()),
            "candidate": float(after.mean()),
            "difference": mean,
            "lower_is_better": is_lower,
            "in_points": key in TITLES and key not in scored.plan.columns and not is_lower,
            "seed_differences": differences,
            "seeds_improved": differences and sum(one < 0 if is_lower else one > 0 for one in differences),
        }
        by_seed = None
        if differences and self.baselines > 1:
            by_seed = bootstrap.seed_differences(differences, self.resamples, self.seed)
        units = [("seed", by_seed, self.baselines), ("study", by_study, scored.studies)]
        for unit, resampled, count in units:
            result[f"{unit}_interval"] = result[f"{unit}_percentiles"] = None
            if resampled is not None:
                result[f"{unit}_interval"] = bootstrap.interval(mean, _untied(resampled), count)
                result[f"{unit}_percentiles"] = bootstrap.percentile_interval(_untied(resampled))
        if not self.paired:
            result["seed_interval"] = _untied(np.array(bootstrap.unpaired_interval(before, after))).tolist()
        return result | outcome(result)

    def _side_warnings(self, scored: Scored) -> Iterator[str]:
        """Each kind of warning once a side, in the words of the first run that drew it."""
        by_run = [model_warnings(scored, run) for run in range(len(scored.runs))]
        for name, runs in zip(self.names, (by_run[: self.baselines], by_run[self.baselines :]), strict=True):
            for kind in dict.fromkeys(chain(*runs)):
                same = [warnings[kind] for warnings in runs if kind in warnings]
                seeds = f" ({len(same)} of {len(runs)} seeds{', here the first' * (len(set(same)) > 1)})"
                yield f"{name}{seeds * (len(runs) > 1)}: {same[0]}"


def _untied(differences: np.ndarray) -> np.ndarray:
    return np.where(abs(differences) < _TIE, 0, differences)
