"""Finds a vocabulary's concepts in a report, section by section and sentence by sentence."""

import re
from bisect import bisect_left
from itertools import pairwise

from dloss_hf.concepts.context import Context
from dloss_hf.concepts.headings import FINDINGS, HISTORY, NOT_FINDINGS, find_headings
from dloss_hf.concepts.lexicon import Lexicon
from dloss_hf.concepts.mention import PRESENT, UNCERTAIN, Mention
from dloss_hf.concepts.sentence_tagger import tag_sentence
from dloss_hf.concepts.sentences import sentence_cuts
from dloss_hf.concepts.words import TOKEN

_BLANK_LINE = re.compile(r"\n[ \t\r]*\n")


def tag_text(text: str, lexicon: Lexicon, organ: str | None = None) -> list[Mention]:
    rules = lexicon.rules
    tokens = list(TOKEN.finditer(text))
    words = [rules.fold(token.group()) for token in tokens]
    starts = [token.start() for token in tokens]
    headings = find_headings(text, rules)
    cuts = sorted({bisect_left(starts, cut) for cut in sentence_cuts(text, rules, headings)})
    if lexicon.has_punctuated_phrase:
        cuts = _outside_phrases(cuts, words, lexicon)

    default = (lexicon.owners_of[organ],) if organ else ()
    context, section, heading_end = Context(default), None, 0
    findings_start = max((heading.start for heading in headings if heading.section == FINDINGS), default=-1)
    waiting = headings[::-1]
    mentions = []
    for first, last in pairwise(cuts):
        previous_end = tokens[first - 1].end() if first else 0
        follows_text = previous_end > heading_end
        findings_ahead = previous_end <= findings_start
        if follows_text and _BLANK_LINE.search(text, previous_end, starts[first]):
            context, section = Context(default), None
        elif follows_text and section != HISTORY:
            section = None  # findings often follow the technique or comparison with no heading of their own
        elif follows_text and not findings_ahead and "\n" in text[previous_end : starts[first]]:
            section = None
        while waiting and waiting[-1].start <= starts[last - 1]:
            heading = waiting.pop()
            sites = [] if heading.section else lexicon.sites.find(rules.words(heading.name))
            context, heading_end = Context(default, tuple(lexicon.owners_at(sites))), heading.end
            is_major = heading.name.isupper() or not (heading.name.islower() or findings_ahead)
            if heading.section or (follows_text and (sites or is_major)):
                section = heading.section

        for concept, begin, end, status in tag_sentence(words[first:last], lexicon, context):
            span = starts[first + begin], tokens[first + end - 1].end()
            if status == PRESENT and section in NOT_FINDINGS:
                status = UNCERTAIN
            mentions.append(Mention(*concept, *span, status))
            if status == PRESENT:
                mentions += [Mention(*wider, *span, status, True) for wider in lexicon.wider.get(concept, ())]
    return sorted(mentions, key=lambda mention: (mention.start, mention.end))


def find_organs(text: str, lexicon: Lexicon) -> list[tuple[str, int, int]]:
    tokens = list(TOKEN.finditer(text))
    sites = lexicon.sites.find([lexicon.rules.fold(token.group()) for token in tokens])
    return [
        (organ, tokens[site.first].start(), tokens[site.last - 1].end())
        for site in sites
        for organ in lexicon.organs_at([site])
    ]


def _outside_phrases(cuts: list[int], words: list[str], lexicon: Lexicon) -> list[int]:
    """The full stop of "C. Difficile" ends no sentence if the vocabulary holds that phrase."""
    inside = {
        at
        for match in lexicon.phrases.find(words)
        if not all(map(str.isalnum, words[match.first : match.last]))
        for at in range(match.first + 1, match.last)
    }
    return [cut for cut in cuts if cut not in inside]
