"""Text as words, and phrases looked up word by word."""

import re
from collections.abc import Sequence
from typing import Any, Generic, NamedTuple, TypeVar

Words = tuple[str, ...]
Value = TypeVar("Value")

_UNSPACED = "\u3040-\u30ff\u3400-\u9fff"  # Chinese and Japanese: each character counts as a word
_LETTER = rf"(?:[^\W_{_UNSPACED}]|[\u0300-\u036f\u00ad])"
# Quotes, underscores, emphasis marks and hyphens that touch a word only separate words.
TOKEN = re.compile(
    rf"\d+(?:\.\d+)+|{_LETTER}+(?:['\u2019]{_LETTER}+)?|[{_UNSPACED}]"
    r"|(?<!\w)-(?!\w)|[^\w\s\-\u2010\u2011\"'\u2018\u2019\u201c\u201d*#`\ufeff\u200b]"
)


class Match(NamedTuple):
    """Words `first` up to, but without, `last`, and what the index holds for them."""

    first: int
    last: int
    value: Any


class PhraseIndex(Generic[Value]):
    """A trie over words: a search costs the same however many phrases it holds."""

    _END = ""

    def __init__(self) -> None:
        self._root: dict[str, Any] = {}

    def setdefault(self, words: Words, default: Value) -> Value:
        node = self._root
        for word in words:
            node = node.setdefault(word, {})
        return node.setdefault(self._END, default)

    def find(self, words: Sequence[str], *, overlapping: bool = False) -> list[Match]:
        """The longest phrases from left to right. `overlapping` keeps those that overlap only in part."""
        root, end, count = self._root, self._END, len(words)
        matches = []
        covered = 0
        for first in [at for at, word in enumerate(words) if word in root]:
            if first < covered and not overlapping:
                continue
            node, last, longest = root[words[first]], first + 1, None
            while node is not None:
                if end in node and last > covered:
                    longest = Match(first, last, node[end])
                node = node.get(words[last]) if last < count else None
                last += 1
            if longest:
                matches.append(longest)
                covered = longest.last
        return matches

    def find_all(self, words: Sequence[str]) -> list[Match]:
        """Every phrase, even one inside another: from left to right, and the longer first."""
        matches: list[Match] = []
        for first in [at for at, word in enumerate(words) if word in self._root]:
            node, last, place = self._root[words[first]], first + 1, len(matches)
            while node is not None:
                if self._END in node:
                    matches.insert(place, Match(first, last, node[self._END]))
                node = node.get(words[last]) if last < len(words) else None
                last += 1
        return matches
