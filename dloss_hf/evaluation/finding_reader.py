"""Which findings a row states, and where in its text."""

from collections.abc import Iterable
from functools import cache
from typing import NamedTuple

from dloss_hf.concepts.mention import NORMAL
from dloss_hf.concepts.vocabulary import ConceptVocabulary
from dloss_hf.evaluation.predictions import RunReports
from dloss_hf.files.errors import DlossError

Finding = tuple[str, str]  # (organ, concept)


class Stated(NamedTuple):
    finding: int  # an index into `FindingReader.findings`
    start: int
    end: int


class FindingReader:
    """Tags each distinct text once. An organ row can state only the findings of its own organ."""

    def __init__(
        self, vocabulary: ConceptVocabulary, uncertain: str = "absent", only: Iterable[Finding] | None = None
    ) -> None:
        if uncertain not in ("absent", "present"):
            raise DlossError(f"uncertain must be 'absent' or 'present', not {uncertain!r}.")
        self.vocabulary = vocabulary
        every = [(organ, concept) for organ, concepts in vocabulary.organs.items() for concept in concepts]
        scored = set(every if only is None else only)
        self.findings = [finding for finding in every if finding in scored and finding[1] != NORMAL]
        if not self.findings:
            raise DlossError(f"There is no finding to score in {vocabulary.name!r}, apart from {NORMAL!r}.")
        self._numbers = {finding: number for number, finding in enumerate(self.findings)}
        self._statuses = {"present", "uncertain"} if uncertain == "present" else {"present"}
        self.mentions = cache(self._mentions)
        self.compares = cache(lambda text: bool(vocabulary.comparison_spans(text)))

    def organs(self, run: RunReports) -> list[str]:
        """Each row's organ as the vocabulary spells it; "" for a whole report."""
        spellings = {"": ""}
        for report in run.reports:
            if report.organ not in spellings:
                try:
                    spellings[report.organ] = self.vocabulary.find_organ(report.organ)
                except DlossError as error:
                    raise DlossError(f"{report.where}: {error}") from error
        return [spellings[report.organ] for report in run.reports]

    def stated(self, text: str, organ: str) -> list[Stated]:
        """The mentions of the findings that are scored."""
        return [
            Stated(self._numbers[finding], start, end)
            for finding, start, end in self.mentions(text, organ)
            if finding in self._numbers
        ]

    def _mentions(self, text: str, organ: str) -> list[tuple[Finding, int, int]]:
        return [
            ((mention.organ, mention.concept), mention.start, mention.end)
            for mention in self.vocabulary.tag(text, organ or None)
            if mention.status in self._statuses and organ in ("", mention.organ) and mention.concept != NORMAL
        ]
