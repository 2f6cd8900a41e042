"""The tagger's accuracy on NegEx, Open-i and CT-RATE, and its speed.

    python benchmarks/tagger.py DATA

DATA holds negex/sentences.tsv, openi/reports.csv, openi/labels.csv and chest_ct/reports.csv
(see docs/tagger.md).
"""

import argparse
import csv
import json
import statistics
import time
from collections import Counter
from pathlib import Path

from dloss_hf import ConceptVocabulary
from dloss_hf.reports.agreement import scores

# CT-RATE's labellers count small nodes too, and the vocabulary only enlarged ones. "micro" leaves it out.
APART = "Lymphadenopathy"
# Each is repeated to make one report, as a looping language model would write it.
DEGENERATE_TEXTS = {
    "no_punctuation": "no effusion the heart is enlarged possible edema ",
    "triggers": "no not without possible resolved versus ",
    "one_list": "effusion, heart and lungs, enlarged or ",
    "labels": "edema: no ",
    "lines": "Heart\n- no edema\n",
    "sites": "plaque in the aorta, in the heart and ",
    "attributes": "no" + " node with" * 100_000,
    "markup": "<b>no</b>&nbsp;edema<br>",
    "one_word": "a",
    "full_stops": ". ",
    "white_space": " \n",
}


def read_rows(path: Path, **dialect: object) -> list[dict[str, str]]:
    with path.open(encoding="utf-8", newline="") as stream:
        return list(csv.DictReader(stream, **dialect))


def is_negated(phrase: str, sentence: str) -> bool:
    """Whether the phrase is absent. Where it occurs twice, the test kit puts the one it means in capitals."""
    mentions = ConceptVocabulary({"x": {"c": [phrase]}}).tag(sentence)
    marked = [mention for mention in mentions if sentence[mention.start : mention.end].isupper()]
    return any(mention.status == "absent" for mention in marked or mentions)


def negation_scores(data: Path) -> dict[str, dict[str, float]]:
    """F1 of "Negated". The rules were developed on reports 1, 5, 9, ... alone."""
    parts: dict[str, Counter[tuple[bool, bool]]] = {"development": Counter(), "held_out": Counter()}
    for row in read_rows(data / "negex" / "sentences.tsv", delimiter="\t"):
        part = "held_out" if int(row["Report No."]) % 4 != 1 else "development"
        parts[part][row["Negation"] == "Negated", is_negated(row["Concept"], row["Sentence"])] += 1
    parts["all"] = parts["development"] + parts["held_out"]
    return {part: scores(outcomes) for part, outcomes in parts.items()}


def openi_reports(data: Path, split: str | None = None) -> dict[str, str]:
    rows = read_rows(data / "openi" / "reports.csv")
    return {
        row["uid"]: f"{row['findings']} {row['impression']}" for row in rows if split in (None, row["split"])
    }


def label_scores(name: str, reports: list[tuple[str, dict[str, str]]]) -> dict[str, dict[str, float]]:
    """F1 of the present mentions against each report's labels, for each finding and pooled ("micro")."""
    vocabulary = ConceptVocabulary.from_pretrained(name)
    concepts = {column: vocabulary.find_concept(column) for column in reports[0][1]}
    outcomes: dict[str, Counter[tuple[bool, bool]]] = {column: Counter() for column in concepts}
    for text, labels in reports:
        present = {
            (found.organ, found.concept) for found in vocabulary.tag(text) if found.status == "present"
        }
        for column, concept in concepts.items():
            outcomes[column][labels[column] == "1", concept in present] += 1
    pooled = sum((counts for column, counts in outcomes.items() if column != APART), Counter())
    return {column: scores(counts) for column, counts in {"micro": pooled, **outcomes}.items()}


def openi_scores(data: Path, split: str) -> dict[str, dict[str, float]]:
    labels = {row.pop("uid"): row for row in read_rows(data / "openi" / "labels.csv")}
    return label_scores(
        "chest-xray", [(text, labels[uid]) for uid, text in openi_reports(data, split).items()]
    )


def ct_rate_scores(data: Path, split: str) -> dict[str, dict[str, float]]:
    """Every fourth report is the test split. The rules were developed on the others."""
    rows = read_rows(data / "chest_ct" / "reports.csv")
    rows = [row for at, row in enumerate(rows) if (at % 4 == 3) == (split == "test")]
    return label_scores("chest-ct", [(row["report_text"], dict(list(row.items())[2:])) for row in rows])


def speed(data: Path, repeats: int = 5) -> dict[str, object]:
    """Medians in CPU time. Linear time shows as a steady cost per character."""
    vocabulary = ConceptVocabulary.from_pretrained("chest-xray")
    reports = list(openi_reports(data).values())

    def seconds(texts: list[str]) -> float:
        times = []
        for _ in range(repeats):
            start = time.process_time()
            for text in texts:
                vocabulary.tag(text)
            times.append(time.process_time() - start)
        return statistics.median(times)

    def microseconds_per_character(unit: str) -> dict[int, float]:
        text = unit * (1 + 500_000 // len(unit))
        return {size: round(1e6 * seconds([text[:size]]) / size, 2) for size in (5_000, 50_000, 500_000)}

    joined = " ".join(reports)
    return {
        "reports_per_second": {
            count: round(count / seconds(reports[:count])) for count in (300, len(reports))
        },
        "microseconds_per_character": {
            "one_report": microseconds_per_character(joined),
            "one_sentence": microseconds_per_character(joined.replace(".", ",").replace(":", " ")),
            **{name: microseconds_per_character(unit) for name, unit in DEGENERATE_TEXTS.items()},
        },
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("--split", default="test", choices=["train", "validation", "test"])
    parser.add_argument("--only", choices=["negation", "openi", "ct_rate", "speed"])
    args = parser.parse_args()
    parts = {
        "negation": lambda: negation_scores(args.data),
        "openi": lambda: openi_scores(args.data, args.split),
        "ct_rate": lambda: ct_rate_scores(args.data, args.split),
        "speed": lambda: speed(args.data),
    }
    print(json.dumps({name: run() for name, run in parts.items() if args.only in (None, name)}, indent=2))


if __name__ == "__main__":
    main()
