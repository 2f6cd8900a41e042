"""The findings and normal wording of one sentence."""

from collections.abc import Iterable, Iterator
from functools import cached_property
from itertools import takewhile
from typing import NamedTuple

from dloss_hf.concepts.context import Context
from dloss_hf.concepts.lexicon import Concept, Entry, Lexicon
from dloss_hf.concepts.mention import ABSENT, PRESENT
from dloss_hf.concepts.modifiers import Modifiers
from dloss_hf.concepts.scope import Scopes
from dloss_hf.concepts.subjects import Subject, Subjects
from dloss_hf.concepts.words import Match

_MAX_SPAN_WORDS = 14
_MEASURE_WORDS = 7


class Found(NamedTuple):
    concept: Concept
    first: int
    last: int
    status: str


def tag_sentence(words: list[str], lexicon: Lexicon, context: Context) -> list[Found]:
    """What the sentence states. It leaves its own organs in `context` for the next one."""
    phrases = lexicon.phrases.find(words, overlapping=True)
    qualities = lexicon.qualities.find_all(words)
    if not lexicon.rules.increase_words.isdisjoint(words):
        qualities = sorted(
            [*qualities, *_increases(words, phrases, lexicon)], key=lambda match: (match.first, -match.last)
        )
    normal = lexicon.normal_wording.find(words)
    if not (phrases or qualities or normal):
        if sites := lexicon.sites.find(words):
            context.recent = tuple(lexicon.owners_at(sites))
        return []
    return _Sentence(words, phrases, qualities, normal, lexicon, context).read()


def _increases(words: list[str], phrases: list[Match], lexicon: Lexicon) -> Iterator[Match]:
    """An increase reads as what its measure makes of it: one in thickness is a thickening."""
    rules, findings = lexicon.rules, {at for match in phrases for at in range(match.first, match.last)}
    for at in [at for at, word in enumerate(words) if word in rules.increase_words]:
        sides = range(at + 1, len(words))[:_MEASURE_WORDS], range(at - 1, -1, -1)[:_MEASURE_WORDS]
        near = [n for side in sides for n in takewhile(lambda n: words[n] not in rules.separators, side)]
        measure = next((rules.increases[words[n],] for n in near if (words[n],) in rules.increases), None)
        # What has grown in "an increase in the size of the splenic cyst" is the cyst.
        for reading in sorted(rules.readings([measure])) if measure and findings.isdisjoint(near) else ():
            for found in (*lexicon.qualities.find(reading), *lexicon.phrases.find(reading)):
                yield Match(at, at + 1, found.value)


