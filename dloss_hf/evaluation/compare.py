"""The paper's comparison of two recipes: matched seeds, and a paired bootstrap over seeds and studies."""

from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from itertools import chain
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np

from dloss_hf.evaluation import bootstrap
from dloss_hf.evaluation.metric_names import DEFAULT_METRICS, TITLES
from dloss_hf.evaluation.page import write_page
from dloss_hf.evaluation.predictions import ReportSource, RunReports, check_same_rows, read_run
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
    trust_remote_code: bool = False,
    page: str | PathLike[str] | None = None,
    page_text: bool = False,
    names: tuple[str, str] = ("Baseline", "Candidate"),
    notes: Sequence[str] = (),
    resamples: int = bootstrap.RESAMPLES,
    seed: int = 0,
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

    The other arguments are those of `evaluate_reports`.
    """
    baselines, candidates = _as_list(baseline), _as_list(candidate)
    if not baselines or not candidates:
        raise DlossError("Give at least one baseline and one candidate.")
    if not 100 <= resamples <= bootstrap.MAX_RESAMPLES or seed < 0:
        raise DlossError(f"resamples must be from 100 to {bootstrap.MAX_RESAMPLES:,}, and seed 0 or more.")
    if page is not None:
        check_output_file(Path(page), [*baselines, *candidates, labels, concepts])
    plan = ScoringPlan(concepts, labels, metrics, uncertain, trust_remote_code)
    read = partial(read_run, group_by=group_by, skip_unreferenced=skip_unreferenced)
    given = [
        [read(source, name=f"{side} {number}") for number, source in enumerate(sources, start=1)]
        for side, sources in [("baseline", baselines), ("candidate", candidates)]
    ]
    for run in chain(*given):
        check_same_rows(given[0][0], run)
    before, after, paired = _distinct_runs(*given)
    scored = score_runs([*before, *after], plan)
    compared = partial(_compared, baselines=len(before), paired=paired, names=names, draws=(resamples, seed))
    comparison: dict[str, Any] = {
        "format": "dloss-hf/comparison",
        "format_version": 1,
        "names": list(names),
        "seeds": min(len(before), len(after)),
        "runs": [len(before), len(after)],
        "paired": paired,
        "resamples": resamples,
        **compared(scored),
        "not_computed": scored.not_computed,
        "groups": {name: compared(group) for name, group in scored.groups.items()},
    }
    if repeats := len(baselines) + len(candidates) - len(scored.runs):
        notes = [*notes, f"Files with the same predictions as another of their side count once ({repeats})."]
    if 1 < comparison["seeds"] < _FEW_SEEDS:
        rough = f"With {comparison['seeds']} seeds the interval over seeds is rough. The paper uses nine."
        comparison["warnings"].append(rough)
    comparison["warnings"][:0] = notes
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
    texts = [[tuple(r.prediction for r in run.reports) for run in side] for side in (baselines, candidates)]
    before, after = ([side.index(run) for run in dict.fromkeys(side)] for side in texts)
    paired = before == after and (len(baselines) == len(candidates) or len(before) == 1)
    return [baselines[at] for at in before], [candidates[at] for at in after], paired


def _compared(
    scored: Scored, baselines: int, paired: bool, names: tuple[str, str], draws: tuple[int, int]
) -> dict[str, Any]:
    """The first `baselines` runs are one side. `draws` holds the number of resamples and their seed."""
    sides = {"baseline": slice(baselines), "candidate": slice(baselines, None)}
    values = {metric: np.array([scores[metric] for scores in scored.scores]) for metric in scored.scores[0]}
    by_study = {}
    if scored.studies > 1 and scored.statistics[0]:
        by_study = bootstrap.study_differences(
            scored.statistics[:baselines], scored.statistics[baselines:], scored.runs[0].study_index(), *draws
        )
    metrics = {
        metric: _difference(values[metric], baselines, paired, by_study.get(metric), scored.studies, draws)
        for metric in TITLES
        if metric in values
    }
    warnings = list(scored.warnings)
    for name, runs in zip(names, sides.values(), strict=True):
        warnings += _side_warnings(name, [*map(scored.model_warnings, range(len(scored.runs))[runs])])
    return {
        "rows": len(scored.runs[0].reports),
        "studies": scored.studies,
        "verdict": verdict(metrics, names, (baselines, len(scored.runs) - baselines), scored.studies),
        "metrics": metrics,
        "constant": scored.constant,
        **{
            side: {name: float(value[runs].mean()) for name, value in values.items()} | scored.breakdown(runs)
            for side, runs in sides.items()
        },
        "warnings": warnings,
    }


def _difference(
    scores: np.ndarray,
    baselines: int,
    paired: bool,
    by_study: np.ndarray | None,
    studies: int,
    draws: tuple[int, int],
) -> dict[str, Any]:
    """`scores` [runs] holds the baselines, then the candidates. `by_study` is [resamples]."""
    before, after = np.split(scores, [baselines])
    mean = float(_untied(after.mean() - before.mean()))
    differences = _untied(after - before).tolist() if paired else None
    result: dict[str, Any] = {
        "baseline": float(before.mean()),
        "candidate": float(after.mean()),
        "difference": mean,
        "seed_differences": differences,
        "seeds_improved": differences and sum(difference > 0 for difference in differences),
    }
    by_seed = bootstrap.seed_differences(differences, *draws) if differences and baselines > 1 else None
    for unit, resampled, count in [("seed", by_seed, baselines), ("study", by_study, studies)]:
        result[f"{unit}_interval"] = result[f"{unit}_percentiles"] = None
        if resampled is not None:
            result[f"{unit}_interval"] = bootstrap.interval(mean, _untied(resampled), count)
            result[f"{unit}_percentiles"] = bootstrap.percentile_interval(_untied(resampled))
    if not paired:
        result["seed_interval"] = _untied(np.array(bootstrap.unpaired_interval(before, after))).tolist()
    return result | {"outcome": outcome(result)}


def _untied(differences: np.ndarray) -> np.ndarray:
    return np.where(abs(differences) < _TIE, 0, differences)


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
