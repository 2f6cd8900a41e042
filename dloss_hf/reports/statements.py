"""What one sentence says about each organ that it names."""

from typing import NamedTuple

from dloss_hf.concepts.mention import Mention
from dloss_hf.concepts.vocabulary import ConceptVocabulary
from dloss_hf.reports.abnormality import Evidence
from dloss_hf.reports.clauses import Clause, clause_text, split_clauses
from dloss_hf.reports.organ_lists import without_other_organs
from dloss_hf.reports.parsed_sentence import ParsedSentence

Concepts = tuple[tuple[str, str], ...]  # concept, status
_LONGEST_LIST = 1000  # characters; each organ of a list reads its sentence again


class Statement(NamedTuple):
    organ: str
    text: str
    abnormal: bool
    concepts: Concepts


class SentenceFacts(NamedTuple):
    statements: tuple[Statement, ...]
    # The rest says whether a sentence with no organ of its own goes on about the last one.
    names_other: bool
    names_region: bool
    refers_back: bool
    opens_with_organ: bool
    usual_organs: list[str]  # "diverticula" are the colon's unless the report says otherwise


def read_sentence(text: str, vocabulary: ConceptVocabulary, about: str | None = None) -> SentenceFacts:
    """With `about`, the whole sentence is one statement about that organ."""
    parsed = ParsedSentence(text, vocabulary, about)
    evidence = Evidence(parsed)
    if about:
        mentions = [match.value for match in parsed.mentions if match.value.organ == about]
        abnormal = bool(evidence.words) or any(map(evidence.counts, mentions))
        statements = [Statement(about, text, abnormal, _concepts(mentions))]
    else:
        statements = [
            _statement(organ, clause, parsed, evidence, vocabulary)
            for clause in split_clauses(parsed, evidence)
            for organ in clause.organs
        ]
    opening = parsed.words[: parsed.sites[0].first] if parsed.sites else None
    return SentenceFacts(
        tuple(statements),
        names_other=bool(parsed.others) or len(parsed.named_words) > 0,
        names_region=bool(parsed.wording.regions.find(parsed.words)),
        refers_back=not parsed.wording.back_references.isdisjoint(parsed.words),
        opens_with_organ=opening is not None and parsed.rules.filler_words.issuperset(opening),
        usual_organs=sorted(vocabulary.organs.keys() & map(parsed.wording.usual_organs.get, parsed.words)),
    )


def _statement(
    organ: str, clause: Clause, parsed: ParsedSentence, evidence: Evidence, vocabulary: ConceptVocabulary
) -> Statement:
    mentions = [mention for mention in clause.mentions if mention.organ == organ]
    # Where another organ has a listed finding, unlisted words most likely describe that one.
    listed = {mention.organ for mention in clause.mentions if evidence.counts(mention)}
    abnormal = organ in listed or (clause.has_unlisted_finding and organ in clause.named and not listed)
    concepts = _concepts(mentions)
    whole = text = clause_text(parsed, clause)
    if len(clause.sites) + clause.names_other > 1 and len(whole) < _LONGEST_LIST:
        text = without_other_organs(
            parsed if whole == parsed.text else ParsedSentence(whole, vocabulary), organ
        )
        retagged = (mention for mention in vocabulary.tag(text, organ) if mention.organ == organ)
        if text != whole and not set(concepts) <= set(_concepts(list(retagged))):
            text = whole
    return Statement(organ, text, abnormal, concepts)


def _concepts(mentions: list[Mention]) -> Concepts:
    return tuple(dict.fromkeys((mention.concept, mention.status) for mention in mentions))
