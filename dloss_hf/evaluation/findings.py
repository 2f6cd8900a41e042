"""Precision, recall and F1 of findings, with the controls that show what the image contributed.

The unit is one finding of one scan, for whole reports and for organ rows alike.
"""

from collections.abc import Iterable, Mapping, Sequence
from functools import cache
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse

from dloss_hf.concepts.mention import NORMAL
from dloss_hf.concepts.vocabulary import ConceptVocabulary
from dloss_hf.evaluation.predictions import GeneratedReport, RunReports
from dloss_hf.evaluation.statistics import MetricValues, Statistics, ratio
from dloss_hf.files.errors import DlossError, require
from dloss_hf.files.progress import progress_if_slow
from dloss_hf.files.table_cells import shown_cell
from dloss_hf.targets.row_columns import RowColumns, find_labels

Finding = tuple[str, str]  # (organ, concept)
LabelTable = Mapping[str, RowColumns]


class Stated(NamedTuple):
    finding: Finding
    start: int
    end: int


class FindingReader:
    """Tags each distinct text once. An organ row can state only the findings of its own organ."""

    def __init__(self, vocabulary: ConceptVocabulary, uncertain: str, only: Iterable[Finding] | None) -> None:
        require(uncertain in ("absent", "present"), "uncertain must be 'absent' or 'present'.")
        every = vocabulary.concepts()
        scored = set(every if only is None else only)
        self.findings = [finding for finding in every if finding in scored and finding[1] != NORMAL]
        require(self.findings, f"There is no finding to score in {vocabulary.name!r}, apart from {NORMAL!r}.")
        self.vocabulary, self.numbers = vocabulary, {finding: n for n, finding in enumerate(self.findings)}
        self._statuses = {"present", "uncertain"} if uncertain == "present" else {"present"}
        self.stated, self._find_organ = cache(self._stated), cache(vocabulary.find_organ)
        self.compares = cache(lambda text: bool(vocabulary.comparison_spans(text)))

    def organ(self, report: GeneratedReport) -> str:
        """As the vocabulary spells it; "" for a whole report."""
        try:
            return report.organ and self._find_organ(report.organ)
        except DlossError as error:
            raise DlossError(f"{report.where}: {error}") from error

    def _stated(self, text: str, organ: str) -> list[Stated]:
        """Those of the whole vocabulary. The ones that are scored are in `numbers`."""
        return [
            Stated((mention.organ, mention.concept), mention.start, mention.end)
            for mention in self.vocabulary.tag(text, organ or None)
            if mention.status in self._statuses and organ in ("", mention.organ) and mention.concept != NORMAL
        ]


