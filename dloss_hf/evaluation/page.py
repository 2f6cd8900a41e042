"""The comparison as one HTML file that works offline."""

import base64
import hashlib
import math
from collections.abc import Mapping
from importlib.resources import files
from os import PathLike
from pathlib import Path
from typing import Any

from jinja2 import Environment, StrictUndefined

from dloss_hf._version import __version__
from dloss_hf.evaluation.metric_names import FINDING_METRICS, TEXT_METRICS, TITLES
from dloss_hf.evaluation.page_reports import report_data
from dloss_hf.evaluation.scoring import Scored
from dloss_hf.evaluation.verdict import interval_text, points
from dloss_hf.files.atomic import atomic_text

_PANELS = {
    "Findings": [
        name for name in FINDING_METRICS if name not in ("finding_macro_precision", "finding_macro_recall")
    ],
    "The paper's metrics": list(TEXT_METRICS),
}


def write_page(
    path: str | PathLike[str],
    comparison: Mapping[str, Any],
    scored: Scored,
    *,
    labelled: bool,
    with_text: bool,
) -> None:
    environment = Environment(
        autoescape=True, undefined=StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":")}
    environment.filters.update(points=points, interval=interval_text, count="{:,}".format)
    script = _asset("page.js")
    shown = [scored.runs[0], scored.runs[comparison["seeds"]]]
    html = environment.from_string(_asset("page.html")).generate(
        comparison=comparison,
        titles=TITLES,
        panels=_panels,
        findings=paired_rows(comparison, "per_concept"),
        organs=paired_rows(comparison, "per_organ"),
        labelled=labelled,
        reports=report_data(shown[0], shown[1], scored.finding_scorer) if with_text else None,
        run_names=[Path(*Path(run.name).parts[-3:]) for run in shown],
        # A reason may quote a path of this machine.
        not_computed=comparison["not_computed"]
        if with_text
        else dict.fromkeys(comparison["not_computed"], ""),
        version=__version__,
        style=_asset("page.css"),
        script=script,
        script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
    )
    with atomic_text(Path(path)) as stream:
        stream.writelines(html)


def paired_rows(comparison: Mapping[str, Any], level: str) -> list[dict[str, Any]]:
    """Both sides' scores for each concept or organ that either side has, the commonest first."""
    nothing = dict.fromkeys(("stated", "precision", "recall", "f1", "f1_earned"), 0)
    rows: dict[tuple[str, str], dict[str, Any]] = {}
    for side in ("baseline", "candidate"):
        for scores in comparison[side].get(level, []):
            organ, concept = scores["organ"], scores.get("concept", "")
            blank = {
                "organ": organ,
                "concept": concept,
                "support": scores["support"],
                "baseline": nothing,
                "candidate": nothing,
            }
            rows.setdefault((organ, concept), blank)[side] = scores
    return list(rows.values())


def _asset(name: str) -> str:
    return (files("dloss_hf.evaluation") / "assets" / name).read_text(encoding="utf-8")


def _panels(metrics: Mapping[str, Mapping[str, Any]]) -> list[dict[str, Any]]:
    """The forest plot's panels. Each has its own axis, from -reach to +reach."""
    panels = []
    for title, names in _PANELS.items():
        shown = {name: metrics[name] for name in names if name in metrics}
        ends = [
            abs(end)
            for row in shown.values()
            for end in [row["difference"], *(row["study_interval"] or []), *(row["seed_interval"] or [])]
        ]
        if shown:
            panels.append({"title": title, "metrics": shown, "reach": _round_up(max(*ends, 0.005))})
    return panels


def _round_up(value: float) -> float:
    magnitude = 10 ** math.floor(math.log10(value))
    return next(step * magnitude for step in (1, 2, 3, 4, 6, 8, 10, 20) if step * magnitude >= value)
