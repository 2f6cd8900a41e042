"""`dloss-hf demo`."""

import sys
from contextlib import redirect_stdout
from typing import TYPE_CHECKING

from dloss_hf.cli.parsing import CommandParser

if TYPE_CHECKING:
    from dloss_hf.workflows.demo.job import DemoResult


def run(argv: list[str]) -> None:
    parser = CommandParser(
        prog="dloss-hf demo",
        description="Draw small images with rare findings, train one tiny vision-language model with and "
        "without Diagnostic Loss, and compare their reports. Nothing is downloaded.",
    )
    parser.add_argument("--out", default="demo-output", metavar="DIR", help="default: demo-output")
    parser.add_argument("--steps", type=int, metavar="N", help="of training, in each arm (default: 300)")
    parser.add_argument("--seed", type=int, default=0, help="of the data and the model (default: 0)")
    flags = parser.parse_args(argv)

    from transformers.utils.logging import disable_progress_bar

    from dloss_hf.workflows.demo.job import STEPS, run_demo

    disable_progress_bar()
    with redirect_stdout(sys.stderr):  # Trainer's log, so that standard output holds the result alone
        result = run_demo(flags.out, steps=STEPS if flags.steps is None else flags.steps, seed=flags.seed)
    _print_counts(result)
    _print_reports(result)
    print(f"\n{result.comparison['verdict']['headline']}")
    print("This is one short run on drawings, and says nothing about real X-rays.")
    print("Another --seed can reverse the result, and both arms find more with more --steps.")
    print(f"The full comparison: {result.page}")


def _print_counts(result: "DemoResult") -> None:
    from dloss_hf.workflows.demo.drawings import FINDINGS
    from dloss_hf.workflows.demo.job import ARMS

    print(
        f"\nGENERATED DATA: {len(result.studies)} drawn test images. The two arms differ in the loss alone.\n"
    )
    print(" " * 25 + "".join(f"{arm:>22}" for arm in ARMS))
    print(f"{'finding':<18}{'drawn':>7}" + f"{'recalled':>12}{'invented':>10}" * len(ARMS))
    for finding in (*FINDINGS, None):
        counts = (f"{result.recalled(arm, finding):>12}{result.invented(arm, finding):>10}" for arm in ARMS)
        print(f"{finding or 'all':<18}{result.drawn(finding):>7}{''.join(counts)}")


def _print_reports(result: "DemoResult") -> None:
    print("\nThe first test image of each finding:")
    for study in result.first_of_each_finding():
        print(f"\n  {'Drawn':<15}{', '.join(sorted(study.drawn))}")
        for name, report in {"Reference": study.reference, **study.reports}.items():
            print(f"  {name:<15}{report}")
