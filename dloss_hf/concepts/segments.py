"""A sentence cut at its commas and conjunctions, with the triggers that each piece holds."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from operator import itemgetter

from dloss_hf.concepts.rules import LIST_OPENER, NEGATION_OF_ONE_ITEM, SCOPE_END, Rules
from dloss_hf.concepts.words import DASHES, MINUS, Match

FINDING = "\0"  # stands for each word of a finding's phrase, so that a trigger inside it has no effect
_SIGNS = {"+": SCOPE_END, **dict.fromkeys([*DASHES, MINUS], NEGATION_OF_ONE_ITEM)}
_CLAUSE_ENDS = frozenset([";", ":", "=", "|"])
_STOPS = frozenset([".", "!"])


@dataclass(slots=True)
class Segment:
    """The words between two separators (a comma, "and", "with", "but")."""

    first: int
    last: int = 0
    joint: set[str] = field(default_factory=set)  # the separators before it
    is_new_clause: bool = False
    has_verb: bool = False
    or_ahead: bool = False  # it is, or comes before, the last item of a list that closes with "or"
    and_ahead: bool = False  # the same, with "and"
    item_follows: bool = False  # a comma and a bare noun come next
    triggers: list[Match] = field(default_factory=list)

    @property
    def opening_kinds(self) -> frozenset[str]:
        """The kinds of the trigger that it starts with, if any."""
        opens = self.triggers and self.triggers[0].first == self.first
        return self.triggers[0].value if opens else frozenset()


def split_segments(words: Sequence[str], rules: Rules) -> list[Segment]:
    triggers = _find_triggers(words, rules)
    segments = [segment := Segment(0, is_new_clause=True)]
    at = 0
    for mark, word in enumerate(words):
        trigger = triggers.get(mark)
        if mark < at or not (trigger or word in rules.separators or word in _CLAUSE_ENDS):
            segment.has_verb |= word in rules.verbs
            continue
        at = trigger.last if trigger else mark + 1
        ends_clause = SCOPE_END in trigger.value if trigger else word in _CLAUSE_ENDS
        if word == ":" and segment.triggers:
            ends_clause = not _introduces_list(segment.triggers[-1], mark, words, rules)
        if ends_clause or (not trigger and word in rules.separators):
            if mark > segment.first:
                segment.last = mark
                segments.append(segment := Segment(mark))
            segment.first = at
            segment.joint.add(word)
            segment.is_new_clause |= ends_clause
        elif trigger:
            segment.triggers.append(trigger)
        segment.has_verb |= word in rules.verbs
    segment.last = max(segment.first, len(words) - (words[-1] in _STOPS))
    if segments[-1].joint:
        _mark_lists(segments, words, rules)
    return segments


def _introduces_list(trigger: Match, colon: int, words: Sequence[str], rules: Rules) -> bool:
    """Whether a trigger reaches past its colon: "negative for: a, b", "differential diagnosis: a, b"."""
    is_open = words[colon - 1] in rules.prepositions or words[colon - 1] in rules.open_words
    return LIST_OPENER in trigger.value or (trigger.last == colon and is_open)


def _find_triggers(words: Sequence[str], rules: Rules) -> dict[int, Match]:
    """The longest trigger from each word on, read past adverbs: "cannot be entirely excluded"."""
    found = rules.triggers.find_all(words)
    if not rules.adverbs.isdisjoint(words):
        kept = [at for at, word in enumerate(words) if word not in rules.adverbs]
        past = rules.triggers.find_all([words[at] for at in kept])
        found[:0] = [Match(kept[first], kept[last - 1] + 1, kinds) for first, last, kinds in past]
    if not found and "(" not in words:
        return {}
    triggers = {match.first: match for match in sorted(found, key=itemgetter(1))}
    for first, last, _ in [match for match in triggers.values() if words[match.first] in rules.verbs]:
        if any(at in triggers and triggers[at].last > last for at in range(first + 1, last)):
            del triggers[first]  # "is negative for" is "negative for", not "is negative"
    if "(" in words:
        triggers.update(_leading_signs(words, rules))
    return triggers


def _leading_signs(words: Sequence[str], rules: Rules) -> dict[int, Match]:
    """The signs of "(+) drusen (-) edema" as triggers. If the first follows its finding, they all do."""
    signs = [
        at for at in range(len(words) - 2) if words[at] + words[at + 2] == "()" and words[at + 1] in _SIGNS
    ]
    if not signs or signs[0] + 3 == len(words) or words[signs[0] + 3] in rules.separators | _STOPS:
        return {}
    if signs[0] and words[signs[0] - 1] == FINDING:
        return {}
    return {at: Match(at, at + 3, frozenset([_SIGNS[words[at + 1]]])) for at in signs}


def _mark_lists(segments: list[Segment], words: Sequence[str], rules: Rules) -> None:
    within_list = rules.list_words | {"(", ")"}
    or_ahead = and_ahead = is_bare_item = False
    for segment in reversed(segments):
        segment.item_follows = is_bare_item
        is_bare_item = (
            segment.joint == {","}
            and not segment.opening_kinds
            and rules.assertive_openings.isdisjoint(words[segment.first : segment.first + 1])
        )
        is_last_item = not rules.or_words.isdisjoint(segment.joint)
        segment.or_ahead = is_last_item or (or_ahead and not segment.has_verb)
        segment.and_ahead = and_ahead or not rules.and_words.isdisjoint(segment.joint)
        and_ahead = segment.and_ahead and segment.joint <= within_list
        or_ahead = segment.or_ahead and segment.joint <= within_list and not segment.opening_kinds
