"""Sentences of a report, which may be hard-wrapped, in capitals, or a list without full stops."""

import re
from collections.abc import Iterator
from itertools import pairwise

from dloss_hf.concepts.headings import Heading, find_headings
from dloss_hf.concepts.markup import PlainText
from dloss_hf.concepts.rules import Rules, load_rules

_STOP = re.compile(r"[.!?\u3002\uff01\uff1f\uff61\u0964\u0965\u061f\u06d4]+[\"')\]\u201d]*,?")
_LINE = re.compile(r"[^\n\r\f\u2028\u2029]+")
_BULLET = re.compile(r"\s*(?:[-*\u2022\u2013]\s|\u2022|-(?=[A-Z])|\(?\d{1,2}[.)]\s)")
_INNER_BULLET = re.compile(r'[\u2022\u00b7"](?<=[^\s:] .)(?:(?<=\u2022)| +[A-Z])')
_WORD = re.compile(r"[\w.]*")
_NEXT_CHARACTER = re.compile(r"\s*(\S?)")
_UNITS = ("cm", "mm", "ml", "cc", "mg")
_LOOK_BACK = 24


def sentence_spans(text: str, rules: Rules | None = None) -> list[tuple[int, int]]:
    """The (start, end) of each sentence, without outer white space. A heading opens a sentence."""
    rules = rules or load_rules()
    plain = PlainText(text)
    spans: list[tuple[int, int]] = []
    for start, end in pairwise(sentence_cuts(plain.text, rules, find_headings(plain.text, rules))):
        piece = plain.text[start:end]
        if stripped := piece.strip():
            start += len(piece) - len(piece.lstrip())
            start, end = plain.span(start, start + len(stripped))
            # A sentence keeps its emphasis marks.
            while start > (spans[-1][1] if spans else 0) and text[start - 1] == "*":
                start -= 1
            while text[end : end + 1] == "*" and text[end : end + 4].lstrip("*")[:1].strip() == "":
                end += 1
            spans.append((start, end))
    return spans


def sentence_cuts(text: str, rules: Rules, headings: list[Heading]) -> list[int]:
    """The offsets that part sentences, with 0 and the text's length."""
    cuts = {0, len(text), *_line_cuts(text, rules)}
    cuts.update(bullet.start() for bullet in _INNER_BULLET.finditer(text))
    for heading in headings:
        cuts.add(_with_markup(text, heading.start))
        if text[heading.end - 1] != ":":
            cuts.add(heading.end)
    previous = 0
    for stop in _STOP.finditer(text):
        if _ends_sentence(text, stop, previous, rules):
            previous = stop.end()
            cuts.add(previous)
    return sorted(cuts)


def _with_markup(text: str, start: int) -> int:
    """Where a heading starts with the bullet, number or emphasis mark before it."""
    before = text[max(0, start - _LOOK_BACK) : start]
    markup = re.search(r"(?:(?<!\S)\d{1,2}[.)] +|(?<!\S)[-#\u2022]+ *)?[*\"'{]*\Z", before)
    return start - len(markup.group()) if markup else start


def _ends_sentence(text: str, stop: re.Match[str], previous: int, rules: Rules) -> bool:
    start, end = stop.span()
    touching = text[end : end + 1].strip()
    if text[start] == "?":
        return not touching and text[start - 1 : start].strip() != ""  # "?pneumonia" is a hedge
    if text[start] != ".":
        return True
    word = _WORD.match(text[max(0, start - _LOOK_BACK) : start][::-1]).group()[::-1]  # type: ignore[union-attr]
    if touching.isdigit() and end == start + 1:
        return word.isalpha() and len(word) > 2
    if word.isdigit() and len(word) < 3:
        before = text[max(previous, start - _LOOK_BACK) : start - len(word)].rstrip(" \t(,")
        return bool(before) and before[-1] not in "\n\r:"  # else it numbers a list's item
    if word.casefold() in rules.abbreviations:
        return False
    if touching.isalpha() and len(word) == 1:
        return False
    is_short_form = (
        (len(word) == 1 and word.isupper()) or word in _UNITS or (len(word) > 2 and word[-2] == ".")
    )
    following = _NEXT_CHARACTER.match(text, end).group(1) if is_short_form else ""  # type: ignore[union-attr]
    return not (following.islower() and not text[previous : previous + 80].islower())


def _line_cuts(text: str, rules: Rules) -> Iterator[int]:
    lines = [line for line in _LINE.finditer(text) if not line.group().isspace()]
    if len(lines) < 2:
        return
    width = max(len(line.group()) for line in lines)
    has_stops = any(line.group().rstrip().endswith(".") for line in lines)
    in_list = False  # of bullets that complete a sentence: "No evidence of:"
    for line, following in pairwise(lines):
        this, next_words = line.group().rstrip(), following.group().split(maxsplit=1)
        gap = text[line.end() : following.start()].replace("\r\n", "\n")
        is_open = _is_open(this, rules)
        is_bullet = _BULLET.match(following.group()) is not None
        if this.endswith(":"):
            in_list = bool(this[:-1].strip()) and _is_open(this[:-1].rstrip(), rules)
        in_list = in_list and is_bullet and len(gap) == 1 and not following.group().lstrip()[0].isdigit()
        if in_list:
            ends = False
        elif len(gap) > 1:
            ends = not is_open or this.endswith(":")
        elif is_bullet:
            ends = not this.endswith(":") and not (is_open and following.group().lstrip()[0].isdigit())
        elif is_open or rules.fold(next_words[0]) in rules.list_words:
            ends = False
        elif next_words[0][0].isupper() and not next_words[0].isupper():
            ends = True
        elif next_words[0][0].islower() and not this.islower():
            ends = False
        else:
            # Letter case says nothing here. A wrapped line had no room left for the next word.
            had_room = len(this) + len(next_words[0]) < 0.6 * width
            opens_statement = not this.islower() or rules.fold(next_words[0]) in rules.assertive_openings
            ends = had_room or (not has_stops and width < 50 and opens_statement)
        if ends:
            yield line.end()


def _is_open(line: str, rules: Rules) -> bool:
    """Whether the line stops on a word that cannot end a sentence."""
    last = rules.fold(line[-_LOOK_BACK:].split()[-1])
    return (
        line.endswith((",", ":"))
        or last in rules.separators
        or last in rules.prepositions
        or last in rules.open_words
    )
