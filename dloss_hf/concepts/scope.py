"""Which words of a sentence are negated or hedged."""

from collections.abc import Sequence
from typing import NamedTuple

from dloss_hf.concepts.mention import ABSENT, PRESENT, UNCERTAIN
from dloss_hf.concepts.rules import (
    ALTERNATIVE,
    FALSE_TRIGGER,
    HEDGE_AFTER,
    HEDGE_BEFORE,
    LIST_OPENER,
    NEGATION_ADJACENT,
    NEGATION_AFTER,
    NEGATION_BEFORE,
    NEGATION_OF_ONE_ITEM,
    NEGATION_UNTIL_VERB,
    Rules,
)
from dloss_hf.concepts.segments import Segment, split_segments
from dloss_hf.concepts.words import Match

_FINDING = "\0"  # stands for each word of a finding's phrase, so that a trigger inside it has no effect
_LABEL_ENDS = frozenset([":", "=", "-", "\u2013", "\u2014", "|", "("])
_NEGATES_FORWARD = frozenset([NEGATION_BEFORE, NEGATION_OF_ONE_ITEM, NEGATION_UNTIL_VERB])
_HEDGES_FORWARD = frozenset([HEDGE_BEFORE, ALTERNATIVE])
_FORWARD = _NEGATES_FORWARD | _HEDGES_FORWARD
_BACKWARD = frozenset([NEGATION_AFTER, HEDGE_AFTER])
_MAX_ANSWER_WORDS = 4
_MAX_ALTERNATIVE_GAP = 4
_MAX_ADJECTIVES = 3
_MINUS_IN_BRACKETS = frozenset("(-)")


class Scope(NamedTuple):
    status: str
    trigger: Match


