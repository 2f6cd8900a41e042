"""How often `compare` calls two equal recipes different, for each way of giving it their runs.

A run sees each finding with a probability drawn for that run, and otherwise guesses. Both sides draw alike,
so every "better" or "worse" is false, and 5% of them are allowed.
"""

import argparse

import numpy as np

from dloss_hf import ConceptVocabulary, compare_reports

FINDINGS = np.array(["Cardiomegaly.", "A nodule.", "Pleural effusion.", "Pneumothorax."])
LAYOUTS = ["abc def", "a bcd", "aaa bcd", "aaaaaaaaa bcdefghij", "aab cde", "ab cdefg"]


def report(present: np.ndarray) -> str:
    return " ".join(FINDINGS[present]) or "Clear."


def run(truth: np.ndarray, rng: np.random.Generator) -> list[dict[str, object]]:
    """`truth` is [studies, findings]."""
    said = np.where(rng.random(truth.shape) < rng.normal(0.5, 0.12), truth, rng.random(truth.shape) < 0.3)
    return [
        {"id": n, "prediction": report(said[n]), "reference": report(true)} for n, true in enumerate(truth)
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("layouts", nargs="*", default=LAYOUTS, help="the two sides; a letter is one run")
    parser.add_argument("--trials", type=int, default=400)
    parser.add_argument("--studies", type=int, default=200)
    flags = parser.parse_args()
    settings = {"concepts": ConceptVocabulary.from_pretrained("chest-xray"), "metrics": "none"}
    for layout in flags.layouts:
        rng, false = np.random.default_rng(0), 0
        for _ in range(flags.trials):
            truth = rng.random((flags.studies, len(FINDINGS))) < 0.3
            runs = {name: run(truth, rng) for name in dict.fromkeys(layout.replace(" ", ""))}
            sides = ([runs[name] for name in side] for side in layout.split())
            false += compare_reports(*sides, resamples=500, **settings)["verdict"]["outcome"] != "unclear"
        print(f"{layout}: {false} of {flags.trials}, {false / flags.trials:.1%}", flush=True)


if __name__ == "__main__":
    main()
