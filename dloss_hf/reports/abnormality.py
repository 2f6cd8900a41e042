"""Whether words state something abnormal, even something that the vocabulary lacks."""

import re

from dloss_hf.concepts.mention import ABSENT, NORMAL, PRESENT, UNCERTAIN, Mention
from dloss_hf.concepts.rules import NEGATION_AFTER, NEGATION_BEFORE, NEGATION_OF_ONE_ITEM
from dloss_hf.concepts.segments import Segment
from dloss_hf.concepts.words import Match
from dloss_hf.reports.parsed_sentence import ParsedSentence

_SHORTEST_STEM = 3
_DENIALS = frozenset([NEGATION_BEFORE, NEGATION_AFTER, NEGATION_OF_ONE_ITEM])
# "Nondilated", "unobstructed" and adverbs.
_NO_FINDING = re.compile(r"non\w+|un\w+ed|\w{3,}[^a]ly|\w")
_SIZE = re.compile(r"(?:gland )?(?:measure|is)(?: [a-z]+){0,2} ([0-9]{1,4}(?:\.[0-9]+)?) ([cm]m)\b")


class Evidence:
    """The words and mentions in one sentence that make its organs abnormal."""

    def __init__(self, parsed: ParsedSentence) -> None:
        self._parsed = parsed
        words, wording = parsed.words, parsed.wording
        # "Limited for the evaluation of a mass" doubts the study, not the organ.
        self._counted = (PRESENT,) if parsed.is_limited else (PRESENT, UNCERTAIN)
        self._is_extreme = not wording.extreme.isdisjoint(words)
        harmless = (*wording.not_abnormal.find(words), *parsed.others, *wording.regions.find(words))
        self._explained = parsed.named_words.union(*(range(match.first, match.last) for match in harmless))
        organs = {organ for site in parsed.sites for organ in site.value}
        if organs and organs <= wording.digestive_organs:
            self._explained |= {at for at, word in enumerate(words) if word in wording.digestive_contents}
        self._normal = {at for at, word in enumerate(words) if word in wording.normal}
        self._normal.update(match.last - 1 for match in parsed.mentions if match.value.concept == NORMAL)
        self._normal.update(match.first for match in parsed.mentions if match.value.concept == NORMAL)
        # "A normal lobulated contour" is normal, whatever "lobulated" means alone.
        self._normal_adjectives = {
            at
            for at, word in enumerate(words)
            if word == "normal" and words[at - 1 : at] in (["a"], ["the"], ["its"])
        }
        # Words that state, outside the vocabulary, something abnormal.
        self.words = {*self._known_words(), *self._unknown_words(), *self._large_sizes()}

    def counts(self, mention: Mention) -> bool:
        """Whether a concept's mention makes its organ abnormal."""
        if mention.concept == NORMAL:
            return mention.status == ABSENT
        if mention.concept in self._parsed.wording.filling_states.get(mention.organ, ()):
            return self._is_extreme and mention.status == PRESENT
        return mention.status in self._counted

    def _is_stated(self, first: int, last: int) -> bool:
        return self._parsed.scopes.status(Match(first, last, None)) in self._counted

    def _known_words(self) -> list[int]:
        parsed = self._parsed
        words, wording = parsed.words, parsed.wording
        spans = [match[:2] for match in wording.abnormal.find(words)]
        spans += [(at, at + 1) for at, word in enumerate(words) if self._has_abnormal_ending(word)]
        found = [
            first
            for first, last in spans
            if last - 1 not in self._explained
            and last - 1 not in parsed.finding_words
            and first - 1 not in self._normal_adjectives
            and self._is_stated(first, last)
        ]
        # "No mass at the anastomosis" denies the mass, and not the surgery.
        found += [match.first for match in wording.surgical_sites.find(words)]
        # The tagger reads "is absent" as a negation, which it is unless an organ is its subject.
        site_ends = {site.last for site in parsed.sites}
        for at, word in enumerate(words):
            if word in wording.removed and self._is_said_of_organ(at, site_ends):
                found.append(at)
        return found

    def _is_said_of_organ(self, at: int, site_ends: set[int]) -> bool:
        words, wording = self._parsed.words, self._parsed.wording
        before = at
        while before > max(0, at - 5) and before not in site_ends and words[before - 1] in wording.neutral:
            before -= 1
        if "not" in words[before:at] or any(
            word in self._parsed.rules.separators for word in words[before:at]
        ):
            return False
        if before in site_ends:
            return before - 1 not in self._parsed.finding_words or not self._parsed.mentions
        rest = range(at + 1, min(at + 4, len(words)))
        is_alone = all(not words[later].isalpha() or later in self._parsed.named_words for later in rest)
        return before == 0 and is_alone

    def _large_sizes(self) -> list[int]:
        """Where an organ measures more than is normal and is not called normal: "the spleen is 17 cm"."""
        found = []
        for _, last, limit in (
            () if self._normal else self._parsed.wording.largest_normal_mm.find(self._parsed.words)
        ):
            size = _SIZE.match(" ".join(self._parsed.words[last : last + 7]))
            if size and float(size[1]) * (10 if size[2] == "cm" else 1) > limit:
                found.append(last)
        return found

    def _has_abnormal_ending(self, word: str) -> bool:
        endings = self._parsed.wording.abnormal_endings
        return word.endswith(endings) and not word.startswith("non") and len(word) > _SHORTEST_STEM + 2

    def _unknown_words(self) -> list[int]:
        """A statement that is neither negated, nor normal, nor about how the organ was seen, is a finding."""
        parsed = self._parsed
        found: list[int] = []
        subject: list[int] = []  # words that wait for their verb
        is_normal = False
        for segment in () if parsed.is_limited else parsed.scopes.segments:
            # "Normal in size, shape and echotexture": a list goes on saying what its first item said.
            is_new = segment.is_new_clause and "which" not in segment.joint
            if is_new or (segment.has_verb and is_normal) or parsed.rules.with_words & segment.joint:
                found += subject
                is_normal, subject = False, []
            if self._reassures(segment):
                is_normal, subject = True, []
            elif not is_normal:
                triggers = {at for trigger in segment.triggers for at in range(trigger.first, trigger.last)}
                subject += filter(self._is_unknown, set(range(segment.first, segment.last)) - triggers)
                if segment.has_verb:
                    found += subject
                    subject = []
        return found + subject

    def _reassures(self, segment: Segment) -> bool:
        denies = segment.has_verb and any(trigger.value & _DENIALS for trigger in segment.triggers)
        return denies or not self._normal.isdisjoint(range(segment.first, segment.last))

    def _is_unknown(self, at: int) -> bool:
        parsed = self._parsed
        word = parsed.words[at]
        if at in self._explained or at in parsed.finding_words or word in parsed.wording.neutral:
            return False
        if parsed.words[at + 1 : at + 2] in (["no"], ["nothing"], ["neither"]):
            return False  # a verb: "the liver harbors no lesion"
        return word.isalpha() and not _NO_FINDING.fullmatch(word) and self._is_stated(at, at + 1)
