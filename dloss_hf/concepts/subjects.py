"""Which organ a word such as "cyst", "enlarged" or "unremarkable" is about."""

from bisect import bisect_right
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise

from dloss_hf.concepts.lexicon import Concept, Entry, Lexicon, Owners
from dloss_hf.concepts.segments import Segment
from dloss_hf.concepts.words import Match

# Distances, in words.
_NEAR = 12
_LIST_GAP = 7


@dataclass(slots=True)
class Subject:
    """One named structure, or a list of them: "the liver, spleen and both kidneys"."""

    first: int
    last: int
    sites: list[Match]
    owners: dict[Owners, Match]

    def meanings(self, entry: Entry) -> Iterator[tuple[Concept, Match]]:
        return ((concept, site) for owners, site in self.owners.items() for concept in entry.meanings(owners))


class Subjects:
    """The structures that one sentence speaks of."""

    def __init__(
        self, words: Sequence[str], segments: list[Segment], marks: set[int], lexicon: Lexicon
    ) -> None:
        """`marks` holds the first word of every finding, quality and normal wording."""
        self._words, self._segments, self._marks = words, segments, marks
        self._lexicon, self._rules = lexicon, lexicon.rules
        self._segment_starts = [segment.first for segment in segments]
        self._first_mark = min(marks)
        self.named = lexicon.sites.find(words)
        self.all = [subject for subject in self._group(self.named) if not self._is_landmark(subject.first)]
        self._starts = [subject.first for subject in self.all]

    def candidates(self, match: Match) -> tuple[list[Subject], bool]:
        """The subjects that `match` may be about, likeliest first, and whether the first is tied to it."""
        at = bisect_right(self._starts, match.last - 1)
        before = self.all[at - 1] if at else None
        after = self.all[at] if at < len(self.all) else None
        if before and before.last > match.first:
            return [before], True
        segment = self.segment_at(match.first)
        near_before = before if before and before.last > segment.first else None
        near_after = after if after and after.first < segment.last else None
        tied_before = near_before is not None and self._is_tight(near_before.last, match.first)
        if near_after:
            gap = self._words[match.last : min(near_after.first, match.last + _NEAR)]
            tied_after = self._is_tight(match.last, near_after.first)
            is_located = not self._rules.prepositions.isdisjoint(gap)
            if before and before.last + 1 == segment.first and self._rules.with_words & segment.joint:
                near_before = before  # "nodes with a pathological size in the hilum"
            if not near_before:
                return [near_after], tied_after or is_located
            if tied_before or not (tied_after or is_located):
                return [near_before, near_after], tied_before
            return [near_after] if tied_after else [near_after, near_before], True
        if near_before:
            return [near_before], tied_before
        # An adjective that shares a later noun: "calcified and tortuous aorta".
        shares_noun = after and not segment.has_verb and self._is_adjective_list(match.last, after.first)
        if after and not before and self.segment_at(after.first).is_new_clause:
            return [], False
        found = [before, after if shares_noun or not before else None]
        if after and shares_noun and not self._marks.isdisjoint(range(match.last, after.first)):
            found.reverse()
        return [subject for subject in found if subject], False

    def segment_at(self, word: int) -> Segment:
        return self._segments[self._index_at(word)]

    def _index_at(self, word: int) -> int:
        return (bisect_right(self._segment_starts, word) or 1) - 1

    def _is_tight(self, first: int, last: int) -> bool:
        """Whether only a few modifiers stand between two words."""
        if last - first > 3:
            return False
        gap = self._words[first:last]
        rules = self._rules
        return all(words.isdisjoint(gap) for words in (rules.verbs, rules.prepositions, rules.linking_words))

    def _is_adjective_list(self, first: int, last: int) -> bool:
        return (
            last - first <= 5
            and self._rules.with_words.isdisjoint(self._words[first:last])
            and (self._rules.verbs.isdisjoint(self._words[first:last]) and not self.segment_at(last).has_verb)
        )

    def _is_landmark(self, first: int) -> bool:
        """Whether a structure only says where something else is: "adjacent to the liver"."""
        rules, words = self._rules, self._words
        for at in range(first - 1, max(-1, first - _LIST_GAP), -1):
            if (words[at],) in rules.landmarks or tuple(words[max(0, at - 1) : at + 1]) in rules.landmarks:
                return True
            if words[at] not in rules.filler_words and words[at] not in rules.prepositions:
                return False
        return False

    def _group(self, sites: list[Match]) -> list[Subject]:
        if len(sites) < 2:
            return [Subject(site.first, site.last, sites, self._lexicon.owners_at(sites)) for site in sites]
        lists: list[list[Match]] = []
        for site in sites:
            if lists and (
                self._is_list_gap(lists[-1][-1].last, site.first) or self._is_further_site(lists[-1], site)
            ):
                lists[-1].append(site)
            else:
                lists.append([site])
        subjects = []
        for listed in lists:
            cut = self._clause_break(listed)
            for part in filter(None, (listed[:cut], listed[cut:])):
                sites = self._without_places(part)
                subjects.append(Subject(part[0].first, part[-1].last, sites, self._lexicon.owners_at(sites)))
        return subjects

    def _without_places(self, sites: list[Match]) -> list[Match]:
        """ "Mediastinal and hilar lymph nodes" are lymph nodes alone."""
        kept: list[Match] = []
        for site in sites:
            if (
                kept
                and kept[-1].last == site.first
                and site.value[0] in self._rules.structures_named_by_place
            ):
                kept.pop()
                while kept and tuple(self._words[kept[-1].first : kept[-1].last]) not in self._rules.anatomy:
                    kept.pop()
            kept.append(site)
        return kept

    def _is_list_gap(self, first: int, last: int) -> bool:
        """Whether two structures are items of one list. An unknown item may stand between them."""
        rules = self._rules
        if last - first > _LIST_GAP or not self._marks.isdisjoint(range(first, last)):
            return False
        gap = [word for word in self._words[first:last] if word not in rules.filler_words]
        if not gap or gap[0] not in rules.list_words:
            return first == last
        unknown = [word for word in gap if word not in rules.list_words]
        if len(unknown) == 1 and unknown[0] in rules.prepositions:
            return "," not in gap  # "in the ureter or within the bladder"
        return len(unknown) <= 2 and all(word.isalpha() and word not in rules.own_words for word in unknown)

    def _is_further_site(self, listed: list[Match], site: Match) -> bool:
        """Whether nothing is said of a later structure, so that it shares the finding before the list.

        As in "plaque in the aorta, in its branches and in the coronary arteries".
        """
        rules, words, first = self._rules, self._words, listed[-1].last
        if site.first - first > _NEAR or self._first_mark > listed[0].first or self._is_landmark(site.first):
            return False
        gap = [word for word in words[first : site.first] if word not in rules.filler_words]
        segments = self._segments[self._index_at(first - 1) + 1 : self._index_at(site.first) + 1]
        if (gap and not segments) or any(s.triggers or not s.joint <= rules.list_words for s in segments):
            return False
        end = min(self.segment_at(site.first).last, site.last + _NEAR)
        has_verb = not rules.verbs.isdisjoint(words[first : end + 2])  # with a "there is" that follows
        return not has_verb and self._marks.isdisjoint(range(first, end))

    def is_place_of(self, match: Match, subject: Subject) -> bool:
        """Whether the sentence puts the finding at `match` in `subject`, and does not just name both."""
        words, rules = self._words, self._rules
        if not rules.disease_nouns.isdisjoint(words[subject.last : subject.last + 1]):
            return False  # "an effusion from renal failure"
        own, other = self._index_at(match.first), self._index_at(subject.first)
        if other == own + 1 and self._marks.isdisjoint(range(match.last, subject.last)):
            return not rules.with_words.isdisjoint(
                self._segments[other].joint
            )  # "with smooth edges in the breast"
        is_aside = other == own - 1 and "(" in self._segments[own].joint
        return other == own or is_aside or (other == 0 and words[0] in rules.prepositions)

    def _clause_break(self, sites: list[Match]) -> int:
        """Where a seeming list is two clauses: "there is a cyst in the liver and the spleen is normal"."""
        joints = [at for at, (a, b) in enumerate(pairwise(sites), 1) if a.last < b.first]
        if not joints:
            return 0
        opening, closing = self.segment_at(sites[0].first), self.segment_at(sites[-1].last - 1)
        before = range(max(0, opening.first - 1, sites[0].first - _NEAR), sites[0].first)  # with "there is"
        after = range(sites[-1].last, min(closing.last, sites[-1].last + 4))
        words, verbs = self._words, self._rules.verbs
        verb_before = any(words[at] in verbs for at in before)
        if not (verb_before or any(at in self._marks for at in before)):
            return 0
        verb_after = any(words[at] in verbs for at in after)
        by_comma = "," in closing.joint and (len(joints) == 1 or closing.joint == {","})
        mark_after = any(at in self._marks for at in after)
        is_clause = (verb_before or by_comma or mark_after) if verb_after else (by_comma and mark_after)
        return joints[0] if is_clause else 0
