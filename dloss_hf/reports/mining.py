"""Frequent finding phrases that a vocabulary lacks, organ by organ."""

from collections import Counter
from collections.abc import Iterable, Iterator
from difflib import SequenceMatcher
from functools import lru_cache
from itertools import groupby, takewhile
from operator import eq

from dloss_hf.concepts.mention import ABSENT, NORMAL
from dloss_hf.concepts.vocabulary import ConceptVocabulary
from dloss_hf.concepts.words import Match, Words
from dloss_hf.reports.organ_rows import split_report
from dloss_hf.reports.parsed_sentence import ParsedSentence
from dloss_hf.reports.sections import current_sentences

UNPLACED = "unplaced"  # stands in as the organ of findings in sentences that name none
_LONGEST_PHRASE = 3
_SHORTEST_WORD = 3
# A phrase adds nothing where a longer one holds this share of its reports.
_MOSTLY = 0.8
_SHORTEST_STEM = 6
_ALIKE = 0.9

Phrases = dict[str, dict[str, int]]  # organ, phrase, the reports that state it
Proposals = dict[str, dict[str, list[str]]]  # organ, concept, new phrases


def mine_phrases(
    reports: Iterable[str], vocabulary: ConceptVocabulary, *, min_reports: int = 3, top: int = 30
) -> Phrases:
    """Each organ's `top` commonest unlisted phrases, among those that `min_reports` state and do not deny."""
    counts: dict[str, Counter[Words]] = {organ: Counter() for organ in (*vocabulary.organs, UNPLACED)}
    spellings: dict[Words, Counter[str]] = {}

    @lru_cache(maxsize=20_000)
    def candidates(sentence: str, organ: str) -> list[tuple[Words, str]]:
        parsed = ParsedSentence(sentence, vocabulary, organ if organ in vocabulary.organs else None)
        is_placed = organ == UNPLACED and (parsed.sites or parsed.mentions)
        return [] if is_placed else list(_candidates(parsed))

    for report in reports:
        found: dict[tuple[str, Words], str] = {}
        for organ, sentence in _sentences_to_search(report, vocabulary):
            found.update({(organ, words): spelling for words, spelling in candidates(sentence, organ)})
        for (organ, words), spelling in found.items():
            counts[organ][words] += 1
            spellings.setdefault(words, Counter())[spelling] += 1

    phrases: Phrases = {}
    placed: set[Words] = set()
    for organ, counted in counts.items():
        best = [
            words for words in _frequent(counted, min_reports) if organ != UNPLACED or words not in placed
        ]
        placed.update(best)
        if best:
            phrases[organ] = {spellings[words].most_common(1)[0][0]: counted[words] for words in best[:top]}
    return phrases


def group_by_spelling(phrases: Phrases, vocabulary: ConceptVocabulary) -> Proposals:
    """A phrase joins the concept that has one spelt much like it, or else starts its own."""
    proposals: Proposals = {}
    for organ, counted in phrases.items():
        concepts = vocabulary.organs.get(organ, {})
        known = {phrase.lower(): name for name in concepts if name != NORMAL for phrase in concepts[name]}
        for phrase in counted:
            known[phrase] = next((known[other] for other in known if _are_alike(phrase, other)), phrase)
            proposals.setdefault(organ, {}).setdefault(known[phrase], []).append(phrase)
    return proposals


def _sentences_to_search(report: str, vocabulary: ConceptVocabulary) -> Iterator[tuple[str, str]]:
    placed = set()
    for row in split_report(report, vocabulary):
        for sentence in current_sentences(row.text, vocabulary):
            placed.add(sentence.text.rstrip("."))
            if row.abnormal and sentence.text:
                yield row.organ, sentence.text
    for sentence in current_sentences(report, vocabulary):
        if sentence.text and sentence.text.rstrip(".") not in placed:
            yield UNPLACED, sentence.text


def _candidates(parsed: ParsedSentence) -> Iterator[tuple[Words, str]]:
    """The ends of each run of words that nothing known accounts for, with their spelling."""
    words, rules, wording = parsed.words, parsed.rules, parsed.wording
    segments = parsed.scopes.segments
    known = [trigger for segment in segments for trigger in segment.triggers]
    known += [*wording.regions.find(words), *wording.limitations.find(words), *wording.landmarks.find(words)]
    known += wording.no_phrases.find(words)
    taken = parsed.named_words.union(*(range(match.first, match.last) for match in known))
    for segment in segments:
        # Beside a known finding, other words mostly say where it is or what it is like.
        if not parsed.finding_words.isdisjoint(range(segment.first, segment.last)):
            taken.update(range(segment.first, segment.last))
    taken.update(match.last - 1 for match in parsed.mentions)

    def is_open(at: int) -> bool:
        word = words[at]
        is_plain = word in wording.neutral or word in wording.normal or word in wording.descriptions
        is_plain |= word.endswith("ly") and not word.endswith("aly")  # an adverb, unlike "hepatomegaly"
        if at in taken or is_plain or not word.isalpha() or len(word) < _SHORTEST_WORD:
            return False
        return parsed.scopes.status(Match(at, at + 1, None)) != ABSENT

    for is_run, run in groupby(range(len(words)), is_open):
        places = list(run)
        last = places[-1] + 1
        if is_run and (words[last - 1],) not in rules.structures_named:
            for first in places[-_LONGEST_PHRASE:]:
                if last - first > 1 or words[first] not in wording.vague:
                    yield tuple(words[first:last]), parsed.text[slice(*parsed.span(first, last))].lower()


def _frequent(counted: Counter[Words], min_reports: int) -> list[Words]:
    frequent = {words: count for words, count in counted.most_common() if count >= min_reports}
    inside_longer = {
        words[1:]
        for words, count in frequent.items()
        if count >= _MOSTLY * frequent.get(words[1:], float("inf"))
    }
    return [words for words in frequent if words not in inside_longer]


def _are_alike(phrase: str, other: str) -> bool:
    """As "atelectatic" is to "atelectasis", but not "hypodense" to "hyperdense"."""
    words, others = phrase.split(), other.split()
    return len(words) == len(others) and all(map(_share_a_stem, words, others))


def _share_a_stem(word: str, other: str) -> bool:
    stem = sum(takewhile(bool, map(eq, word, other)))
    if word == other or stem >= max(_SHORTEST_STEM, 0.75 * max(len(word), len(other))):
        return True
    return stem >= 4 and SequenceMatcher(None, word, other).ratio() >= _ALIKE
