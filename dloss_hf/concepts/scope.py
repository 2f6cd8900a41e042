"""Which words of a sentence are negated or hedged."""

from bisect import bisect_left
from collections.abc import Sequence
from itertools import pairwise, takewhile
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
    NEGATION_SUFFIX,
    NEGATION_UNTIL_VERB,
    Rules,
)
from dloss_hf.concepts.segments import FINDING, Segment, split_segments
from dloss_hf.concepts.words import DASHES, Match

_LABEL_ENDS = DASHES | {":", "=", "|", "("}
_NEGATES_FORWARD = frozenset([NEGATION_BEFORE, NEGATION_OF_ONE_ITEM, NEGATION_UNTIL_VERB])
_HEDGES_FORWARD = frozenset([HEDGE_BEFORE, ALTERNATIVE])
_FORWARD = _NEGATES_FORWARD | _HEDGES_FORWARD
_BACKWARD = frozenset([NEGATION_AFTER, HEDGE_AFTER])
_MAX_ANSWER_WORDS = 4
_MAX_ALTERNATIVE_GAP = 4
_MAX_ADJECTIVES = 3
_MAX_SUBJECT_WORDS = 10
_MAX_LIST_ITEMS = 4
_MINUS_IN_BRACKETS = frozenset("(-)")


class Scope(NamedTuple):
    status: str
    trigger: Match


