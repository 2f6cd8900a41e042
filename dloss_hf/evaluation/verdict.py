"""A comparison's answer, in plain words."""

from collections.abc import Mapping
from typing import Any

from dloss_hf.evaluation.controls import FEW_STUDIES, listed
from dloss_hf.evaluation.metric_names import TEXT_METRICS, TITLES
from dloss_hf.files.errors import printable
from dloss_hf.files.table_cells import NAME_WORDS, is_name

Difference = Mapping[str, Any]

# The first of these that was computed decides: metrics of what a report finds come before its wording.
_DECIDING = ("finding_f1_earned", "green", "radgraph_f1", "rouge_l", "cider", "meteor", "bleu4")
_WORDING = ("bleu4", "rouge_l", "meteor", "cider")
_LEAST_STUDIES = 10


def outcome(difference: Difference) -> str:
    """ "higher" or "lower" when every interval lies on that side of 0, and otherwise "unclear"."""
    intervals = [ends for ends in (difference["study_interval"], difference["seed_interval"]) if ends]
    if intervals and all(low > 0 for low, _ in intervals):
        return "higher"
    return "lower" if intervals and all(high < 0 for _, high in intervals) else "unclear"


def points(value: float, sign: str = "") -> str:
    """A score in points: hundredths of its scale."""
    return f"{round(100 * value, 1) + 0.0:{sign}.1f}"


def interval_text(ends: list[float] | None) -> str:
    return f"{points(ends[0], '+')} to {points(ends[1], '+')}" if ends else ""


def titled_groups(result: Mapping[str, Any]) -> list[tuple[str, Any]]:
    """Each group's results under its name, or under its number if the column seems to hold reports."""
    are_names = all(is_name(name, NAME_WORDS) for name in result["groups"])
    return [
        (printable(name) if are_names else f"Group {number}", group)
        for number, (name, group) in enumerate(result["groups"].items(), 1)
    ]


def verdict(
    metrics: Mapping[str, Difference], names: tuple[str, str], runs: tuple[int, int], studies: int
) -> dict[str, Any]:
    """`runs` is the number of distinct runs on each side."""
    metric = next((name for name in _DECIDING if name in metrics), None)
    if metric is None:
        return {
            "metric": None,
            "outcome": "unclear",
            "headline": "No metric could be computed.",
            "details": [],
        }
    baseline, candidate = names
    result = metrics[metric]["outcome"] if studies >= _LEAST_STUDIES else "unclear"
    if studies < _LEAST_STUDIES:
        headline = "There are too few studies to tell."
    elif result == "unclear":
        headline = f"No clear difference between {candidate} and {baseline}."
    elif metric in _WORDING:
        closeness = "closer to" if result == "higher" else "further from"
        headline = f"{candidate} is {closeness} the references' wording than {baseline}."
    else:
        headline = (
            f"{candidate} reports findings {'better' if result == 'higher' else 'worse'} than {baseline}."
        )
    details = [_evidence(metric, metrics[metric]), *_caveats(metric, metrics, candidate)]
    if max(runs) == 1:
        details.append(
            "There is one seed a side, so this says nothing of how results vary between training runs."
        )
    elif metrics[metric]["seed_differences"] is None:
        lone = f" {names[runs[1] == 1]} is taken to vary between runs as much as the other." * (1 in runs)
        details.append(f"The runs are not paired: {runs[0]} of {baseline}, {runs[1]} of {candidate}.{lone}")
    if _LEAST_STUDIES <= studies < FEW_STUDIES:
        details.append(f"It rests on only {studies} studies.")
    return {"metric": metric, "outcome": result, "headline": headline, "details": details}


def _evidence(metric: str, difference: Difference) -> str:
    seeds = len(difference["seed_differences"] or ())
    meaning = " (finding F1, less what the same reports score on the wrong studies)" * (
        metric == _DECIDING[0]
    )
    intervals = [
        f"{interval_text(difference[f'{unit}_interval'])} over {plural}"
        for unit, plural in [("study", "studies"), ("seed", "seeds")]
        if difference[f"{unit}_interval"]
    ]
    return (
        f"{TITLES[metric]}{meaning} went from {points(difference['baseline'])} to "
        f"{points(difference['candidate'])} points, a change of {points(difference['difference'], '+')}"
        + f" (95% interval: {'; '.join(intervals)})" * bool(intervals)
        + "."
        + f" It rose in {difference['seeds_improved']} of {seeds} seeds." * (seeds > 1)
    )


def _caveats(metric: str, metrics: Mapping[str, Difference], candidate: str) -> list[str]:
    caveats = []
    if metric in _WORDING:
        caveats.append("Wording does not show whether the findings are right. Add --concepts to score those.")
    elif metric in TEXT_METRICS:
        caveats.append("Add --concepts to see how much of this comes from the image.")
    elif metrics["finding_f1"]["baseline"] == metrics["finding_f1"]["candidate"] == 0:
        caveats.append("Neither side states a single true finding, so this is no sign that they are alike.")
    elif metrics["finding_f1"]["outcome"] == "higher" and metrics[metric]["outcome"] != "higher":
        caveats.append(
            f"Finding F1 is higher, but {candidate} may only be saying more: "
            "the gain is not clearly above the one that its reports get on the wrong studies."
        )
    watched = [name for name in metrics if name in (*TEXT_METRICS, "finding_precision", "finding_recall")]
    for direction in ("higher", "lower"):
        moved = [
            f"{TITLES[name]} ({points(metrics[name]['difference'], '+')})"
            for name in watched
            if name != metric and metrics[name]["outcome"] == direction
        ]
        if moved:
            caveats.append(f"Clearly {direction} for {candidate}: {listed(moved)}.")
    return caveats
