"""`dloss-hf compare`: compare two recipes with the paired bootstrap."""

import argparse
import json
import sys

from dloss_hf.cli.evaluate import add_scoring_flags, scoring_settings
from dloss_hf.cli.parsing import CommandParser


def run(argv: list[str]) -> None:
    parser = CommandParser(
        prog="dloss-hf compare",
        description="Compare two recipes. As many files a side are paired by order, one pair a seed.",
    )
    add = parser.add_argument
    add("--baseline", nargs="+", action="extend", required=True, metavar="F", help="prediction files")
    add("--candidate", nargs="+", action="extend", required=True, metavar="F", help="prediction files")
    add("--out", metavar="HTML", help="write the comparison as one page that works offline")
    add("--text", action=argparse.BooleanOptionalAction, help="put patients' reports and ids into the page")
    add(
        "--names",
        nargs=2,
        default=["Baseline", "Candidate"],
        metavar="NAME",
        help="what to call the two sides",
    )
    add("--resamples", type=int, default=5000, help="of each bootstrap (default: 5000)")
    add("--seed", type=int, default=0, help="of the resampling (default: 0)")
    add_scoring_flags(parser)
    flags = parser.parse_args(argv)

    from dloss_hf.evaluation.compare import compare_reports
    from dloss_hf.evaluation.terminal import print_comparison, print_warnings

    result = compare_reports(
        flags.baseline,
        flags.candidate,
        page=flags.out,
        page_text=bool(flags.text),
        names=tuple(flags.names),
        resamples=flags.resamples,
        seed=flags.seed,
        **scoring_settings(flags),
    )
    if flags.json:
        print(json.dumps(result, indent=2, allow_nan=False))
    else:
        print_comparison(result)
    print_warnings(result)
    if flags.out:
        print(f"Wrote {flags.out}.", file=sys.stderr)
