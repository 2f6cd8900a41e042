"""One sentence as words, with the organs, other structures and concepts that they name."""

from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import replace

from dloss_hf.concepts.mention import NORMAL, PRESENT, UNCERTAIN, Mention
from dloss_hf.concepts.scope import Scopes
from dloss_hf.concepts.vocabulary import ConceptVocabulary
from dloss_hf.concepts.words import TOKEN, Match
from dloss_hf.reports.wording import wording_for

_WORDS_AFTER_LANDMARK = 4


class ParsedSentence:
    """A sentence's words, and where among them it names organs, other structures and concepts.

    `sites`, `others` and `mentions` are lists of `Match`. A site's value is its organs, and a mention's a
    `Mention`.
    """

    def __init__(self, text: str, vocabulary: ConceptVocabulary, organ: str | None = None) -> None:
        self.text, self.rules = text, vocabulary.rules
        self.wording = wording_for(self.rules)
        self.tokens = list(TOKEN.finditer(text))
        self.words = [self.rules.fold(token.group()) for token in self.tokens]
        self._starts = [token.start() for token in self.tokens]
        self.scopes = Scopes(self.words, [], self.rules)
        self.is_limited = bool(self.wording.limitations.find(self.words))
        self.mentions = [self._mention(mention) for mention in vocabulary.tag(text, organ)]

        named = self._named_organs(vocabulary)
        self.named_words = _covered(named)
        self.finding_words = _covered([match for match in self.mentions if match.value.concept != NORMAL])
        self.sites = self._subjects_among(named)
        self.others = [
            match
            for match in self.wording.other_structures.find(self.words)
            if not any(at in self.named_words or at in self.finding_words for at in range(*match[:2]))
        ]
        self.mentions = self._without_bystanders(named)

    def span(self, first: int, last: int) -> tuple[int, int]:
        return self.tokens[first].start(), self.tokens[last - 1].end()

    def _match(self, start: int, end: int, value: Mention | list[str]) -> Match:
        first = min(bisect_left(self._starts, start), len(self._starts) - 1)
        return Match(first, max(first + 1, bisect_left(self._starts, end)), value)

    def _mention(self, mention: Mention) -> Match:
        first, last, _ = self._match(mention.start, mention.end, mention)
        # "Evaluation of the liver for metastases is limited" only asks the question.
        if self.is_limited and mention.status == PRESENT and "for" in self.words[max(0, first - 2) : last]:
            mention = replace(mention, status=UNCERTAIN)
        return Match(first, last, mention)

    def _named_organs(self, vocabulary: ConceptVocabulary) -> list[Match]:
        organs_at: dict[tuple[int, int], list[str]] = {}
        for organ, start, end in vocabulary.organ_spans(self.text):
            organs_at.setdefault((start, end), []).append(organ)
        named = [self._match(start, end, organs) for (start, end), organs in organs_at.items()]
        taken = _covered(named)
        false_names = _covered(self.wording.false_names.find(self.words))
        for first, last, names in self.wording.indirect_names.find(self.words):
            organs = [organ for name in names for organ, _, _ in vocabulary.organ_spans(name)]
            if organs and first not in taken and first not in false_names:
                named.append(Match(first, last, organs))
        return sorted(named, key=lambda match: match.first)

    def _subjects_among(self, named: list[Match]) -> list[Match]:
        """Drop the organs that only say where something else is: "near the liver", "splenic varices"."""
        words, wording = self.words, self.wording
        landmark_ends = {match.last for match in wording.landmarks.find(words)}
        subjects = []
        for site in named:
            follows = site.last < len(words) and site.last not in self.named_words
            if follows and words[site.last] in wording.neighbours and site.last not in self.finding_words:
                continue
            at = site.first
            while at > max(0, site.first - _WORDS_AFTER_LANDMARK) and at not in landmark_ends:
                if words[at - 1] in self.rules.separators or words[at - 1] in self.rules.verbs:
                    break
                at -= 1
            if at not in landmark_ends or words[site.first] in wording.landmarks_within:
                subjects.append(site)
            elif self._list_goes_on(site.last):
                landmark_ends.add(site.last + 1)
        return subjects

    def _list_goes_on(self, at: int) -> bool:
        """Whether another landmark follows: "near the liver and spleen", but not "and the spleen is"."""
        joint = self.words[at] if at < len(self.words) else ""
        if joint not in self.rules.and_words:
            return joint in self.rules.or_words
        ahead = self.words[at + 1 : at + 1 + _WORDS_AFTER_LANDMARK]
        return self.rules.verbs.isdisjoint(ahead) and self.wording.normal.isdisjoint(ahead)

    def _without_bystanders(self, named: list[Match]) -> list[Match]:
        """In "an ovarian mass displaces the bladder", the mass is not the bladder's."""
        subjects = {organ for site in self.sites for organ in site.value}
        bystanders = {organ for site in named for organ in site.value} - subjects
        if not bystanders or not (subjects or self.others):
            return self.mentions
        return [
            match
            for match in self.mentions
            if match.value.organ not in bystanders
            or tuple(self.words[match.first : match.last]) not in self.rules.generic_findings
        ]


def _covered(matches: Sequence[Match]) -> set[int]:
    return {at for match in matches for at in range(match.first, match.last)}
