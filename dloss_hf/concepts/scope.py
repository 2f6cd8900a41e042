"""Which words of a sentence are negated or hedged."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import pairwise

from dloss_hf.concepts.mention import ABSENT, PRESENT, UNCERTAIN
from dloss_hf.concepts.rules import (
    HEDGE_AFTER,
    HEDGE_BEFORE,
    NEGATION_ADJACENT,
    NEGATION_AFTER,
    NEGATION_BEFORE,
    SCOPE_END,
    Rules,
)
from dloss_hf.concepts.words import Match

MASK = "\0"  # stands for each word of a finding's phrase, so that a trigger inside it has no effect
_LABEL_ENDS = frozenset([":", "=", "-", "\u2013", "\u2014", "|"])
_CLAUSE_ENDS = frozenset([";", ":", "=", "|"])
_MAX_ANSWER_WORDS = 4


@dataclass(slots=True)
class Segment:
    """The words between two separators (commas, "and", "with", "but")."""

    first: int
    last: int = 0
    joint: set[str] = field(default_factory=set)  # the separators before it
    is_new_clause: bool = False
    has_verb: bool = False
    or_ahead: bool = False  # it is, or comes before, the last item of a list that closes with "or"
    triggers: list[Match] = field(default_factory=list)


class Scopes:
    """The status that each word of one sentence would give to a finding."""

    def __init__(self, words: Sequence[str], findings: Sequence[Match], rules: Rules) -> None:
        self._rules = rules
        self._words = list(words)
        for finding in findings:
            self._words[finding.first : finding.last] = [MASK] * (finding.last - finding.first)
        self.segments = self._split()
        count = len(words)
        self._from_before: list[tuple[str, int] | None] = [None] * count  # status, and its trigger's start
        self._from_after: list[str | None] = [None] * count
        if any(segment.triggers for segment in self.segments):
            self._spread_forward()
            self._spread_backward()
        if not _LABEL_ENDS.isdisjoint(self._words):
            self._read_answers()

    def status(self, first: int, last: int) -> str:
        before, after = self._from_before[first], self._from_after[last - 1]
        if before and before[0] == ABSENT:
            return ABSENT
        return after or (before[0] if before else PRESENT)

    def trigger_start(self, first: int) -> int:
        """Where the trigger that governs word `first` from the left starts."""
        before = self._from_before[first]
        return before[1] if before else first

    def _split(self) -> list[Segment]:
        words, rules = self._words, self._rules
        triggers = {trigger.first: trigger for trigger in self._find_triggers()}
        segments = [segment := Segment(0, is_new_clause=True)]
        at = 0
        while at < len(words):
            word, trigger = words[at], triggers.get(at)
            following = trigger.last if trigger else at + 1
            ends_clause = SCOPE_END in trigger.value if trigger else word in _CLAUSE_ENDS
            if word == ":" and segment.triggers and segment.triggers[-1].last == at:
                ends_clause = False  # "negative for: a, b"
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
        segment.last = len(words)

        or_ahead = False
        for segment in reversed(segments):
            is_last_item = not rules.or_words.isdisjoint(segment.joint)
            or_ahead = segment.or_ahead = is_last_item or (or_ahead and not segment.has_verb)
            if segment.is_new_clause or not segment.joint <= rules.list_words | {"(", ")"}:
                or_ahead = False
            elif any(trigger.first == segment.first for trigger in segment.triggers[:1]):
                or_ahead = False
        return segments

    def _find_triggers(self) -> list[Match]:
        """Triggers, read past adverbs: "cannot be entirely excluded", "has now completely resolved"."""
        words, adverbs = self._words, self._rules.adverbs
        if adverbs.isdisjoint(words):
            return self._rules.triggers.find(words)
        kept = [at for at, word in enumerate(words) if word not in adverbs]
        found = self._rules.triggers.find([words[at] for at in kept])
        return [Match(kept[first], kept[last - 1] + 1, kinds) for first, last, kinds in found]

    def _spread_forward(self) -> None:
        state: tuple[str, int] | None = None
        outside = state
        had_verb = False
        for segment in self.segments:
            if "(" in segment.joint:
                outside = state
            if ")" in segment.joint:
                state = outside
            if state and self._stands_alone(segment, state[0], had_verb):
                state = None
            had_verb = segment.has_verb or (had_verb and state is not None)
            at = segment.first
            for trigger in segment.triggers:
                self._from_before[at : trigger.last] = [state] * (trigger.last - at)
                at = trigger.last
                kinds = trigger.value
                if self._looks_back(trigger, segment):
                    state = None
                elif NEGATION_BEFORE in kinds:
                    state = ABSENT, trigger.first
                elif HEDGE_BEFORE in kinds:
                    # "No opacity to suggest pneumonia" stays negated; "no effusion, possible edema" does not.
                    opens_item = trigger.first == segment.first and not segment.or_ahead
                    if (
                        not state
                        or opens_item
                        or not self._rules.verbs.isdisjoint(self._words[trigger.first : at])
                    ):
                        state = UNCERTAIN, trigger.first
                elif NEGATION_ADJACENT in kinds and at < segment.last:
                    self._from_before[at] = ABSENT, trigger.first
                    at += 1
            self._from_before[at : segment.last] = [state] * max(0, segment.last - at)

    def _stands_alone(self, segment: Segment, status: str, had_verb: bool) -> bool:
        """Whether a segment makes its own statement, rather than continue the list after a trigger."""
        rules = self._rules
        if segment.is_new_clause or not rules.with_words.isdisjoint(segment.joint):
            return True
        if segment.first >= segment.last or segment.joint <= {"/", "(", ")"}:
            return False
        opening = self._words[segment.first]
        if not rules.or_words.isdisjoint(segment.joint):
            return False
        if segment.has_verb and opening not in rules.verbs:
            return had_verb or "," in segment.joint or opening in rules.assertive_words or opening != MASK
        if opening in rules.verbs:
            return True
        return not segment.or_ahead and (opening in rules.assertive_words or opening[0].isdigit())

    def _looks_back(self, trigger: Match, segment: Segment) -> bool:
        """A trigger listed for both sides ("resolved") looks forward only if a finding can follow it."""
        kinds = trigger.value
        if NEGATION_AFTER not in kinds and HEDGE_AFTER not in kinds:
            return False
        if NEGATION_BEFORE not in kinds and HEDGE_BEFORE not in kinds:
            return True
        if trigger.last >= segment.last:
            return True
        following = self._words[trigger.last]
        return (
            not following[0].isalnum()
            if following != MASK and following not in self._rules.prepositions
            else following != MASK
        )

    def _spread_backward(self) -> None:
        rules = self._rules
        status: str | None = None
        in_list = seeks_subject = False
        later: Segment | None = None
        for segment in reversed(self.segments):
            if status and later:
                is_joined = not (
                    rules.and_words.isdisjoint(later.joint) and rules.or_words.isdisjoint(later.joint)
                )
                if later.is_new_clause:
                    status = None
                elif seeks_subject:
                    seeks_subject = MASK not in self._words[segment.first : segment.last]
                else:
                    in_list = (
                        in_list or is_joined or later.joint == {"/"}
                    ) and later.joint <= rules.list_words
                    is_own_statement = segment.has_verb or (
                        self._words[segment.first] in rules.assertive_words
                        and not is_joined
                        and "/" not in later.joint
                    )
                    if (
                        not in_list
                        or is_own_statement
                        or (is_joined and "," in later.joint and not segment.joint)
                    ):
                        status = None
            at = segment.last
            for trigger in reversed(segment.triggers):
                if self._looks_back(trigger, segment):
                    self._from_after[trigger.first : at] = [None] * (at - trigger.first)
                    at = trigger.first
                    status = ABSENT if NEGATION_AFTER in trigger.value else UNCERTAIN
                    in_list = False
                    seeks_subject = self._words[segment.first] in rules.verbs or at == segment.first
            self._from_after[segment.first : at] = [status] * (at - segment.first)
            later = segment

    def _read_answers(self) -> None:
        """Forms: in "Pneumothorax: none" the answer gives the label its status."""
        words, rules = self._words, self._rules
        for at, (label, value) in enumerate(pairwise(self.segments)):
            if _LABEL_ENDS.isdisjoint(value.joint):
                continue
            answer = tuple(
                word for word in words[value.first : value.last][:_MAX_ANSWER_WORDS] if word[0].isalnum()
            )
            opening = (
                value.triggers[0].value if value.triggers and value.triggers[0].first == value.first else ()
            )
            names_finding = MASK in words[value.first : value.last]
            if answer in rules.negative_answers and not names_finding:
                status = ABSENT
            elif answer in rules.uncertain_answers and not names_finding:
                status = UNCERTAIN
            elif ":" not in value.joint:
                status = None
            elif NEGATION_BEFORE in opening or NEGATION_AFTER in opening:
                status = ABSENT
            elif HEDGE_BEFORE in opening or HEDGE_AFTER in opening:
                status = UNCERTAIN
            else:
                status = None
            if status is None and ":" not in value.joint:
                continue
            while True:
                length = label.last - label.first
                if status or words[label.last - 1] == MASK:
                    self._from_after[label.first : label.last] = [status] * length
                if (
                    at == 0
                    or label.is_new_clause
                    or "," in label.joint
                    or not label.joint <= rules.list_words
                ):
                    break
                at -= 1
                label = self.segments[at]