class FindingScorer:
    """The truth of one test set: a label table if there is one, or else the tagged references."""

    def __init__(self, run: RunReports, reader: FindingReader, labels: LabelTable | None) -> None:
        self.reader, self.scan_index = reader, run.scan_index
        self.row_organs = [reader.organ(report) for report in run.reports]
        self._shape = (int(self.scan_index[-1]) + 1, len(reader.findings))
        self._organs = list(dict.fromkeys(organ for organ, _ in reader.findings))
        self._organ_of = np.array([self._organs.index(organ) for organ, _ in reader.findings])
        # [scans, organs]: whether the model was asked about that organ of that scan.
        self._asked = np.zeros((self._shape[0], len(self._organs)), dtype=bool)
        for number, organ in enumerate(self._organs):
            self._asked[self.scan_index[np.isin(self.row_organs, ["", organ])], number] = True
        # [scans]: False where the label table's row is blank. Such a scan counts in no finding score.
        self.has_truth = np.ones(self._shape[0], dtype=bool)
        # [scans, findings]
        self.truth = self._stated(run, "reference") if labels is None else self._labelled(run, labels)
        self._asked &= self.has_truth[:, None]
        self._truth_asked = self.truth & self._asked[:, self._organ_of]

    def statistics(self, run: RunReports) -> Statistics:
        stated = self._stated(run, "prediction") & self.has_truth[:, None]
        blocks = [stated & self.truth, stated, self.truth, self._truth_asked, self._asked]
        return Statistics(sparse.csr_matrix(np.hstack(blocks), dtype=float), self._score)

    def best_constant_f1(self) -> float:
        """The F1 of listing the same findings for every study, with the list chosen as well as it can be."""
        correct = self._truth_asked.sum(axis=0)
        stated = self._asked.sum(axis=0)[self._organ_of]
        order = np.argsort(-ratio(correct, stated), kind="stable")
        return float(ratio(2 * correct[order].cumsum(), stated[order].cumsum() + self.truth.sum()).max())

    def breakdown(self, statistics: Sequence[Statistics]) -> dict[str, list[dict[str, Any]]]:
        """Scores by concept and by organ, the commonest first. Several runs' counts are averaged."""
        counts = self._counts(np.mean([one.totals() for one in statistics], axis=0))
        concepts = [
            {"organ": organ, "concept": concept, **_summary(counts[:, number])}
            for number, (organ, concept) in enumerate(self.reader.findings)
        ]
        organs = [
            {"organ": organ, **_summary(counts[:, self._organ_of == number].sum(axis=1))}
            for number, organ in enumerate(self._organs)
        ]
        return {"per_concept": _commonest_first(concepts), "per_organ": _commonest_first(organs)}

    def _counts(self, totals: np.ndarray) -> np.ndarray:
        """[4, ..., findings], as `label_rates` takes them."""
        correct, stated, true, true_asked, asked = np.split(totals, self._shape[1] * np.arange(1, 5), axis=-1)
        # Shuffling an organ's texts over the studies that have the organ keeps `stated` and `true`, and
        # makes this many correct on average. So the mean F1 over all shuffles needs no random draw.
        return np.array([correct, stated, true, ratio(stated * true_asked, asked[..., self._organ_of])])

    def _score(self, totals: np.ndarray) -> MetricValues:
        counts = self._counts(totals)
        micro, each, occurs = label_rates(counts.sum(axis=-1)), label_rates(counts), counts[2] > 0
        return {f"finding_{name}": value for name, value in micro.items()} | {
            f"finding_macro_{name}": ratio((each[name] * occurs).sum(axis=-1), occurs.sum(axis=-1))
            for name in ("f1", "precision", "recall")
        }

    def mentioned(self, run: RunReports, field: str) -> set[tuple[int, Finding]]:
        """(scan, finding) for all that the "prediction" or the "reference" states, scored or not."""
        shown, read = progress_if_slow(run.reports, "Findings"), self.reader.stated
        rows = zip(shown, self.row_organs, self.scan_index.tolist(), strict=True)
        return {(scan, one.finding) for row, organ, scan in rows for one in read(getattr(row, field), organ)}

    def _stated(self, run: RunReports, field: str) -> np.ndarray:
        stated = np.zeros(self._shape, dtype=bool)
        for scan, finding in self.mentioned(run, field):
            if finding in self.reader.numbers:
                stated[scan, self.reader.numbers[finding]] = True
        return stated

    def _labelled(self, run: RunReports, labels: LabelTable) -> np.ndarray:
        truth = np.zeros(self._shape, dtype=bool)
        studies = run.study_names()
        for report, scan in zip(run.reports, self.scan_index.tolist(), strict=True):
            found = find_labels(labels, report.id, studies[scan])
            if found is None:
                raise DlossError(
                    f"{report.where}: id {shown_cell(report.id)} is not in the label table. "
                    "Add it there, or check that both files use the same kind of id."
                )
            self.has_truth[scan] = bool(found.supported or found.unsupported)
            truth[scan] = [finding in (found.supported or ()) for finding in self.reader.findings]
        return truth


def label_rates(counts: np.ndarray) -> MetricValues:
    """`counts` is [4, ...]: how many are correct, stated, true, and correct on shuffled scans."""
    correct, stated, true, chance = counts
    return {
        "f1_earned": ratio(2 * (correct - chance), stated + true),
        "f1": ratio(2 * correct, stated + true),
        "f1_shuffled": ratio(2 * chance, stated + true),
        "precision": ratio(correct, stated),
        "recall": ratio(correct, true),
    }


def _commonest_first(rows: list[dict[str, Any]]) -> list[dict[str, Any]]:
    return sorted((row for row in rows if row["support"] or row["stated"]), key=lambda row: -row["support"])


def _summary(counts: np.ndarray) -> dict[str, Any]:
    rates = {name: float(value) for name, value in label_rates(counts).items()}
    stated = float(counts[1])
    return {"support": int(counts[2]), "stated": int(stated) if stated.is_integer() else stated, **rates}
