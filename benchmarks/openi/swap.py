"""The one-line swap on stock SmolVLM-256M, against the stock Trainer and against weighted finding words.

python benchmarks/openi/swap.py DATA --work runs/swap --split test --jobs 2 --image-cache image-cache

DATA is the folder of study.py. The baseline is tuned on validation first. Several jobs can share one GPU.
The command resumes where it stopped. WORK holds reports: keep it private.
"""

import argparse
import contextlib
import json
import multiprocessing
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from pathlib import Path
from statistics import fmean

from guide import figures_of, stated
from scores import markdown
from swap_run import VOCABULARY, Run

from dloss_hf import compare_reports

SEEDS = (0, 1, 2)
RATES = [Run("cross-entropy", rate=rate) for rate in (2e-3, 1e-3)]  # The first wins a tie.
SWAP, RIVAL = Run("default"), Run("weighted-words", word_weight=10)
ON_VALIDATION = [SWAP, Run("no-clause"), Run("shuffled"), *RATES]


def guides_of(run, split):
    return (None, "f1") if (run, split) == (SWAP, "test") else (None,)


def finish(run, data, work, split, cache=None):
    (work / run.name).mkdir(parents=True, exist_ok=True)
    with (work / run.name / "log.txt").open("a", buffering=1) as log, contextlib.redirect_stdout(log):
        run.finish(data, work, split, guides_of(run, split), cache)


def finish_all(runs, flags, split):
    due = [run for run in runs if not run.reports(flags.work, split, guides_of(run, split)[-1]).exists()]
    with ProcessPoolExecutor(flags.jobs, multiprocessing.get_context("spawn")) as pool:
        for job in [
            pool.submit(finish, run, flags.data, flags.work, split, flags.image_cache) for run in due
        ]:
            job.result()


def repeats_a_sentence(text):
    sentences = [part.strip() for part in text.split(".") if part.strip()]
    return len(set(sentences)) < len(sentences)


def figures(rows, labels):
    written, referenced = (
        Counter(name for row in rows for name in stated(row[side]) if not name.endswith("/normal"))
        for side in ("prediction", "reference")
    )
    return figures_of(rows, labels) | {
        # A finding's count, as a multiple of the references' count plus 5.
        "most stated": max((count / (referenced[name] + 5) for name, count in written.items()), default=0),
        "repeats, %": 100 * fmean(repeats_a_sentence(row["prediction"]) for row in rows),
        "at the limit, %": 100 * fmean(row["is_cut"] for row in rows),
    }


def score_all(runs, flags, split):
    """Prints a table, and returns each run's figures without a guide."""
    finish_all(runs, flags, split)
    found = {}
    for run, guide in [(one, guide) for one in runs for guide in guides_of(one, split)]:
        lines = run.reports(flags.work, split, guide).read_text(encoding="utf-8").splitlines()
        found[run, guide] = figures(list(map(json.loads, lines)), flags.data / "labels.csv")
    titles = max(found.values(), key=len)
    table = [[split, "guide", *titles]]
    for (run, guide), own in found.items():
        table.append(
            [run.name, guide or "", *(f"{own[title]:.1f}" if title in own else "" for title in titles)]
        )
    print(markdown(table), end="\n\n", flush=True)
    return {run: found[run, None] for run in runs}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("--work", type=Path, required=True, help="the folder for the models and reports")
    parser.add_argument("--split", choices=["validation", "test"], default="validation")
    parser.add_argument("--jobs", type=int, default=1, help="how many runs go on at once")
    parser.add_argument("--image-cache", type=Path, help="a folder, which saves a CPU half of its time")
    parser.add_argument("--only", nargs="+", type=Run.named, help="such as default,pixels=512,epochs=2")
    flags = parser.parse_args()
    if flags.only:
        score_all(flags.only, flags, flags.split)
        return
    tuned = score_all(ON_VALIDATION, flags, "validation")
    if flags.split == "validation":
        return
    baseline = max(RATES, key=lambda run: (tuned[run]["earned"], tuned[run]["BLEU-4"]))
    arms = [[replace(run, seed=seed) for seed in SEEDS] for run in (baseline, SWAP)]
    score_all([*arms[0], *arms[1], RIVAL], flags, "test")
    sides = ([run.reports(flags.work, "test") for run in runs] for runs in arms)
    settings = {"concepts": VOCABULARY, "labels": flags.data / "labels.csv", "metrics": "bleu4"}
    compare_reports(*sides, page=flags.work / "comparison.html", **settings)


if __name__ == "__main__":
    main()
