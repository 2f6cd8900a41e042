"""`dloss-hf demo`."""

import sys
from contextlib import redirect_stdout

from dloss_hf.cli.parsing import CommandParser, user_path


def run(argv: list[str]) -> None:
    parser = CommandParser(
        prog="dloss-hf demo",
        description="Draw small images with rare findings, train one tiny vision-language model with and "
        "without Diagnostic Loss, and compare their reports. Nothing is downloaded.",
    )
    parser.add_argument(
        "--out", type=user_path, default="demo-output", metavar="DIR", help="default: demo-output"
    )
    parser.add_argument("--steps", type=int, default=450, metavar="N", help="in each arm (default: 300)")
    parser.add_argument("--seed", type=int, default=0, help="of the data and the model (default: 0)")
    flags = parser.parse_args(argv)

    from transformers.utils.logging import disable_progress_bar

    from dloss_hf.evaluation.terminal import print_table
    from dloss_hf.workflows.demo.drawings import FINDINGS
    from dloss_hf.workflows.demo.job import ARMS, PAGE, count_findings, run_demo

    disable_progress_bar()
    with redirect_stdout(sys.stderr):  # Trainer's log, so that standard output holds the result alone
        images, comparison = run_demo(flags.out, steps=flags.steps, seed=flags.seed)
    groups = {finding: {finding} for finding in FINDINGS}
    groups["all"] = set(FINDINGS).union(*(stated for image in images for stated in image.stated.values()))
    print_table(
        f"\nGENERATED DATA: {len(images)} drawn test images. The two arms differ in the loss alone.",
        ["finding", "drawn", *(f"{arm}\n{count}" for arm in ARMS for count in ("recalled", "invented"))],
        [[name, *map(str, count_findings(images, findings))] for name, findings in groups.items()],
    )
    print("The first test image of each finding:")  # chosen by what was drawn, not by what was written
    first = {finding: number for number in reversed(range(len(images))) for finding in images[number].drawn}
    for image in (images[number] for number in sorted(set(first.values()))):
        print(f"\n  Drawn: {', '.join(sorted(image.drawn))}")
        for name, report in {"Reference": image.reference, **image.reports}.items():
            print(f"  {name}: {report}")
    print(f"\n{comparison['verdict']['headline']}")
    print("This is one short run on drawings, and says nothing about real X-rays.")
    print("Another --seed can reverse the result, and both arms find more with more --steps.")
    print(f"The full comparison: {flags.out / PAGE}")
