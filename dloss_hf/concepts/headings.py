"""Headings in a report: "FINDINGS:", "Liver:", or a section's name alone on its line."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import groupby

from dloss_hf.concepts.rules import Rules, load_rules
from dloss_hf.concepts.words import TOKEN, Words

HISTORY, FINDINGS = "history", "findings"
NOT_FINDINGS = (HISTORY, "comparison", "technique", "recommendation")
MAX_HEADING_WORDS = 7
_MAX_HEADING_CHARS = 80
_COLON = re.compile(r"(?<!\d):|:(?!\d)|\uff1a")
_BEFORE_LABEL = re.compile(r".*(?:[\n\r;:!?{\[]|\.[\s,]|\S\s\s|,\s*(?=[\"']))", re.DOTALL)
_BEFORE_DASH = re.compile(
    r"(?:^ {0,8}|(?<=\. ))([A-Z][A-Za-z ]{1,38}[A-Za-z]) [-\u2013\u2014](?=\s)", re.MULTILINE
)
_SHORT_LINE = re.compile(r"(?:^|(?<=\r))[^\n\r:]{2,50}(?=[\n\r]|\Z)", re.MULTILINE)


@dataclass(frozen=True, slots=True)
class Heading:
    """`text[start:end]` is the heading with its colon, and `name` its words as written.

    `section` is "history" (indications too), "comparison", "technique", "findings", "impression",
    "recommendation" or "administrative". It is None for any other label, such as an organ's name.
    """

    name: str
    section: str | None
    start: int
    end: int


def find_headings(text: str, rules: Rules | None = None) -> list[Heading]:
    """The headings of `text` in order, whether they start a line or stand inside one."""
    rules = rules or load_rules()
    headings: list[Heading] = []
    for colon in _COLON.finditer(text):
        if heading := _heading_before(text, colon.start(), headings[-1] if headings else None, rules):
            headings.append(heading)
    for dashed in _BEFORE_DASH.finditer(text):
        if section := rules.sections.get(rules.words(dashed.group(1))):
            headings.append(Heading(dashed.group(1), section, dashed.start(1), dashed.end()))
    if "\n" in text or "\r" in text:
        for line in _SHORT_LINE.finditer(text):
            name = line.group().strip(" \t#*_=")
            # A wrapped sentence can leave "findings" alone on a line, but not with a capital.
            words = () if name.islower() else rules.words(name)
            section = rules.sections.get(words)
            if section or (_names_structures(words, rules) and _follows_full_stop(text, line.start())):
                start = line.start() + line.group().index(name)
                headings.append(Heading(name, section, start, line.end()))
    return sorted(headings, key=lambda heading: heading.start)


def opens_description(sentence: Sequence[str], rules: Rules) -> bool:
    """Whether a sentence ends a history that no heading closes: "The heart is", but not "The patient is"."""
    return (sentence[0],) in rules.description_openings and tuple(sentence[:2]) not in rules.history_openings


def _names_structures(words: Words, rules: Rules) -> bool:
    names = (tuple(name) for is_joint, name in groupby(words, rules.list_words.__contains__) if not is_joint)
    is_closed = bool(words) and words[0] not in rules.list_words and words[-1] not in rules.list_words
    return is_closed and all(name in rules.structures_named for name in names)


def _follows_full_stop(text: str, line_start: int) -> bool:
    before = text[max(0, line_start - 4) : line_start]
    return not before.strip() or before.rstrip()[-1] in ".:" or before.count("\n") > 1


def _answer_length(written: list[str], words: Words, rules: Rules) -> int:
    """How many words answer the previous label: one in "Edema: none Effusion: small"."""
    if words[-1] in rules.prepositions or words[-1] in rules.open_words:
        return 0
    for at in range(len(words) - 1, 0, -1):
        if written[at].istitle() and written[at - 1].islower() and words[at - 1] not in rules.list_words:
            return at
    if "," in words[:-1]:
        is_list_of_names = words[: words.index(",")] in rules.structures_named
        return 0 if is_list_of_names else len(words) - words[::-1].index(",")
    for at in range(min(len(words) - 1, MAX_HEADING_WORDS), 0, -1):
        is_answer = words[:at] in rules.negative_answers or words[:at] in rules.uncertain_answers
        if is_answer and (written[at].istitle() or words[:at] not in rules.trigger_phrases):
            return at
    return 0


def _heading_before(text: str, colon: int, previous: Heading | None, rules: Rules) -> Heading | None:
    window = max(0, colon - _MAX_HEADING_CHARS)
    boundary = _BEFORE_LABEL.match(text, window, colon)
    tokens = list(TOKEN.finditer(text, boundary.end() if boundary else window, colon))
    while tokens and not tokens[0].group()[0].isalpha():
        del tokens[0]
    if not tokens:
        return None

    def heading_from(first: int, section: str | None) -> Heading:
        start = tokens[first].start()
        return Heading(text[start : tokens[-1].end()], section, start, colon + 1)

    words = tuple(rules.fold(token.group()) for token in tokens)
    is_label = len(words) <= MAX_HEADING_WORDS and (boundary is not None or window == 0)
    for first in range(max(0, len(words) - MAX_HEADING_WORDS), len(words)):
        if section := rules.sections.get((*words[first:-1], rules.respelt(words[-1]))):
            return heading_from(first, section)
    capitals = len(tokens)
    while capitals and tokens[capitals - 1].group().isupper():
        capitals -= 1
    if 0 < capitals < len(tokens) and tokens[capitals - 1].group().islower() and len(words[-1]) > 3:
        return heading_from(capitals, None)
    follows_label = previous and boundary and previous.end == boundary.end() and not previous.section
    if follows_label and (answer := _answer_length([token.group() for token in tokens], words, rules)):
        return heading_from(answer, None)
    return heading_from(0, None) if is_label else None
