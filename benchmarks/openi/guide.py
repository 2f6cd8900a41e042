"""What `generate --guide` does for the small decoder, with the default loss and with cross-entropy.

python benchmarks/openi/guide.py DATA --work runs/openi --split test --plot docs/guide.png

DATA and WORK are those of study.py. Decoding has `generate`'s defaults. The command resumes where it stopped.
"""

import argparse
import contextlib
import io
import json
import re
import time
from pathlib import Path
from statistics import fmean

from arms import CE
from matplotlib.figure import Figure
from runs import Run
from scores import markdown
from study import Study

from dloss_hf import ConceptVocabulary, evaluate_reports
from dloss_hf.files.atomic import atomic_text
from dloss_hf.generation.decoding import Decoding
from dloss_hf.workflows.generate.job import GenerateOptions, generate

ARMS = {"cross-entropy": CE, "default": {}}
ROWS = [(arm, guide) for arm in ARMS for guide in (None, "f1")] + [("default", "precision=0.4")]
DIAL = ("precision=0.5", "precision=0.4", "precision=0.3", "f1", "recall=0.4", "recall=0.5")
SCORES = {
    "finding_f1": "F1",
    "finding_f1_earned": "earned",
    "finding_precision": "precision",
    "finding_recall": "recall",
    "bleu4": "BLEU-4",
    "empty_share": "empty, %",
}
VOCABULARY = ConceptVocabulary.from_pretrained("chest-xray")


def write(run, split, guide):
    """The rows, and how long they took and how many ran to the token limit."""
    path = run.folder / f"{split}-{guide or 'plain'}.jsonl"
    if not (facts := path.with_suffix(".json")).exists():
        options = GenerateOptions(
            split, findings=bool(guide), decoding=Decoding(guide=guide), features=run.features
        )
        start = time.process_time()
        with contextlib.redirect_stderr(said := io.StringIO()):
            (count,) = generate(run.model, run.table, path, options).values()
        cut = re.search(r"(\d+) of \S+ reports had not ended", said.getvalue())
        with atomic_text(facts) as stream:
            json.dump(
                {
                    "CPU seconds": time.process_time() - start,
                    "at the limit, %": 100 * int(cut[1] if cut else 0) / count,
                },
                stream,
            )
    rows = map(json.loads, path.read_text(encoding="utf-8").splitlines())
    return [row for row in rows if "reference" in row], json.loads(facts.read_text())


def measure(run, split, guide, labels):
    rows, facts = write(run, split, guide)
    return figures_of(rows, labels) | facts


def figures_of(rows, labels):
    result = evaluate_reports(rows, concepts=VOCABULARY, labels=labels, metrics="bleu4")
    figures = {title: 100 * result[name] for name, title in SCORES.items()}
    if "chosen" not in rows[0]:
        return figures
    listed = [
        row | {"prediction": " ".join(f"{name.split('/')[1]}." for name in row["chosen"])} for row in rows
    ]
    chosen = [(name, row["prediction"]) for row in rows for name in row["chosen"]]
    return figures | {
        "F1 of the chosen": 100
        * evaluate_reports(listed, concepts=VOCABULARY, labels=labels, metrics="none")["finding_f1"],
        "stated, %": 100 * fmean(name in stated(text) for name, text in chosen),
        "by name alone, %": 100
        * fmean(f"{name.split('/')[1].capitalize()}." in text for name, text in chosen),
        "AUROC": 100 * result["probabilities"]["auroc"],
        "calibration error": 100 * result["probabilities"]["calibration_error"],
    }


def stated(text):
    return {f"{one.organ}/{one.concept}" for one in VOCABULARY.tag(text) if one.status == "present"}


def plot(dial, plain, path):
    figure = Figure(figsize=(6, 3.8), layout="constrained")
    axes = figure.subplots()
    axes.plot(*([one[key] for one in dial.values()] for key in ("recall", "precision")), "o-", label="guided")
    for guide, one in dial.items():
        axes.annotate(guide, (one["recall"], one["precision"]), (5, 4), textcoords="offset points", size=8)
    for (arm, seeds), marker in zip(plain.items(), "xs", strict=True):
        points = ([one[key] for one in seeds] for key in ("recall", "precision"))
        axes.plot(*points, marker, label=f"no guide, {arm} loss")
    axes.set(xlabel="Recall, in points", ylabel="Precision, in points", xlim=(0, 75), ylim=(0, 50))
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False, loc="lower right")
    figure.savefig(path, dpi=100)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("--work", type=Path, required=True)
    parser.add_argument("--split", choices=["validation", "test"], default="validation")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument(
        "--plot", type=Path, help="a .png file for the dial, which is turned on the first seed"
    )
    flags = parser.parse_args()
    study, labels = Study(flags.data, flags.work, None), flags.data / "labels.csv"
    study.embed()
    runs = {
        arm: [Run(flags.data, flags.work, "whole reports", ARMS[arm], seed) for seed in range(flags.seeds)]
        for arm in ARMS
    }
    study.finish([run for own in runs.values() for run in own], "validation")
    results = {
        (arm, guide): [measure(run, flags.split, guide, labels) for run in runs[arm]] for arm, guide in ROWS
    }
    titles = list(results["default", "f1"][0])
    table = [["loss", "guide", *titles]]
    for (arm, guide), seeds in results.items():
        means = [f"{fmean(one[title] for one in seeds):.1f}" if title in seeds[0] else "" for title in titles]
        table.append([arm, guide or "none", *means])
    print(markdown(table))
    if flags.plot:
        dial = {guide: measure(runs["default"][0], flags.split, guide, labels) for guide in DIAL}
        plot(dial, {arm: results[arm, None] for arm in ARMS}, flags.plot)


if __name__ == "__main__":
    main()
