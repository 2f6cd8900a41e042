"""A sentence cut at its commas and conjunctions, with the triggers that each piece holds."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from dloss_hf.concepts.rules import LIST_OPENER, SCOPE_END, Rules
from dloss_hf.concepts.words import Match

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
    item_follows: bool = False  # a comma and a bare noun come next
    triggers: list[Match] = field(default_factory=list)

    @property
    def opening_kinds(self) -> frozenset[str]:
        """The kinds of the trigger that it starts with, if any."""
        opens = self.triggers and self.triggers[0].first == self.first
        return self.triggers[0].value if opens else frozenset()


def split_segments(words: Sequence[str], rules: Rules) -> list[Segment]:
    triggers = {trigger.first: trigger for trigger in _find_triggers(words, rules)}
    segments = [segment := Segment(0, is_new_clause=True)]
    at = 0
    while at < len(words):
        word, trigger = words[at], triggers.get(at)
        following = trigger.last if trigger else at + 1
        ends_clause = SCOPE_END in trigger.value if trigger else word in _CLAUSE_ENDS
        if word == ":" and segment.triggers:
            ends_clause = not _introduces_list(segment.triggers[-1], at, words, rules)
        if ends_clause or (not trigger and word in rules.separators):
            if at > segment.first:
                segment.last = at
                segments.append(segment := Segment(at))
            segment.first = following
            segment.joint.add(word)
            segment.is_new_clause |= ends_clause
        elif trigger:
            segment.triggers.append(trigger)
        if not segment.has_verb:
            segment.has_verb = not rules.verbs.isdisjoint(words[at:following])
        at = following
    segment.last = max(segment.first, len(words) - (words[-1] in _STOPS))
    _mark_lists(segments, words, rules)
    return segments


def _introduces_list(trigger: Match, colon: int, words: Sequence[str], rules: Rules) -> bool:
    """As in "negative for: a, b" and "differential diagnosis: a, b"."""
    is_open = words[colon - 1] in rules.prepositions or words[colon - 1] in rules.open_words
    return LIST_OPENER in trigger.value or (trigger.last == colon and is_open)


def _find_triggers(words: Sequence[str], rules: Rules) -> list[Match]:
    """Triggers, read past adverbs: "cannot be entirely excluded", "has now completely resolved"."""
    if rules.adverbs.isdisjoint(words):
        return rules.triggers.find(words)
    kept = [at for at, word in enumerate(words) if word not in rules.adverbs]
    found = rules.triggers.find([words[at] for at in kept])
    return [Match(kept[first], kept[last - 1] + 1, kinds) for first, last, kinds in found]


def _mark_lists(segments: list[Segment], words: Sequence[str], rules: Rules) -> None:
    within_list = rules.list_words | {"(", ")"}
    or_ahead = is_bare_item = False
    for segment in reversed(segments):
        segment.item_follows = is_bare_item
        is_bare_item = (
            segment.joint == {","}
            and not segment.opening_kinds
            and rules.assertive_openings.isdisjoint(words[segment.first : segment.first + 1])
        )
        is_last_item = not rules.or_words.isdisjoint(segment.joint)
        segment.or_ahead = is_last_item or (or_ahead and not segment.has_verb)
        or_ahead = segment.or_ahead and segment.joint <= within_list and not segment.opening_kinds
