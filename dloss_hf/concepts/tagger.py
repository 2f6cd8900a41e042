"""Finds a vocabulary's concepts in a report, section by section and sentence by sentence."""

import re
from bisect import bisect_left
from collections.abc import Iterator
from itertools import pairwise

from dloss_hf.concepts.comparisons import comparing_words
from dloss_hf.concepts.context import Context
from dloss_hf.concepts.headings import (
    FINDINGS,
    HISTORY,
    NOT_FINDINGS,
    Heading,
    find_headings,
    opens_description,
)
from dloss_hf.concepts.lexicon import Lexicon
from dloss_hf.concepts.markup import PlainText
from dloss_hf.concepts.mention import PRESENT, UNCERTAIN, Mention
from dloss_hf.concepts.sentence_tagger import tag_sentence
from dloss_hf.concepts.sentences import sentence_cuts
from dloss_hf.concepts.words import MINUS, TOKEN

_BLANK_LINE = re.compile(r"\n[ \t\r]*\n")


class _ReportWords:
    """A report without its markup, as words."""

    def __init__(self, written: str, lexicon: Lexicon) -> None:
        self._plain, self._lexicon = PlainText(written), lexicon
        self.text = self._plain.text
        self.tokens = list(TOKEN.finditer(self.text))
        self.words = list(map(lexicon.rules.fold, map(re.Match.group, self.tokens)))
        self.starts = list(map(re.Match.start, self.tokens))
        for at, word in enumerate(self.words) if "-" in self.words else ():
            if word == "-" and self.text[self.starts[at] - 1 : self.starts[at]].isalnum():
                self.words[at] = MINUS

    def span(self, first: int, last: int) -> tuple[int, int]:
        """Where the words stand in the report as written."""
        return self._plain.span(self.starts[first], self.tokens[last - 1].end())

    def sentences(self, headings: list[Heading]) -> Iterator[tuple[int, int]]:
        offsets = sentence_cuts(self.text, self._lexicon.rules, headings)
        cuts = sorted({bisect_left(self.starts, offset) for offset in offsets})
        if self._lexicon.has_punctuated_phrase:
            cuts = _outside_phrases(cuts, self.words, self._lexicon)
        return pairwise(cuts)


def tag_text(written: str, lexicon: Lexicon, organ: str | None = None) -> list[Mention]:
    rules, report = lexicon.rules, _ReportWords(written, lexicon)
    text, tokens, words, starts = report.text, report.tokens, report.words, report.starts
    headings = find_headings(text, rules)
    default = (lexicon.owners_of[organ],) if organ else ()
    context, section, heading_end = Context(default), None, 0
    findings_start = max((heading.start for heading in headings if heading.section == FINDINGS), default=-1)
    waiting = headings[::-1]
    mentions = []
    for first, last in report.sentences(headings):
        previous_end = tokens[first - 1].end() if first else 0
        follows_text = previous_end > heading_end
        findings_ahead = previous_end <= findings_start
        if follows_text and _BLANK_LINE.search(text, previous_end, starts[first]):
            context, section = Context(default), None
        elif follows_text and section != HISTORY:
            section = None  # findings often follow the technique or comparison with no heading of their own
        elif follows_text and not findings_ahead:
            ends = "\n" in text[previous_end : starts[first]] or opens_description(words[first:last], rules)
            section = None if ends else section
        while waiting and waiting[-1].start <= starts[last - 1]:
            heading = waiting.pop()
            sites = [] if heading.section else lexicon.sites.find(rules.words(heading.name))
            context, heading_end = Context(default, tuple(lexicon.owners_at(sites))), heading.end
            is_major = heading.name.isupper() or not (heading.name.islower() or findings_ahead)
            if heading.section or (follows_text and (sites or is_major)):
                section = heading.section

        for concept, begin, end, status in tag_sentence(words[first:last], lexicon, context):
            span = report.span(first + begin, first + end)
            if status == PRESENT and section in NOT_FINDINGS:
                status = UNCERTAIN
            mentions.append(Mention(*concept, *span, status))
            if status == PRESENT:
                mentions += [Mention(*wider, *span, status, True) for wider in lexicon.wider.get(concept, ())]
    return sorted(mentions, key=lambda mention: (mention.start, mention.end))


def find_organs(text: str, lexicon: Lexicon) -> list[tuple[str, int, int]]:
    report = _ReportWords(text, lexicon)
    sites = lexicon.sites.find(report.words)
    return [(organ, *report.span(*site[:2])) for site in sites for organ in lexicon.organs_named(site.value)]


def find_comparisons(text: str, lexicon: Lexicon) -> list[tuple[int, int]]:
    report = _ReportWords(text, lexicon)
    spans = []
    for first, last in report.sentences(find_headings(report.text, lexicon.rules)):
        words = report.words[first:last]
        if not comparing_words(words, (), lexicon.rules):
            continue
        # A finding stated across words may hold a comparison: "the heart is again enlarged".
        own = {
            at for found in tag_sentence(words, lexicon, Context()) for at in (found.first, found.last - 1)
        }
        own.update(at for match in lexicon.phrases.find(words) for at in range(match.first, match.last))
        runs = comparing_words(words, own, lexicon.rules)
        spans += [report.span(first + run.start, first + run.stop) for run in runs]
    return spans


def _outside_phrases(cuts: list[int], words: list[str], lexicon: Lexicon) -> list[int]:
    """The full stop of "C. Difficile" ends no sentence if the vocabulary holds that phrase."""
    inside = {
        at
        for match in lexicon.phrases.find(words)
        if not all(map(str.isalnum, words[match.first : match.last]))
        for at in range(match.first + 1, match.last)
    }
    return [cut for cut in cuts if cut not in inside]
