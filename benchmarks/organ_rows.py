"""Organ rows and their normal or abnormal flag, against model-labelled flags and Open-i's human codes.

    python benchmarks/organ_rows.py DATA [--show]

DATA holds abdominal_ct/reports.jsonl (ten MTSamples.com transcriptions) and openi/reports.csv.
A labelled organ with no row counts as wrong, and so does a row for an organ with no label.
"""

import argparse
import time
from pathlib import Path

from dloss_hf import ConceptVocabulary, split_report
from dloss_hf.files.tables import open_table

LABELS = Path(__file__).with_name("organ_rows_labels.csv")
UNSEEN = Path(__file__).with_name("organ_rows_unseen.txt")


def disagreements(reports: Path, labels: Path = LABELS) -> tuple[list[tuple], int]:
    """Each (id, organ, labelled flag, our flag, our text) that differs, and the number of pairs compared."""
    vocabulary = ConceptVocabulary.from_pretrained("abdominal-ct")
    truth = {(row.text("id"), row.text("organ")): row.text("abnormal") == "1" for row in open_table(labels)}
    ours = {
        (report.text("id"), row.organ): row
        for report in open_table(reports)
        for row in split_report(report.text("report"), vocabulary)
    }
    pairs = sorted(truth.keys() | ours.keys())
    compared = [
        (*pair, truth.get(pair), *((ours[pair].abnormal, ours[pair].text) if pair in ours else (None, "")))
        for pair in pairs
    ]
    return [entry for entry in compared if entry[2] != entry[3]], len(pairs)


def unseen_agreement(path: Path = UNSEEN) -> tuple[int, int]:
    """The flags that agree, and the number compared, on reports that the rules were not developed on."""
    vocabulary = ConceptVocabulary.from_pretrained("abdominal-ct")
    agreed = []
    for line in path.read_text().splitlines():
        if not line.startswith("#"):
            text, flags = line.replace("\\n", "\n").split(" => ")
            truth = {flag[1:]: flag[0] == "+" for flag in flags.split()}
            ours = {row.organ.split()[0]: row.abnormal for row in split_report(text, vocabulary)}
            agreed += [truth.get(organ) == ours.get(organ) for organ in truth | ours]
    return sum(agreed), len(agreed)


def openi_agreement(table: Path, split: str = "test") -> tuple[int, int]:
    """The same for whole reports: one has an abnormal row unless its human coders called it normal."""
    vocabulary = ConceptVocabulary.from_pretrained("chest-xray")
    agreed = []
    for row in open_table(table):
        if row.text("split") == split and row.text("findings") and row.text("MeSH") != "No Indexing":
            text = f"FINDINGS: {row.text('findings')}\n\nIMPRESSION: {row.text('impression')}"
            is_abnormal = any(found.abnormal for found in split_report(text, vocabulary))
            agreed.append(is_abnormal == (row.text("MeSH") != "normal"))
    return sum(agreed), len(agreed)


def reports_a_second(table: Path) -> float:
    vocabulary = ConceptVocabulary.from_pretrained("chest-xray")
    reports = [row.text("findings") for row in open_table(table) if row.text("findings")]
    start = time.process_time()
    for report in reports:
        split_report(report, vocabulary)
    return len(reports) / (time.process_time() - start)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("--show", action="store_true", help="print each disagreement with its text")
    arguments = parser.parse_args()
    openi = arguments.data / "openi" / "reports.csv"
    speed = reports_a_second(openi)  # first, before any sentence is remembered
    wrong, total = disagreements(arguments.data / "abdominal_ct" / "reports.jsonl")
    for name, (agreed, count) in {
        "MTSamples organ flags": (total - len(wrong), total),
        "unseen organ flags": unseen_agreement(),
        "Open-i test reports": openi_agreement(openi),
    }.items():
        print(f"{name}: {agreed} of {count} agree ({agreed / count:.1%})")
    if arguments.show:
        for entry in wrong:
            print(*entry, sep="\t")
    print(f"Open-i findings split a second: {speed:,.0f}")


if __name__ == "__main__":
    main()
