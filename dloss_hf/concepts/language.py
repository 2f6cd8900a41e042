"""Notices reports in a language that the rules do not cover, where every negation would be missed."""

from collections.abc import Iterable
from itertools import islice

from dloss_hf.concepts.rules import Rules

_SAMPLED_TEXTS = 500
_SAMPLED_CHARS = 2_000
_FOREIGN_SHARE = 0.05
_WORDS_WITHOUT_A_KNOWN_ONE = 15
_LAST_LATIN_LETTER = "\u024f"


def language_warning(texts: Iterable[str], rules: Rules) -> str | None:
    sample = [text for text in islice(texts, _SAMPLED_TEXTS) if isinstance(text, str) and text.strip()]
    foreign = sum(_seems_foreign(text[:_SAMPLED_CHARS], rules) for text in sample)
    if not foreign or foreign < _FOREIGN_SHARE * len(sample):
        return None
    return (
        f"{foreign} of {len(sample)} sampled reports do not seem to be in {rules.language}. Their negations "
        "will be missed, so findings that they rule out would be taught as present. Give the vocabulary "
        'phrases and "rules" in their language (docs/vocabularies.md), or supply the labels yourself.'
    )


def _seems_foreign(text: str, rules: Rules) -> bool:
    words = [word for word in rules.words(text) if word.isalpha()]
    common = sum(word in rules.common_words for word in words)
    foreign = sum(word in rules.foreign_words for word in words)
    if rules.language == "English":
        foreign += sum(word[-1] > _LAST_LATIN_LETTER for word in words)
    is_unknown = len(words) >= _WORDS_WITHOUT_A_KNOWN_ONE and rules.own_words.isdisjoint(words)
    return foreign > common or is_unknown
