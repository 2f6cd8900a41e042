"""The paper's comparison of two recipes: matched seeds, and a paired bootstrap over seeds and studies."""

from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np

from dloss_hf.evaluation import bootstrap
from dloss_hf.evaluation.metric_names import DEFAULT_METRICS, TITLES
from dloss_hf.evaluation.page import write_page
from dloss_hf.evaluation.predictions import ReportSource, RunReports, read_run
from dloss_hf.evaluation.scoring import Scored, ScoringPlan, score_runs
from dloss_hf.evaluation.verdict import outcome, verdict
from dloss_hf.files.errors import DlossError
from dloss_hf.files.outputs import check_output_file
from dloss_hf.targets.label_files import VocabularySource

_FEW_SEEDS = 5
_TIE = 1e-12  # a smaller difference is rounding


def compare_reports(
    baseline: ReportSource | Sequence[ReportSource],
    candidate: ReportSource | Sequence[ReportSource],
    *,
    concepts: VocabularySource | None = None,
    labels: str | PathLike[str] | None = None,
    metrics: str | Iterable[str] = DEFAULT_METRICS,
    group_by: str | None = None,
    uncertain: str = "absent",
    skip_unreferenced: bool = False,
    page: str | PathLike[str] | None = None,
    page_text: bool = True,
    names: tuple[str, str] = ("Baseline", "Candidate"),
    notes: Sequence[str] = (),
    resamples: int = bootstrap.RESAMPLES,
    seed: int = 0,
) -> dict[str, Any]:
    """Compare two recipes. The result is the object that `dloss-hf compare --json` prints.

    Example: `compare_reports("ce.jsonl", "dloss.jsonl", concepts="chest-xray")["verdict"]["headline"]`

    Args:
        baseline, candidate: a prediction file each, or lists of files paired by order, one for each
            training seed. A list of row dicts may stand for a file.
        page: where to write the comparison as one self-contained HTML file.
        page_text: False leaves reports, ids and file names out of the page, so that it can be shared.
        names: what to call the two sides.
        notes: warnings of your own, to stand first among the comparison's.
        seed: the seed of the resampling.

    The other arguments are those of `evaluate_reports`.
    """
    baselines, candidates = _as_list(baseline), _as_list(candidate)
    if len(baselines) != len(candidates) or not baselines:
        raise DlossError(
            f"There are {len(baselines)} baseline and {len(candidates)} candidate files. "
            "They are paired by order: give one of each for every seed."
        )
    if not 100 <= resamples <= bootstrap.MAX_RESAMPLES or seed < 0:
        raise DlossError(f"resamples must be from 100 to {bootstrap.MAX_RESAMPLES:,}, and seed 0 or more.")
    if page is not None:
        check_output_file(Path(page), [*baselines, *candidates, labels, concepts])
    plan = ScoringPlan(concepts, labels, metrics, uncertain)
    read = partial(read_run, group_by=group_by, skip_unreferenced=skip_unreferenced)
    runs = [
        read(source, name=f"{side} {number}")
        for side, sources in [("baseline", baselines), ("candidate", candidates)]
        for number, source in enumerate(sources, start=1)
    ]
    scored = score_runs(runs, plan)
    comparison = {
        "format": "dloss-hf/comparison",
        "format_version": 1,
        "names": list(names),
        "seeds": len(baselines),
        "resamples": resamples,
        **_compared(scored, names, resamples, seed),
        "not_computed": scored.not_computed,
        "groups": {name: _compared(group, names, resamples, seed) for name, group in scored.groups.items()},
    }
    comparison["warnings"] += _seed_warnings(runs[: len(baselines)], runs[len(baselines) :])
    comparison["warnings"][:0] = notes
    if page is not None:
        write_page(Path(page), comparison, scored, with_text=page_text)
    return comparison


def _as_list(runs: Any) -> list[ReportSource]:
    if isinstance(runs, str | PathLike):
        return [runs]
    runs = list(runs)
    return [runs] if runs and isinstance(runs[0], Mapping) else runs