class Scopes:
    """The status that each word of one sentence would give to a finding."""

    def __init__(self, words: Sequence[str], findings: Sequence[Match], rules: Rules) -> None:
        self._rules = rules
        self._words = list(words)
        for finding in findings:
            self._words[finding.first : finding.last] = [_FINDING] * (finding.last - finding.first)
        self.segments = split_segments(self._words, rules)
        self._from_left: list[Scope | None] = [None] * len(words)
        self._from_right: list[str | None] = [None] * len(words)
        if any(segment.triggers for segment in self.segments):
            self._spread_forward()
            self._spread_backward()
        if not _LABEL_ENDS.isdisjoint(self._words):
            self._read_answers()

    def status(self, match: Match) -> str:
        left, right = self._from_left[match.first], self._from_right[match.last - 1]
        if not (left or right) or self._is_taken_as_known(match.first):
            return PRESENT
        return left.status if left and (left.status == ABSENT or not right) else right or PRESENT

    def scope_at(self, word: int) -> Scope | None:
        """What governs a word from its left."""
        return self._from_left[word]

    def _is_taken_as_known(self, word: int) -> bool:
        """Whether a finding only says where another would be: "no cavity within the consolidation"."""
        rules, words = self._rules, self._words
        if words[word] != _FINDING:
            return False
        for last in range(word, max(1, word - _MAX_ADJECTIVES - 1), -1):
            if (words[last - 2], words[last - 1]) in rules.known_finding_openings:
                return True
            if words[last - 1] not in rules.assertive_openings:
                return False
        return False

    def _spread_forward(self) -> None:
        scope: Scope | None = None
        outside_brackets = scope
        had_verb = False
        for previous, segment in zip([self.segments[0], *self.segments], self.segments, strict=False):
            if "(" in segment.joint:
                outside_brackets = scope
            if ")" in segment.joint:
                scope = outside_brackets
            if scope and (
                self._stands_alone(segment, scope, had_verb) or self._closes_list(previous, segment, scope)
            ):
                scope = None
            had_verb = segment.has_verb or (had_verb and scope is not None)
            at = segment.first
            for trigger in segment.triggers:
                scope = self._cover(at, trigger.first, scope)
                self._cover(max(at, trigger.first), trigger.last, scope)
                at = trigger.last
                if NEGATION_ADJACENT in trigger.value and at < segment.last:
                    self._from_left[at] = Scope(ABSENT, trigger)
                    at += 1
                else:
                    scope = self._scope_after(trigger, segment, scope)
            scope = self._cover(at, segment.last, scope)

    def _cover(self, first: int, last: int, scope: Scope | None) -> Scope | None:
        """Put the words under `scope`, and return it if it reaches past them."""
        for at in range(first, last) if scope else ():
            if scope and NEGATION_UNTIL_VERB in scope.trigger.value and self._words[at] in self._rules.verbs:
                return None
            self._from_left[at] = scope
        return scope

    def _scope_after(self, trigger: Match, segment: Segment, scope: Scope | None) -> Scope | None:
        if self._looks_back(trigger, segment):
            return None
        if not _NEGATES_FORWARD.isdisjoint(trigger.value):
            return Scope(ABSENT, trigger)
        if _HEDGES_FORWARD.isdisjoint(trigger.value):
            return scope
        # "No opacity to suggest pneumonia" stays negated; "no effusion, possible edema" does not.
        opens_item = trigger.first == segment.first and not segment.or_ahead
        left_behind = scope is None or self._from_left[trigger.first] is None
        return Scope(UNCERTAIN, trigger) if opens_item or left_behind else scope

    def _stands_alone(self, segment: Segment, scope: Scope, had_verb: bool) -> bool:
        """Whether a segment makes its own statement, and so does not continue the list after a trigger."""
        rules = self._rules
        if segment.is_new_clause or not rules.with_words.isdisjoint(segment.joint):
            return True
        if segment.first >= segment.last or segment.joint <= {"/", "(", ")"} or segment.or_ahead:
            return False
        opening, closing = self._words[segment.first], self._words[segment.last - 1]
        if closing in rules.linking_words:  # "again noted"
            closing = self._words[segment.last - 2]
        if NEGATION_OF_ONE_ITEM in scope.trigger.value or self._has_own_hedge(segment):
            return True
        if NEGATION_UNTIL_VERB in scope.trigger.value and FALSE_TRIGGER in segment.opening_kinds:
            return True  # "hyperinflation without consolidation, consistent with emphysema"
        if LIST_OPENER in scope.trigger.value or (
            opening in rules.list_item_openings and segment.item_follows
        ):
            return segment.has_verb
        if opening in rules.assertive_openings or opening[0].isdigit() or closing in rules.assertive_endings:
            return True
        return segment.has_verb and (had_verb or "," in segment.joint or opening != _FINDING)

    def _closes_list(self, segment: Segment, following: Segment, scope: Scope) -> bool:
        """As in "no acute findings, scoliosis" and "possible edema, and scoliosis"."""
        if "," not in following.joint or following.or_ahead or following.item_follows:
            return False
        is_only_item = scope.trigger.first >= segment.first
        is_joined = not self._rules.and_words.isdisjoint(following.joint)
        return is_only_item and (is_joined or self._words[segment.last - 1] in self._rules.catch_all_nouns)

    def _has_own_hedge(self, segment: Segment) -> bool:
        return any(
            HEDGE_AFTER in trigger.value and self._looks_back(trigger, segment)
            for trigger in segment.triggers
        )

    def _looks_back(self, trigger: Match, segment: Segment) -> bool:
        """A trigger listed for both sides ("resolved") looks forward where a finding can follow it."""
        if _BACKWARD.isdisjoint(trigger.value):
            return False
        if _FORWARD.isdisjoint(trigger.value) or trigger.last >= segment.last:
            return True
        following = self._words[trigger.last]
        if following == _FINDING:
            return False
        follows_finding = trigger.first > segment.first and self._words[trigger.first - 1] == _FINDING
        return follows_finding or following in self._rules.prepositions or not following[0].isalnum()

    def _spread_backward(self) -> None:
        rules = self._rules
        status: str | None = None
        in_list = lacks_subject = False
        later = self.segments[-1]
        for segment in reversed(self.segments):
            if status and lacks_subject and ":" not in later.joint:
                # "The effusion, seen before, has resolved."
                lacks_subject = _FINDING not in self._words[segment.first : segment.last]
            elif status:
                in_list = in_list or not (later.joint <= {","})
                if not (in_list and self._is_earlier_item(segment, later)):
                    status = None
            at = segment.last
            for trigger in reversed(segment.triggers):
                if self._looks_back(trigger, segment):
                    at = trigger.first
                    status = ABSENT if NEGATION_AFTER in trigger.value else UNCERTAIN
                    in_list = False
                    lacks_subject = at == segment.first or self._words[segment.first] in rules.verbs
            self._from_right[segment.first : at] = [status] * (at - segment.first)
            later = segment
        for segment in self.segments:
            for trigger in segment.triggers:
                if ALTERNATIVE in trigger.value:
                    self._hedge_finding_before(trigger.first)

    def _is_earlier_item(self, segment: Segment, later: Segment) -> bool:
        """Whether two segments are items of one list, as in "effusion and pneumothorax are not seen"."""
        rules = self._rules
        if later.is_new_clause or not later.joint <= rules.list_words or segment.has_verb:
            return False
        if "," in later.joint and len(later.joint) > 1 and "," not in segment.joint:
            return False  # two items take no comma before their "and"
        opening, closing = self._words[segment.first], self._words[segment.last - 1]
        if opening in rules.assertive_endings or closing in rules.assertive_endings:
            return False  # "stable effusion and the edema has resolved"
        return not (opening in rules.assertive_openings and later.joint == {","})

    def _hedge_finding_before(self, word: int) -> None:
        """In "an opacity, atelectasis versus scar" only the last two are in doubt."""
        for at in range(word - 1, max(-1, word - 1 - _MAX_ALTERNATIVE_GAP), -1):
            if self._words[at] == _FINDING:
                self._from_right[at] = self._from_right[at] or UNCERTAIN
                return

    def _read_answers(self) -> None:
        """Forms: in "Pneumothorax: none" the answer gives the label its status."""
        within_label = (self._rules.list_words - {","}) | {"(", ")"}
        for at, value in enumerate(self.segments):
            if _LABEL_ENDS.isdisjoint(value.joint) or not (status := self._answer(value)):
                continue
            while at > 0:
                at -= 1
                label = self.segments[at]
                self._from_right[label.first : label.last] = [status] * (label.last - label.first)
                if label.is_new_clause or not label.joint <= within_label:
                    break

    def _answer(self, value: Segment) -> str | None:
        words = self._words[value.first : value.last]
        answer = tuple(word for word in words[:_MAX_ANSWER_WORDS] if word == _FINDING or word[0].isalnum())
        if answer in self._rules.negative_answers or value.joint >= _MINUS_IN_BRACKETS:
            return ABSENT
        if answer in self._rules.uncertain_answers:
            return UNCERTAIN
        kinds = value.opening_kinds
        if ":" not in value.joint or kinds.isdisjoint(_FORWARD | _BACKWARD):
            return None
        return ABSENT if NEGATION_AFTER in kinds or not _NEGATES_FORWARD.isdisjoint(kinds) else UNCERTAIN
