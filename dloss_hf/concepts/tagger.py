"""Finds a vocabulary's concepts in a report, sentence by sentence."""

import re
from bisect import bisect_left
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise

from dloss_hf.concepts.headings import HISTORY, Heading, find_headings
from dloss_hf.concepts.lexicon import Concept, Entry, Lexicon
from dloss_hf.concepts.mention import ABSENT, PRESENT, UNCERTAIN, Mention
from dloss_hf.concepts.scope import Scopes
from dloss_hf.concepts.sentences import sentence_cuts
from dloss_hf.concepts.subjects import Subject, Subjects
from dloss_hf.concepts.words import TOKEN, Match

_BLANK_LINE = re.compile(r"\n[ \t\r]*\n")
_MAX_SPAN_WORDS = 14

Found = tuple[Concept, int, int, str]  # first word, the word after the last, status


@dataclass(slots=True)
class Context:
    """What earlier sentences leave for the next one."""

    default: tuple[str, ...]  # the organ that the caller says the text is about
    heading: tuple[str, ...] | None = None  # the organs of the heading in force; () for another structure
    recent: tuple[str, ...] | None = None  # the organs last spoken of
    in_history: bool = False


def tag_text(text: str, lexicon: Lexicon, organ: str | None = None) -> list[Mention]:
    rules = lexicon.rules
    tokens = list(TOKEN.finditer(text))
    words = [rules.fold(token.group()) for token in tokens]
    starts = [token.start() for token in tokens]
    headings = find_headings(text, rules)
    cuts = sorted({bisect_left(starts, cut) for cut in sentence_cuts(text, rules, headings)})
    if lexicon.has_punctuated_phrase:
        cuts = _outside_phrases(cuts, words, lexicon)

    context = Context((organ,) if organ else ())
    waiting = headings[::-1]
    heading_end = 0
    mentions = []
    for first, last in pairwise(cuts):
        previous_end = tokens[first - 1].end() if first else 0
        if previous_end > heading_end and _BLANK_LINE.search(text, previous_end, starts[first]):
            context = Context(context.default)
        while waiting and waiting[-1].start <= starts[last - 1]:
            heading_end = waiting[-1].end
            _enter(waiting.pop(), context, lexicon)
        for (owner, concept), begin, end, status in _tag_sentence(words[first:last], lexicon, context):
            if context.in_history and status == PRESENT:
                status = UNCERTAIN
            mentions.append(
                Mention(owner, concept, starts[first + begin], tokens[first + end - 1].end(), status)
            )
    return sorted(mentions, key=lambda mention: (mention.start, mention.end))


def find_organs(text: str, lexicon: Lexicon) -> list[tuple[str, int, int]]:
    tokens = list(TOKEN.finditer(text))
    sites = lexicon.sites.find([lexicon.rules.fold(token.group()) for token in tokens])
    return [
        (organ, tokens[site.first].start(), tokens[site.last - 1].end())
        for site in sites
        for organ in _organs([site], lexicon)
    ]


def _organs(sites: Sequence[Match], lexicon: Lexicon) -> tuple[str, ...]:
    owners = lexicon.organs_of
    return tuple(
        dict.fromkeys(organ for site in sites for name in site.value for organ in owners.get(name, ()))
    )


def _outside_phrases(cuts: list[int], words: list[str], lexicon: Lexicon) -> list[int]:
    """The full stop of "C. difficile" ends no sentence if the vocabulary holds that phrase."""
    inside = {
        at
        for match in lexicon.phrases.find(words)
        if not all(map(str.isalnum, words[match.first : match.last]))
        for at in range(match.first + 1, match.last)
    }
    return [cut for cut in cuts if cut not in inside]


def _enter(heading: Heading, context: Context, lexicon: Lexicon) -> None:
    sites = [] if heading.section else lexicon.sites.find(lexicon.rules.words(heading.name))
    if heading.section or sites:
        context.in_history = heading.section == HISTORY
    context.heading = _organs(sites, lexicon) if sites else None
    context.recent = None