class Scopes:
    """The status that each word of one sentence would give to a finding."""

    def __init__(self, words: Sequence[str], findings: Sequence[Match], rules: Rules) -> None:
        self._rules, self._written = rules, words
        self._words = list(words)
        self._finding_starts = [finding.first for finding in findings]
        for finding in findings:
            self._words[finding.first : finding.last] = [FINDING] * (finding.last - finding.first)
        self.segments = split_segments(self._words, rules)
        self._from_left: list[Scope | None] = [None] * len(words)
        self._from_right: list[str | None] = [None] * len(words)
        if any(segment.triggers for segment in self.segments):
            self._spread_forward()
            self._spread_backward()
            for segment in self.segments:
                self._reach_one_back(segment)
        if not _LABEL_ENDS.isdisjoint(self._words):
            self._read_answers()

    def status(self, match: Match) -> str:
        left, right = self._from_left[match.first], self._from_right[match.last - 1]
        if not (left or right) or self._is_taken_as_known(match.first):
            return PRESENT
        return left.status if left and (left.status == ABSENT or not right) else right or PRESENT

    def is_denied_later(self, subject: Match, quality: Match) -> bool:
        """Whether a negation stands between the two: "nodes are not seen at a pathological size"."""
        is_after = subject.last < quality.first and self._words[quality.first - 1] in self._rules.prepositions
        return is_after and self._from_right[subject.last - 1] == ABSENT

    def scope_at(self, word: int) -> Scope | None:
        """What governs a word from its left."""
        return self._from_left[word]

    def _is_taken_as_known(self, word: int) -> bool:
        """Whether a finding is named only as a place or a cause: "no cavity within the consolidation"."""
        rules, words = self._rules, self._words
        if words[word] != FINDING:
            return False
        for last in range(word + 1, max(0, word - _MAX_ADJECTIVES - 1), -1):
            before = tuple(self._written[max(0, last - 3) : last])
            if not rules.known_finding_openings.isdisjoint((before, before[-2:], before[-1:])):
                return True
            if last <= word and words[last - 1] not in rules.assertive_openings:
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
        rules, words = self._rules, self._words
        if segment.is_new_clause:
            return True
        if not rules.with_words.isdisjoint(segment.joint):
            # "No node with a large diameter" denies one thing, unlike "no edema with a small effusion".
            denied = words[max(scope.trigger.last, segment.first - _MAX_SUBJECT_WORDS) : segment.first - 1]
            is_structure = (self._written[segment.first - 2],) in rules.structures_named
            is_attribute = is_structure and (FINDING not in denied or denied[-1] == FINDING)
            return not (is_attribute or (not had_verb and self._is_only_seen(segment)))
        if segment.first >= segment.last or segment.joint <= {"/", "(", ")"} or segment.or_ahead:
            return False
        opening, closing = self._opening(segment, scope.trigger), words[segment.last - 1]
        if closing in rules.linking_words:  # "again noted"
            closing = words[segment.last - 2]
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
        if not rules.assertive_openings and "," in segment.joint and opening != FINDING:
            return True  # rules that list no such openings: any word but a finding is one
        if not segment.has_verb or had_verb:
            return segment.has_verb
        if "," not in segment.joint:
            return opening != FINDING and not (segment.joint <= DASHES and self._is_only_seen(segment))
        # "No mass, scar-nodule is seen" is a list, but "no mass, catheter is seen" two statements.
        first, last = (bisect_left(self._finding_starts, at) for at in (scope.trigger.last, segment.last))
        return not (last - first > 2 and opening == FINDING and self._is_only_seen(segment))

    def _opening(self, segment: Segment, trigger: Match) -> str:
        """A segment's first telling word. After "removal of", the items of a list keep their articles."""
        rules, own = self._rules, self._words[segment.first : segment.last]
        takes_objects = (
            NEGATION_UNTIL_VERB in trigger.value and self._words[trigger.last - 1] in rules.prepositions
        )
        if takes_objects and (own[0],) in rules.description_openings and not segment.has_verb:
            return FINDING
        skipped = rules.filler_words if takes_objects and segment.and_ahead else ()
        return next((word for word in own if word not in skipped), own[0])

    def _is_only_seen(self, segment: Segment) -> bool:
        """Whether a segment is a bare noun and "is seen", which can close a negated list."""
        rules, words = self._rules, self._words[segment.first : segment.last]
        is_seen = any(verb in rules.verbs and word in rules.seen_words for verb, word in pairwise(words))
        return is_seen and words[0] not in rules.assertive_openings and not segment.triggers

    def _closes_list(self, segment: Segment, following: Segment, scope: Scope) -> bool:
        """Whether a comma ends the list: "no acute findings, scoliosis", "possible edema, and scar"."""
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
        follows_finding = trigger.first > segment.first and self._words[trigger.first - 1] == FINDING
        if following == FINDING:
            return follows_finding  # "HER2-negative carcinoma"
        return follows_finding or following in self._rules.prepositions or not following[0].isalnum()

    def _spread_backward(self) -> None:
        rules, words = self._rules, self._words
        persists = rules.verbs & rules.assertive_endings
        status: str | None = None
        in_list = lacks_subject = False
        later = self.segments[-1]
        for segment in reversed(self.segments):
            if status and lacks_subject and ":" not in later.joint:
                # "The effusion, seen before, has resolved."
                lacks_subject = FINDING not in self._words[segment.first : segment.last]
            elif status:
                in_list = in_list or not (later.joint <= {","})
                if not (in_list and self._is_earlier_item(segment, later)):
                    status = None
            at = segment.last
            # "The effusion has resolved on the left but persists on the right."
            is_kept = later is not segment and not persists.isdisjoint(words[later.first : later.first + 1])
            for trigger in () if is_kept else reversed(segment.triggers):
                if self._looks_back(trigger, segment) and not self._is_about_a_part(trigger, segment):
                    at, opening, in_list = trigger.first, words[segment.first], False
                    status = ABSENT if NEGATION_AFTER in trigger.value else UNCERTAIN
                    is_bare = at == segment.first and opening not in rules.prepositions
                    lacks_subject = is_bare or opening in rules.verbs
            self._from_right[segment.first : at] = [status] * (at - segment.first)
            later = segment

    def _reach_one_back(self, segment: Segment) -> None:
        """Triggers that govern only the finding before them: "scar versus atelectasis", "tube removal"."""
        for first, _, kinds in segment.triggers:
            if ALTERNATIVE in kinds and not (segment.is_new_clause and first == segment.first):
                near = range(first - 1, -1, -1)[:_MAX_ALTERNATIVE_GAP]
                for at in [at for at in near if self._words[at] == FINDING][:1]:
                    self._from_right[at] = self._from_right[at] or UNCERTAIN
            elif NEGATION_SUFFIX in kinds and first and self._words[first - 1] == FINDING:
                self._from_right[first - 1] = ABSENT

    def _is_about_a_part(self, trigger: Match, segment: Segment) -> bool:
        """Whether a trigger leaves the finding alone, as in "the tip of the tube is not seen"."""
        rules = self._rules
        if HEDGE_AFTER not in trigger.value and self._words[trigger.last - 1] not in rules.seen_words:
            return False
        at = bisect_left(self.segments, segment.first, key=lambda earlier: earlier.first)
        for owner in reversed(self.segments[max(0, at - _MAX_LIST_ITEMS) : at + 1]):  # "the tips of a and b"
            if owner is not segment and owner.has_verb:
                break
            end = min(trigger.first, owner.last, owner.first + _MAX_SUBJECT_WORDS)
            subject = self._written[owner.first : end]
            nouns = takewhile(lambda word: word not in rules.prepositions, subject)
            if rules.part_nouns.find([*sorted(owner.joint), *nouns]):
                return True
            if not owner.joint <= rules.list_words | DASHES:
                break
        return False

    def _is_earlier_item(self, segment: Segment, later: Segment) -> bool:
        """Whether two segments are items of one list, as in "effusion and pneumothorax are not seen"."""
        rules = self._rules
        joints = rules.list_words | DASHES | (rules.with_words if later.has_verb else set())
        if later.is_new_clause or not later.joint <= joints or segment.has_verb:
            return False
        if "," in later.joint and len(later.joint) > 1 and "," not in segment.joint:
            return False  # two items take no comma before their "and"
        opening, closing = self._words[segment.first], self._words[segment.last - 1]
        if opening in rules.assertive_endings or closing in rules.assertive_endings:
            return False  # "stable effusion and the edema has resolved"
        # "Small effusion, pneumothorax not seen" is two statements, and "the tube, the line and ..." a list.
        is_item = opening in rules.filler_words and (later.and_ahead or later.joint <= DASHES)
        return is_item or not (opening in rules.assertive_openings and later.joint <= DASHES | {","})

    def _read_answers(self) -> None:
        """Forms: in "Pneumothorax: none" the answer gives the label its status."""
        within_label = (self._rules.list_words - {","}) | {"(", ")"}
        for at, value in enumerate(self.segments):
            if _LABEL_ENDS.isdisjoint(value.joint) or not (status := self._answer(value)):
                continue
            if at and self._rules.part_nouns.find([self._words[self.segments[at - 1].last - 1]]):
                continue  # "Catheter tip: not seen"
            while at > 0:
                at -= 1
                label = self.segments[at]
                self._from_right[label.first : label.last] = [status] * (label.last - label.first)
                if label.is_new_clause or not label.joint <= within_label:
                    break

    def _answer(self, value: Segment) -> str | None:
        words = self._words[value.first : value.last]
        answer = tuple(word for word in words[:_MAX_ANSWER_WORDS] if word == FINDING or word[0].isalnum())
        if answer in self._rules.negative_answers or value.joint >= _MINUS_IN_BRACKETS:
            return ABSENT
        if answer in self._rules.uncertain_answers:
            return UNCERTAIN
        kinds = value.opening_kinds
        if ":" not in value.joint or kinds.isdisjoint(_FORWARD | _BACKWARD):
            return None
        return ABSENT if NEGATION_AFTER in kinds or not _NEGATES_FORWARD.isdisjoint(kinds) else UNCERTAIN
