"""The comparison as one HTML file that works offline."""

import base64
import hashlib
import math
from collections.abc import Mapping
from importlib.resources import files
from pathlib import Path
from typing import Any

from dloss_hf._version import __version__
from dloss_hf.evaluation.metric_names import FINDING_METRICS, TEXT_METRICS, TITLES
from dloss_hf.evaluation.page_reports import report_data
from dloss_hf.evaluation.scoring import Scored
from dloss_hf.evaluation.verdict import interval_text, points, titled_groups
from dloss_hf.files.atomic import atomic_text
from dloss_hf.files.markup import TEMPLATES

_PANELS = {
    "Findings": [
        name for name in FINDING_METRICS if name not in ("finding_macro_precision", "finding_macro_recall")
    ],
    "The paper's metrics": list(TEXT_METRICS),
}
TEMPLATES.policies["json.dumps_kwargs"] = {"separators": (",", ":")}
TEMPLATES.filters.update(points=points, interval=interval_text, count="{:,}".format)


def write_page(path: Path, comparison: Mapping[str, Any], scored: Scored, *, with_text: bool) -> None:
    script = _asset("page.js")
    shown = [scored.runs[0], scored.runs[comparison["runs"][0]]]
    html = TEMPLATES.from_string(_asset("page.html")).generate(
        comparison=comparison,
        titles=TITLES,
        groups=titled_groups(comparison),
        panels=_panels,
        findings=_paired_rows(comparison, "per_concept"),
        organs=_paired_rows(comparison, "per_organ"),
        labelled=scored.finding_scorer and scored.finding_scorer.labelled,
        reports=report_data(shown[0], shown[1], scored.finding_scorer) if with_text else None,
        run_names=[Path(*Path(run.name).parts[-3:]) for run in shown],
        version=__version__,
        style=_asset("page.css"),
        script=script,
        script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
    )
    with atomic_text(path) as stream:
        stream.writelines(html)


def _paired_rows(comparison: Mapping[str, Any], level: str) -> list[dict[str, Any]]:
    """Both sides' scores for each concept or organ that either side has, the commonest first."""
    nothing = dict.fromkeys(("stated", "precision", "recall", "f1", "f1_earned"), 0)
    rows: dict[tuple[str, str], dict[str, Any]] = {}
    for side in ("baseline", "candidate"):
        for scores in comparison[side].get(level, []):
            unstated = {"concept": "", **scores, "baseline": nothing, "candidate": nothing}
            rows.setdefault((scores["organ"], unstated["concept"]), unstated)[side] = scores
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