def _tag_sentence(words: list[str], lexicon: Lexicon, context: Context) -> list[Found]:
    phrases = lexicon.phrases.find(words, overlapping=True)
    qualities = lexicon.qualities.find(words)
    normal = lexicon.normal_wording.find(words)
    if not (phrases or qualities or normal):
        if sites := lexicon.sites.find(words):
            context.recent = _organs(sites, lexicon)
        return []

    scopes = Scopes(words, phrases, lexicon.rules)
    marks = {match.first for matches in (phrases, qualities, normal) for match in matches}
    subjects = Subjects(words, scopes.segments, marks, lexicon)
    phrase_at = {at: match for match in phrases for at in range(match.first, match.last)}
    implied = [match for match in phrases if match.value.needs_no_owner]
    if implied and not subjects.all:
        context.recent = tuple(dict.fromkeys(match.value.alone[0][0] for match in implied))

    found: list[Found] = []
    for match in phrases:
        status = scopes.status(match.first, match.last)
        found += [
            (concept, match.first, match.last, status) for concept in _meanings(match, subjects, context)
        ]
    for match in qualities:
        found += _parted_findings(match, phrase_at, subjects, scopes, context)
    for match in normal:
        if match.first not in phrase_at and match.last - 1 not in phrase_at:
            found += _normal_findings(match, subjects, scopes, context)
    if subjects.all:
        context.recent = _organs(subjects.all[-1].sites, lexicon)
    return _without_repeats(found)


def _meanings(match: Match, subjects: Subjects, context: Context) -> list[Concept]:
    """The concepts of a phrase. Where several organs share it, the sentence decides, and then its context."""
    entry: Entry = match.value
    if entry.needs_no_owner or not entry.by_owner:
        return entry.alone
    candidates, is_tied = subjects.candidates(match)
    if named := _first_meanings(entry, candidates):
        return [concept for concept, _ in named]
    if is_tied or (candidates and not entry.alone):
        return []
    return entry.alone or _from_context(entry, context)


def _first_meanings(entry: Entry, candidates: list[Subject]) -> list[tuple[Concept, Match]]:
    for subject in candidates:
        if meanings := list(subject.meanings(entry)):
            return meanings
    return []


def _from_context(entry: Entry, context: Context, *, use_recent: bool = True) -> list[Concept]:
    known = (context.heading, context.default or None, context.recent if use_recent else None)
    organs = next((organs for organs in known if organs is not None), ())
    if len(organs) > 1 and use_recent and context.recent:
        organs = tuple(organ for organ in organs if organ in context.recent) or organs
    return [concept for organ in organs for concept in entry.by_owner.get(organ, ())]


def _parted_findings(
    match: Match, phrase_at: dict[int, Match], subjects: Subjects, scopes: Scopes, context: Context
) -> Iterator[Found]:
    """Findings stated across words: a quality, and the structure that it is said of."""
    phrase = phrase_at.get(match.first) or phrase_at.get(match.last - 1)
    candidates, _ = subjects.candidates(match)
    status = scopes.status(match.first, match.last)
    if phrase and not phrase.value.by_owner:
        return
    if not candidates and not phrase:
        for concept in _from_context(match.value, context, use_recent=False):
            yield concept, match.first, match.last, status
    for concept, site in _first_meanings(match.value, candidates):
        if (
            phrase
            and (phrase.first <= site.first < phrase.last or len(candidates[0].sites) == 1)
            and (phrase.last - phrase.first >= match.last - match.first)
        ):
            continue  # the phrase has said it; "hepatic and renal cysts" still needs its first organ
        first, last = min(site.first, match.first), max(site.last, match.last)
        if last - first > _MAX_SPAN_WORDS:
            first, last = match.first, match.last
        yield concept, first, last, status


def _normal_findings(match: Match, subjects: Subjects, scopes: Scopes, context: Context) -> Iterator[Found]:
    entry: Entry = match.value
    first, status = match.first, scopes.status(match.first, match.last)
    if entry.is_abnormal_word:
        if status != ABSENT:
            return
        first, status = max(scopes.trigger_start(first), first - _MAX_SPAN_WORDS), PRESENT
    candidates, _ = subjects.candidates(match)
    if entry.needs_no_owner:
        concepts = entry.alone
    elif candidates:
        concepts = [concept for concept, _ in candidates[0].meanings(entry)]
    else:
        concepts = _from_context(entry, context, use_recent=False) or entry.alone
    for concept in concepts:
        yield concept, first, match.last, status


def _without_repeats(found: list[Found]) -> list[Found]:
    """One mention where several matches of a concept overlap."""
    if len(found) < 2:
        return found
    kept: list[Found] = []
    covered: dict[tuple[Concept, str], int] = {}
    for item in sorted(found, key=lambda item: (item[1], -item[2])):
        concept, first, last, status = item
        if first >= covered.get((concept, status), 0):
            covered[concept, status] = last
            kept.append(item)
    return kept
