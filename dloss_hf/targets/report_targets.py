"""What one report teaches: its concepts on each side, and the spans of text that they apply to."""

from bisect import bisect_right
from collections.abc import Iterable
from dataclasses import dataclass, field

from dloss_hf.concepts.mention import NORMAL, PRESENT, UNCERTAIN, Mention
from dloss_hf.concepts.sentences import sentence_spans
from dloss_hf.concepts.vocabulary import ConceptVocabulary
from dloss_hf.targets.answers import Span
from dloss_hf.targets.distinctive import Concept
from dloss_hf.targets.row_columns import RowColumns, WeightedConcepts


@dataclass(frozen=True)
class ReportTargets:
    supported: WeightedConcepts = field(default_factory=dict)
    unsupported: WeightedConcepts = field(default_factory=dict)
    grounded: WeightedConcepts = field(default_factory=dict)
    clauses: dict[Concept, Span] = field(default_factory=dict)  # from a sentence's start to its finding's end
    only_within: dict[Concept, list[Span]] = field(default_factory=dict)  # for some unsupported concepts
    watched: WeightedConcepts = field(default_factory=dict)  # what the grounded findings are measured against

    @property
    def is_abnormal(self) -> bool:
        return any(name != NORMAL for _, name in self.supported)


def report_targets(
    text: str, columns: RowColumns, vocabulary: ConceptVocabulary, rules: str
) -> ReportTargets:
    """`rules` is the config's `target_rules`."""
    if columns.supported == {} and columns.unsupported == {}:
        return ReportTargets()
    organ, as_published = columns.organ, rules == "paper"
    mentions = [mention for mention in vocabulary.tag(text, organ) if organ in (None, mention.organ)]
    if not (mentions or columns.supported or columns.unsupported):
        return ReportTargets()
    # The paper's `normal` speaks of one organ, and would be both right and wrong in a whole report.
    has_normal = organ is not None or not as_published

    supported = columns.supported
    if supported is None:
        stated = _stated(mentions, has_normal, with_implied=as_published)
        supported = {concept: 1.0 for concept in stated if concept not in (columns.unsupported or ())}
    findings = {concept: weight for concept, weight in supported.items() if concept[1] != NORMAL}
    clauses, abnormal_sentences = _finding_spans(text, mentions, findings, vocabulary)

    organs = [organ] if organ else list(vocabulary.organs)
    unsupported = columns.unsupported
    if unsupported is None:
        spared = set(supported) if as_published else {*supported, *map(_concept, mentions)}
        unsupported = {
            (owner, name): 1.0
            for owner in organs
            for name in vocabulary.organs[owner]
            if _is_unsupported((owner, name), spared, findings, has_normal, as_published)
        }
    only_within = {}
    if organ is None and not as_published and findings:
        only_within = {c: abnormal_sentences.get(c[0], []) for c in unsupported if c[1] == NORMAL}

    is_in_doubt = columns.supported is None and any(mention.status == UNCERTAIN for mention in mentions)
    grounded = findings or ({} if is_in_doubt else supported)
    if columns.supported == {} and columns.unsupported and all(m.status != UNCERTAIN for m in mentions):
        # Labels that only rule findings out: without its normal studies, grounding learns that all are ill.
        grounded = {concept: 1.0 for concept in _stated(mentions, True, False) if concept[1] == NORMAL}
    in_scope = ((owner, name) for owner in organs for name in vocabulary.organs[owner] if name != NORMAL)
    watched = {concept: 1.0 for concept in in_scope if concept not in grounded}
    return ReportTargets(supported, unsupported, grounded, clauses, only_within, watched)


def _concept(mention: Mention) -> Concept:
    return mention.organ, mention.concept


def _stated(mentions: Iterable[Mention], has_normal: bool, with_implied: bool) -> list[Concept]:
    """The present findings or, where there is none, the organs that are called normal."""
    present = [_concept(m) for m in mentions if m.status == PRESENT and (with_implied or not m.implied)]
    findings = [concept for concept in present if concept[1] != NORMAL]
    return findings or (present if has_normal else [])


def _is_unsupported(
    concept: Concept, spared: set[Concept], findings: WeightedConcepts, has_normal: bool, as_published: bool
) -> bool:
    if concept[1] != NORMAL:
        return concept not in spared
    if as_published:
        return has_normal and concept not in spared
    return any(organ == concept[0] for organ, _ in findings)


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
