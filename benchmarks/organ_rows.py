"""Organ rows and their normal or abnormal flag, against model-labelled flags.

    python benchmarks/organ_rows.py DATA [--show]

DATA holds abdominal_ct/reports.jsonl (ten MTSamples.com transcriptions) and, for the speed, openi/reports.csv.
A labelled organ with no row counts as wrong, and so does a row for an organ with no label.
"""

import argparse
import time
from pathlib import Path

from dloss_hf import ConceptVocabulary, split_report
from dloss_hf.files.tables import open_table

LABELS = Path(__file__).with_name("organ_rows_labels.csv")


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
    wrong, total = disagreements(arguments.data / "abdominal_ct" / "reports.jsonl")
    print(f"organ flags: {total - len(wrong)} of {total} agree ({1 - len(wrong) / total:.1%})")
    if arguments.show:
        for entry in wrong:
            print(*entry, sep="\t")
    print(
        f"Open-i findings split a second: {reports_a_second(arguments.data / 'openi' / 'reports.csv'):,.0f}"
    )


if __name__ == "__main__":
    main()
