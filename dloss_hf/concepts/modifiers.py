"""Whether a describing word belongs to something other than the structure near it.

"Large" is no word about the heart in "the heart is obscured by a large effusion", and "enlarged" none about
the liver in "the liver lesion has enlarged".
"""

from collections.abc import Iterable, Sequence

from dloss_hf.concepts.rules import Rules
from dloss_hf.concepts.segments import Segment
from dloss_hf.concepts.subjects import Subjects
from dloss_hf.concepts.words import Match

_SITE, _FINDING, _OTHER = "site", "finding", "other noun"
# Distances, in words.
_NOUN_PHRASE = 6
_CLAUSE = 20


class Modifiers:
    """The noun phrases of one sentence, as far as word lists can tell them."""

    def __init__(
        self, words: Sequence[str], finding_words: Iterable[int], subjects: Subjects, rules: Rules
    ) -> None:
        self._words, self._subjects, self._rules = words, subjects, rules
        self._known = dict.fromkeys(finding_words, _FINDING)
        self._known.update((at, _SITE) for site in subjects.named for at in range(site.first, site.last))

    def describes_finding(self, match: Match) -> bool:
        segment = self._subjects.segment_at(match.last - 1)
        if (noun := self._head(match.last, segment.last)) in (_SITE, _FINDING):
            return noun == _FINDING
        if self._has_site(match.last, segment.last):
            return False  # "the mass has caused dilatation of the duct"
        subject = self._head(segment.first, match.first)
        if subject is None and segment.joint == {","}:  # "a renal cyst, increased in size"
            previous = self._subjects.segment_at(segment.first - 2)
            return (
                not self._has_verb(segment, match) and self._head(previous.first, previous.last) == _FINDING
            )
        is_participle = self._words[match.first] in self._rules.assertive_endings  # "liver lesion enlarged"
        return subject == _FINDING and (is_participle or self._has_verb(segment, match))

    def describes_other_noun(self, match: Match) -> bool:
        """Whether the word describes an unknown noun: "the heart is stable, with a large pseudotumor"."""
        segment = self._subjects.segment_at(match.last - 1)
        if self._has_site(max(segment.first, match.first - 2), segment.last):
            return False
        if self.has_other_subject(match):
            return True
        earlier = self._words[max(segment.first, match.first - 2) : match.first + 1]
        return self._rules.verbs.isdisjoint(earlier) and self._head(match.last, segment.last) == _OTHER

    def has_other_subject(self, match: Match) -> bool:
        """Whether the subject is an unknown noun: "the liver is large and the other organs are normal"."""
        segment = self._subjects.segment_at(match.last - 1)
        return (
            self._has_verb(segment, match)
            and not self._has_site(segment.first, match.first)
            and self._head(segment.first, match.first) == _OTHER
        )

    def is_about_structure_itself(self, match: Match) -> bool:
        """True of "the kidney is absent", but not of "renal enhancement is absent"."""
        segment = self._subjects.segment_at(match.last - 1)
        for first, last in ((segment.first, match.first), (match.last, segment.last)):
            if nouns := self._nouns(first, last):
                return nouns[-1] == _SITE
        return True

    def _head(self, first: int, last: int) -> str | None:
        """What the noun phrase at `first` names. An unknown word changes nothing beside a known one."""
        nouns = self._nouns(first, last)
        return next((noun for noun in reversed(nouns) if noun != _OTHER), _OTHER if nouns else None)

    def _nouns(self, first: int, last: int) -> list[str]:
        rules = self._rules
        nouns: list[str] = []
        for at in range(first, min(last, first + _NOUN_PHRASE)):
            word = self._words[at]
            if at in self._known:
                nouns.append(self._known[at])
            elif word in rules.verbs or word in rules.prepositions or word in rules.linking_words:
                break
            elif word in rules.assertive_openings and nouns and nouns[-1] != _OTHER:
                break  # text without punctuation: "normal heart small effusion"
            elif rules.may_be_noun(word):
                nouns.append(_OTHER)
        return nouns

    def _has_site(self, first: int, last: int) -> bool:
        return any(self._known.get(at) == _SITE for at in range(first, min(last, first + _CLAUSE)))

    def _has_verb(self, segment: Segment, match: Match) -> bool:
        before = self._words[max(segment.first, match.first - _CLAUSE) : match.first + 1]
        return not self._rules.verbs.isdisjoint(before)