def _compared(scored: Scored, names: tuple[str, str], resamples: int, seed: int) -> dict[str, Any]:
    seeds = len(scored.runs) // 2
    sides = {"baseline": slice(seeds), "candidate": slice(seeds, None)}
    values = {metric: np.array([scores[metric] for scores in scored.scores]) for metric in scored.scores[0]}
    by_study = {}
    if scored.studies > 1 and scored.statistics[0]:
        by_study = bootstrap.study_differences(
            scored.statistics[:seeds],
            scored.statistics[seeds:],
            scored.runs[0].study_index(),
            resamples,
            seed,
        )
    metrics = {
        metric: _difference(values[metric], by_study.get(metric), scored.studies, resamples, seed)
        for metric in TITLES
        if metric in values
    }
    warnings = list(scored.warnings)
    for name, runs in zip(names, sides.values(), strict=True):
        warnings += _side_warnings(name, [scored.model_warnings(run) for run in range(2 * seeds)[runs]])
    return {
        "rows": len(scored.runs[0].reports),
        "studies": scored.studies,
        "verdict": verdict(metrics, names, seeds, scored.studies),
        "metrics": metrics,
        "constant": scored.constant,
        **{
            side: {name: float(value[runs].mean()) for name, value in values.items()} | scored.breakdown(runs)
            for side, runs in sides.items()
        },
        "warnings": warnings,
    }


def _difference(
    scores: np.ndarray, by_study: np.ndarray | None, studies: int, resamples: int, seed: int
) -> dict[str, Any]:
    """`scores` [2 * seeds] holds the baselines, then the candidates."""
    before, after = np.split(scores, 2)
    differences = np.where(abs(after - before) < _TIE, 0, after - before).tolist()
    mean = float(np.mean(differences))
    result: dict[str, Any] = {
        "baseline": float(before.mean()),
        "candidate": float(after.mean()),
        "difference": mean,
        "seed_differences": differences,
        "seeds_improved": sum(difference > 0 for difference in differences),
    }
    by_seed = bootstrap.seed_differences(differences, resamples, seed) if len(differences) > 1 else None
    for unit, resampled, count in [("seed", by_seed, len(differences)), ("study", by_study, studies)]:
        result[f"{unit}_interval"] = result[f"{unit}_percentiles"] = None
        if resampled is not None:
            resampled = np.where(abs(resampled) < _TIE, 0, resampled)
            result[f"{unit}_interval"] = bootstrap.interval(mean, resampled, count)
            result[f"{unit}_percentiles"] = bootstrap.percentile_interval(resampled)
    return result | {"outcome": outcome(result)}


def _side_warnings(name: str, by_seed: list[list[str]]) -> list[str]:
    """Each kind of warning once, in the words of the first seed that drew it."""
    kinds: dict[str, list[str]] = {}
    for warnings in by_seed:
        for warning in warnings:
            kinds.setdefault(next(filter(str.isalpha, warning.split())), []).append(warning)
    return [
        f"{name}{f' ({len(same)} of {len(by_seed)} seeds)' if len(by_seed) > 1 else ''}: {same[0]}"
        for same in kinds.values()
    ]


def _seed_warnings(baselines: list[RunReports], candidates: list[RunReports]) -> list[str]:
    seeds = len(baselines)
    if seeds == 1:
        return []
    warnings = []
    if seeds < _FEW_SEEDS:
        warnings.append(f"With {seeds} seeds the interval over seeds is rough. The paper uses nine.")
    pairs = {
        tuple(tuple(report.prediction for report in run.reports) for run in pair)
        for pair in zip(baselines, candidates, strict=True)
    }
    if len(pairs) < seeds:
        warnings.append(
            "Some pairs of files hold the same predictions as another pair. If one run was given twice, "
            "the interval over seeds is too narrow."
        )
    return warnings
