"""What one report teaches: its concepts on each side, and the spans of text that they apply to."""

import re
from bisect import bisect_right
from collections.abc import Iterable
from dataclasses import dataclass, field

from dloss_hf.concepts.mention import ABSENT, NORMAL, PRESENT, UNCERTAIN, Mention
from dloss_hf.concepts.sentences import sentence_spans
from dloss_hf.concepts.vocabulary import ConceptVocabulary
from dloss_hf.targets.answers import Span
from dloss_hf.targets.distinctive import Concept
from dloss_hf.targets.questions import answers_a_question
from dloss_hf.targets.row_columns import RowColumns, WeightedConcepts

_SENTENCE_END = re.compile(r"\D[.!\N{IDEOGRAPHIC FULL STOP}]\s*$")


@dataclass(frozen=True)
class ReportTargets:
    supported: WeightedConcepts = field(default_factory=dict)
    unsupported: WeightedConcepts = field(default_factory=dict)
    grounded: WeightedConcepts = field(default_factory=dict)
    clauses: dict[Concept, Span] = field(default_factory=dict)  # from a sentence's start to its finding's end
    only_within: dict[Concept, list[Span]] = field(default_factory=dict)  # for some unsupported concepts
    unstated: tuple[Concept, ...] = ()  # the findings in its scope that it neither states nor suspects
    comparisons: tuple[Span, ...] = ()  # wording such as "stable", which one image cannot show

    @property
    def is_abnormal(self) -> bool:
        return any(name != NORMAL for _, name in self.supported)


def report_targets(
    text: str,
    columns: RowColumns,
    vocabulary: ConceptVocabulary,
    rules: str,
    is_cut: bool = False,
    prompt: str = "",
) -> ReportTargets:
    """`rules` is the config's `target_rules`. A report that `is_cut` may have gone on to say anything.

    The `prompt` before it only helps to tell whether the text is a report, or the answer to a question.
    """
    if columns.supported == {} and columns.unsupported == {}:
        return ReportTargets()
    organ, as_published = columns.organ, rules == "paper"
    text = whole_sentences(text, vocabulary) if is_cut else text
    is_misread = columns.supported is None and vocabulary.language_warning([text])
    mentions = [] if is_misread else [m for m in vocabulary.tag(text, organ) if organ in (None, m.organ)]
    # An organ's flag says whether it is normal, even in words that the vocabulary lacks.
    abnormal = columns.abnormal if NORMAL in vocabulary.organs.get(organ or "", ()) else None
    if not (mentions or columns.supported or columns.unsupported or (as_published and abnormal is not None)):
        return ReportTargets()
    doubted = {_concept(m) for m in mentions if m.status == UNCERTAIN}

    supported = columns.supported
    if supported is None:
        stated = _stated_findings(mentions, with_implied=as_published)
        # The paper's `normal` speaks of one organ, and would be both right and wrong in a whole report.
        if not (stated or is_cut or abnormal or (as_published and organ is None)):
            stated = [(organ, NORMAL)] if organ and abnormal is False else _called_normal(mentions)
        supported = {concept: 1.0 for concept in stated if concept not in (columns.unsupported or ())}
    findings = {concept: weight for concept, weight in supported.items() if concept[1] != NORMAL}
    clauses, abnormal_sentences = _finding_spans(text, mentions, findings, vocabulary)

    is_report = columns.is_report
    if is_report is None:
        is_report = columns.supported is not None or not answers_a_question(text, prompt, vocabulary, organ)
    scope = vocabulary.concepts()
    named = {*map(_concept, mentions), *(columns.unsupported or ())}
    scope = [c for c in scope if organ in (None, c[0]) and (is_report or c in named)]
    unsupported = columns.unsupported
    if unsupported is None:
        spared = set(supported) if as_published else {*supported, *map(_concept, mentions)}
        ill = {organ} if abnormal else {owner for owner, _ in findings if organ or not as_published}
        denied = (c for c in scope if (c[0] in ill if c[1] == NORMAL else c not in spared))
        unsupported = {c: 1.0 for c in denied if c not in supported and not is_cut}
    only_within = {}
    if organ is None and not as_published and findings:
        only_within = {c: abnormal_sentences.get(c[0], []) for c in unsupported if c[1] == NORMAL}

    grounded = findings or ({} if doubted and columns.supported is None else supported)
    if columns.supported == {} and columns.unsupported and not (doubted or is_cut or abnormal):
        # Labels that only rule findings out: without its normal studies, grounding learns that all are ill.
        grounded = {} if _stated_findings(mentions, False) else dict.fromkeys(_called_normal(mentions), 1.0)
    mentioned = {_concept(m) for m in mentions if m.status != ABSENT} - set(columns.unsupported or ())
    unstated = tuple(c for c in scope if c[1] != NORMAL and c not in findings and c not in mentioned)
    comparisons = tuple(vocabulary.comparison_spans(text)) if clauses else ()
    return ReportTargets(supported, unsupported, grounded, clauses, only_within, unstated, comparisons)


def whole_sentences(text: str, vocabulary: ConceptVocabulary) -> str:
    """`text` without a last sentence that may go on, as after "is", "Dr." or the "1." of "1.5 cm"."""
    if _SENTENCE_END.search(text) and sentence_spans(f"{text} The", vocabulary.rules)[-1][0] >= len(text):
        return text
    sentences = sentence_spans(text, vocabulary.rules)
    return text[: sentences[-1][0]] if sentences else text


def _concept(mention: Mention) -> Concept:
    return mention.organ, mention.concept


def _stated_findings(mentions: Iterable[Mention], with_implied: bool) -> list[Concept]:
    present = (m for m in mentions if m.status == PRESENT and (with_implied or not m.implied))
    return [_concept(mention) for mention in present if mention.concept != NORMAL]


def _called_normal(mentions: Iterable[Mention]) -> list[Concept]:
    return [_concept(m) for m in mentions if m.status == PRESENT and m.concept == NORMAL]


def _finding_spans(
    text: str, mentions: Iterable[Mention], findings: WeightedConcepts, vocabulary: ConceptVocabulary
) -> tuple[dict[Concept, Span], dict[str, list[Span]]]:
    """Each finding's first clause, and each organ's sentences that state a finding."""
    stating = [m for m in mentions if m.status == PRESENT and _concept(m) in findings]
    sentences = sentence_spans(text, vocabulary.rules) if stating else []
    starts = [start for start, _ in sentences]
    clauses: dict[Concept, Span] = {}
    abnormal: dict[str, list[Span]] = {}
    for mention in stating:
        start, end = sentences[max(bisect_right(starts, mention.start) - 1, 0)]
        abnormal.setdefault(mention.organ, []).append((start, max(end, mention.end)))
        if not mention.implied:
            clauses.setdefault(_concept(mention), (start, mention.end))
    return clauses, abnormal
