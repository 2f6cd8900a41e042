"""Time and peak memory of whole optimiser steps, against cross-entropy in stock Trainer and in TRL.

    python benchmarks/step.py qwen --results results.json --plot speed.svg

Each variant runs in a fresh process, and the variants take turns, so that drift falls on all alike. Run it
again with the same --results to go on where it stopped. On a CPU it needs Linux.
"""

import argparse
import json
import os
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path
from statistics import median
from typing import Any

import torch
from step_cases import CASES

VARIANTS = {
    "stock": "Trainer, CE",
    "trl": "SFTTrainer, CE",
    "liger": "Trainer with Liger, CE",
    "dloss-dense": "DLoss, dense head",
    "dloss": "DLoss, default",
    "floor": "no head at all",
}
Runs = dict[str, list[dict[str, Any]]]


def installed_variants() -> list[str]:
    usable = {"trl": find_spec("trl"), "liger": torch.cuda.is_available() and find_spec("liger_kernel")}
    return [name for name in VARIANTS if usable.get(name, True)]


def run_once(case: str, variant: str, flags: argparse.Namespace) -> dict[str, Any]:
    command = [sys.executable, Path(__file__).with_name("step_process.py"), case, variant]
    command += [str(flags.steps), str(flags.warmup), *(["--data", flags.data] if flags.data else [])]
    environment = {**os.environ, "HF_HUB_DISABLE_TELEMETRY": "1"}
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    if done.returncode:
        raise SystemExit(f"{case} with {variant} failed:\n{done.stderr[-2000:]}")
    return json.loads(done.stdout.splitlines()[-1])


def samples(runs: list[dict[str, Any]]) -> tuple[list[float], list[float]]:
    """Every step's seconds, and every process's peak megabytes."""
    return [step for run in runs for step in run["seconds"]], [run["bytes"] / 1e6 for run in runs]


def table(case: str, runs: Runs) -> str:
    lines = [
        f"\n| {case} | seconds a step | to stock | MB above the weights | to stock |",
        "|" + " --- |" * 5,
    ]
    for variant, own in runs.items():
        cells = [VARIANTS[variant]]
        for values, stock, digits in zip(samples(own), samples(runs["stock"]), (3, 0), strict=True):
            middle, low, high = (f"{pick(values):.{digits}f}" for pick in (median, min, max))
            cells += [f"{middle} ({low} to {high})", f"{median(values) / median(stock):.2f}"]
        lines.append(f"| {' | '.join(cells)} |")
    if "dloss" in runs:
        building = median(run["target_seconds"] for run in runs["dloss"])
        share = building / median(samples(runs["dloss"])[0])
        lines.append(f"\nBuilding targets: {1000 * building:.1f} ms a batch, {share:.2%} of the step.")
    return "\n".join(lines)


def plot(runs: Runs, path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(8, 2.4), layout="constrained")
    titles = ("seconds a step", "peak MB above the weights")
    for index, axes in enumerate(figure.subplots(1, 2, sharey=True)):
        for variant, own in reversed(runs.items()):
            values = samples(own)[index]
            spread = [[median(values) - min(values)], [max(values) - median(values)]]
            colour = "#0b6e99" if variant == "dloss" else "#b8c0c8"
            axes.barh(VARIANTS[variant], median(values), xerr=spread, color=colour)
        axes.set_xlabel(titles[index])
        axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(path, dpi=130)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("cases", nargs="+", choices=CASES)
    parser.add_argument("--results", type=Path, required=True)
    parser.add_argument("--variants", nargs="+", choices=VARIANTS, default=installed_variants())
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--steps", type=int, default=4, help="timed steps in each process")
    parser.add_argument("--warmup", type=int, default=1, help="untimed steps before them, at least 1")
    parser.add_argument("--data", help="for smolvlm: a folder with Open-i's reports.csv and images")
    parser.add_argument("--plot", type=Path, help="where to draw the first case")
    flags = parser.parse_args()

    results = json.loads(flags.results.read_text()) if flags.results.exists() else {}
    for case in flags.cases:
        runs = results.setdefault(case, {})
        for done in range(flags.rounds):
            for variant in dict.fromkeys(["stock", *flags.variants]):
                if len(runs.get(variant, ())) <= done:
                    runs.setdefault(variant, []).append(run_once(case, variant, flags))
                    flags.results.write_text(json.dumps(results))
        print(table(case, runs), flush=True)
    if flags.plot:
        plot(results[flags.cases[0]], flags.plot)


if __name__ == "__main__":
    main()
