"""Results as tables for a terminal."""

import sys
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Table

from dloss_hf.evaluation.metric_names import TITLES
from dloss_hf.evaluation.verdict import interval_text, points, titled_groups

Result = Mapping[str, Any]

_COMMONEST_FINDINGS = 20
_VARIETY = {
    "distinct_share": "Share of reports that are distinct",
    "commonest_share": "Share of the commonest report",
    "empty_share": "Share of empty outputs",
    "prior_study_share": "Share that compare with an earlier study",
    "reference_prior_study_share": "The same among the references",
}


def print_evaluation(result: Result) -> None:
    for title, part in _parts(result):
        scores = [
            [
                TITLES[name],
                _score(part[name]),
                _score(part["constant"][name]) if name in part["constant"] else "",
            ]
            for name in TITLES
            if name in part
        ]
        variety = [[label, _score(part[name]), ""] for name, label in _VARIETY.items() if name in part]
        distinct = ["Distinct reports", f"{part['distinct_reports']:,}", ""]
        print_table(title, ["Metric", "Score", "Constant report"], [*scores, distinct, *variety])
    concepts = result.get("per_concept", [])
    cut = f" (the commonest {_COMMONEST_FINDINGS}; --json has all)" * (len(concepts) > _COMMONEST_FINDINGS)
    _print_rates(f"By finding{cut}", "Finding", concepts[:_COMMONEST_FINDINGS])
    _print_rates("By organ", "Organ", result.get("per_organ", []))
    _print_not_computed(result)


def print_comparison(result: Result) -> None:
    # Over several runs there is an interval, and over pairs of runs also a count of those that rose.
    of_seeds = (max(result["runs"]) > 1) * (1 + result["paired"])
    headings = ["Points", *result["names"], "Change", "95%, studies", *["95%, seeds", "Up"][:of_seeds]]
    for title, part in _parts(result):
        rows = [
            [
                TITLES[name],
                points(row["baseline"]),
                points(row["candidate"]),
                points(row["difference"], "+"),
                interval_text(row["study_interval"]),
                interval_text(row["seed_interval"]),
                f"{row['seeds_improved']}/{result['seeds']}",
            ][: len(headings)]
            for name, row in part["metrics"].items()
        ]
        sides = [part["baseline"], part["candidate"]]
        rows.append(["Distinct reports", *(f"{side['distinct_reports']:,.0f}" for side in sides)])
        for label, name in [("Empty outputs", "empty_share"), ("Cite a prior study", "prior_study_share")]:
            if name in sides[0]:
                rows.append([f"{label}, %", *(points(side[name]) for side in sides)])
        print_table(title, headings, rows)
        print(part["verdict"]["headline"], *part["verdict"]["details"], "", sep="\n")
    _print_not_computed(result)


def print_ranking(search: Result) -> None:
    """A search's settings, the best first, and then its baseline."""
    rows = [*search["trials"], search["baseline"]]
    headings = [TITLES.get(name, "Distinct, %") for name in search["baseline"]["mean"]]
    print_table(
        f"Validation scores in points. Seeds: {len(search['seeds'])}",
        ["Settings", *headings],
        [[row["name"].replace(",", " "), *map(points, row["mean"].values())] for row in rows],
    )


def print_warnings(result: Result) -> None:
    """On standard error, so that they are seen beside --json too."""
    for group, part in [("", result), *titled_groups(result)]:
        for warning in part["warnings"]:
            print(f"Warning{f' ({group})' * bool(group)}: {warning}", file=sys.stderr)


def _parts(result: Result) -> Iterable[tuple[str, Result]]:
    for group, part in [("", result), *titled_groups(result)]:
        rows = f", rows: {part['rows']:,}" * (part["rows"] != part["studies"])
        yield f"{group + '. ' if group else ''}Studies: {part['studies']:,}{rows}", part


def _score(value: float | None) -> str:
    return "not computed" if value is None else f"{round(value, 4) + 0.0:.4f}"


def _print_rates(title: str, heading: str, entries: Sequence[Result]) -> None:
    rows = [
        [
            f"{entry['concept']} ({entry['organ']})" if "concept" in entry else entry["organ"],
            f"{entry['support']:,}",
            f"{entry['stated']:,}",
            *(f"{entry[rate]:.3f}" for rate in ("precision", "recall", "f1", "f1_shuffled")),
        ]
        for entry in entries
    ]
    if rows:
        print_table(title, [heading, "True", "Stated", "Precision", "Recall", "F1", "Shuffled"], rows)


def _print_not_computed(result: Result) -> None:
    for metric, reason in result["not_computed"].items():
        print(f"{TITLES[metric]} was not computed. {reason}")


def print_table(title: str, headings: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True)
    for number, heading in enumerate(headings):
        table.add_column(heading, justify="right" if number else "left", no_wrap=number > 0, overflow="fold")
    for row in rows:
        table.add_row(*row)
    print(title)
    # Names come from users' files, so nothing is read as markup. A log file has no width to fit.
    Console(markup=False, emoji=False, highlight=False, width=None if sys.stdout.isatty() else 160).print(
        table
    )