class _Sentence:
    def __init__(
        self,
        words: list[str],
        phrases: list[Match],
        qualities: list[Match],
        normal: list[Match],
        lexicon: Lexicon,
        context: Context,
    ) -> None:
        self._words, self._lexicon, self._context = words, lexicon, context
        self._phrases, self._qualities = phrases, qualities
        self._phrase_at = {at: match for match in phrases for at in range(match.first, match.last)}
        self._normal = [match for match in normal if not self._phrase_around(match)]
        self._normal_starts = {match.first for match in self._normal if not match.value.is_abnormal_word}
        self._scopes = Scopes(words, phrases, lexicon.rules)
        marks = {match.first for match in phrases + qualities + normal}
        self._subjects = Subjects(words, self._scopes.segments, marks, lexicon)

    @cached_property
    def _modifiers(self) -> Modifiers:
        return Modifiers(self._words, self._phrase_at, self._subjects, self._lexicon.rules)

    def read(self) -> list[Found]:
        subjects = self._subjects.all
        implied = [match.value.alone[0][0] for match in self._phrases if match.value.needs_no_owner]
        if implied and not subjects:  # "No hydronephrosis or stone."
            self._context.recent = tuple(self._lexicon.owners_of[organ] for organ in dict.fromkeys(implied))
        found: list[Found] = []
        quality_at: dict[int, Match] = {}
        for match in self._qualities:
            if match.last - 1 not in quality_at and (parted := list(self._parted_findings(match))):
                found += parted
                quality_at.update(dict.fromkeys(range(match.first, match.last), match))
        for match in self._phrases:
            # The longer wording wins: a "diffusely hypodense" liver is fatty, and has no "hypodense" lesion.
            if match.first not in quality_at or quality_at[match.first].last < match.last:
                status = self._scopes.status(match)
                found += [Found(concept, *match[:2], status) for concept in self._phrase_meanings(match)]
        for match in self._normal:
            found += self._normal_findings(match)
        if subjects:
            self._context.recent = tuple(subjects[-1].owners)
        return _without_repeats(found) if len(found) > 1 else found

    def _phrase_around(self, match: Match) -> Match | None:
        return self._phrase_at.get(match.first) or self._phrase_at.get(match.last - 1)

    def _phrase_meanings(self, match: Match) -> list[Concept]:
        """Where several organs share a phrase, the sentence decides, and then its context."""
        entry: Entry = match.value
        if tuple(self._words[match.first : match.last]) in self._lexicon.rules.findings_of_any_region:
            named, _ = self._subjects.candidates(match)
            is_placed = named and self._subjects.is_place_of(match, named[0])
            places = tuple(named[0].owners) if is_placed else self._context.heading
            if places and self._lexicon.is_far(entry, places):
                return []
        if not entry.by_owner or (entry.needs_no_owner and len(entry.by_owner) == 1):
            return entry.alone
        candidates, is_tied = self._subjects.candidates(match)
        if entry.needs_no_owner and not is_tied:
            return self._context.meanings(entry) or entry.alone
        if meanings := _first_meanings(entry, candidates):
            return [concept for concept, _ in meanings]
        if is_tied and self._phrase_at.get(candidates[0].last, match) is not match:
            is_tied = False  # in "nodule-rib fracture" the rib is the fracture's
        if not entry.needs_no_owner and (is_tied or (candidates and not entry.alone)):
            return []
        if not entry.needs_no_owner and self._context.is_elsewhere:
            return []
        return self._context.meanings(entry, use_recent=not entry.alone) or entry.alone

    def _parted_findings(self, match: Match) -> Iterator[Found]:
        """Findings stated across words: a quality, and the structure that it is said of."""
        phrase = self._phrase_around(match)
        if phrase and (phrase[:2] == match[:2] or not phrase.value.by_owner):
            return
        if (
            match.first >= self._subjects.segment_at(match.first).last
            or match.first < self._scopes.segments[0].first
        ):
            return  # part of the wording between two segments: "no increase in"
        is_inside = phrase is not None and phrase.first <= match.first and match.last <= phrase.last
        if self._is_called_normal(match) or (not is_inside and self._belongs_elsewhere(match)):
            return
        candidates, _ = self._subjects.candidates(match)
        status = self._scopes.status(match)
        if not candidates and not is_inside:
            for concept in self._context.meanings(match.value, use_recent=self._opens_with_pronoun):
                yield Found(concept, match.first, match.last, status)
        for concept, site in _first_meanings(match.value, candidates):
            # A phrase speaks for itself, but "hepatic and renal cysts" still needs its first organ.
            if is_inside and (self._phrase_around(site) is phrase or len(candidates[0].sites) == 1):
                continue
            first, last = min(site.first, match.first), max(site.last, match.last)
            if last - first > _MAX_SPAN_WORDS:
                first, last = match.first, match.last
            # "Nodes are not seen at a pathological size."
            is_denied = status == PRESENT and self._scopes.is_denied_later(site, match)
            yield Found(concept, first, last, ABSENT if is_denied else status)

    def _belongs_elsewhere(self, quality: Match) -> bool:
        modifiers = self._modifiers
        if modifiers.describes_finding(quality) or modifiers.describes_other_noun(quality):
            return True
        # "Absent" is a finding where an organ is its subject, and a negation anywhere else.
        is_trigger = tuple(self._words[quality.first : quality.last]) in self._lexicon.rules.trigger_phrases
        return is_trigger and not modifiers.is_about_structure_itself(quality)

    @property
    def _opens_with_pronoun(self) -> bool:
        return self._words[0] in self._lexicon.rules.pronouns

    def _is_called_normal(self, quality: Match) -> bool:
        """As in "the vascular prominence is within normal limits"."""
        if quality.last >= len(self._words) or self._words[quality.last] not in self._lexicon.rules.verbs:
            return False
        return not self._normal_starts.isdisjoint(range(quality.last, quality.last + 5))

    def _normal_findings(self, match: Match) -> list[Found]:
        entry: Entry = match.value
        first, scope = match.first, self._scopes.scope_at(match.first)
        if entry.is_abnormal_word:
            if self._scopes.status(match) != ABSENT:
                return []
            first, status = max(scope.trigger.first, first - _MAX_SPAN_WORDS) if scope else first, PRESENT
        elif not entry.needs_no_owner and self._phrases and self._modifiers.describes_finding(match):
            return []  # "a homogeneous mass in the liver"
        elif scope and scope.trigger.first >= self._subjects.segment_at(first).first:
            status = scope.status
        else:
            status = PRESENT  # normal wording is never one more item of a negated list
        candidates, _ = self._subjects.candidates(match)
        if entry.needs_no_owner:
            concepts = entry.alone
        elif candidates:
            if not (entry.is_abnormal_word or self._context.heading) and self._modifiers.has_other_subject(
                match
            ):
                return []
            concepts = [concept for concept, _ in _first_meanings(entry, candidates)]
        else:
            concepts = self._context.meanings(entry, use_recent=self._opens_with_pronoun) or entry.alone
        return [Found(concept, first, match.last, status) for concept in concepts]


def _first_meanings(entry: Entry, candidates: Iterable[Subject]) -> list[tuple[Concept, Match]]:
    for subject in candidates:
        if meanings := list(subject.meanings(entry)):
            return meanings
    return []


def _without_repeats(found: list[Found]) -> list[Found]:
    """One mention where several matches of a concept overlap."""
    kept = []
    covered: dict[tuple[Concept, str], int] = {}
    for item in sorted(found, key=lambda item: (item.first, -item.last)):
        if item.first >= covered.get((item.concept, item.status), 0):
            covered[item.concept, item.status] = item.last
            kept.append(item)
    return kept
