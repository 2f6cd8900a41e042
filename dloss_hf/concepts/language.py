"""Notices reports in a language that the rules do not cover, where every negation would be missed."""

from collections.abc import Iterable
from itertools import islice

from dloss_hf.concepts.lexicon import Lexicon
from dloss_hf.concepts.markup import PlainText
from dloss_hf.concepts.words import TOKEN

_SAMPLED_TEXTS = 500
_SAMPLED_CHARS = 2_000
_FOREIGN_SHARE = 0.05
# A user's own rules know few words, so many reports in their language hold none of them.
_FOREIGN_SHARE_FOR_OWN_RULES = 0.9
_WORDS_WITHOUT_A_KNOWN_ONE = 15
_LONGEST_ABBREVIATION = 3
_FIRST_CYRILLIC_LETTER = "\u0400"  # every script but Latin and Greek comes from here on


def language_warning(texts: Iterable[str], lexicon: Lexicon) -> str | None:
    rules = lexicon.rules
    sample = [text for text in islice(texts, _SAMPLED_TEXTS) if isinstance(text, str) and text.strip()]
    foreign = sum(_seems_foreign(PlainText(text[:_SAMPLED_CHARS]).text, lexicon) for text in sample)
    share = _FOREIGN_SHARE if rules.is_english else _FOREIGN_SHARE_FOR_OWN_RULES
    if not foreign or foreign < share * len(sample):
        return None
    return (
        f"{foreign} of {len(sample)} sampled reports do not seem to be in {rules.language}. Their negations "
        "would be missed, and findings that they rule out would count as present. Either supply the findings "
        'in label columns (docs/labels.md), or give the vocabulary phrases and "rules" for that language '
        "(docs/vocabularies.md)."
    )


def _seems_foreign(text: str, lexicon: Lexicon) -> bool:
    rules = lexicon.rules
    written = [word for word in TOKEN.findall(text) if word[0].isalpha()]
    words = [rules.fold(word) for word in written]
    if rules.is_english:
        listed = ["".join(words[first:last]) for first, last, _ in rules.foreign_words.find(words)]
        listed += [word for word in words if word.endswith(rules.foreign_endings)]
        sure = sum(len(word) > _LONGEST_ABBREVIATION for word in listed)
        sure += sum(word[0] >= _FIRST_CYRILLIC_LETTER for word in words)
        # English has "ET", "LA", "Sjögren" and Greek letters too, so it takes three of those.
        weak = sum(len(word) <= _LONGEST_ABBREVIATION for word in listed) + sum(
            not w.isascii() for w in written
        )
        if sure + weak // 3 > sum(word in rules.common_words and len(word) > 2 for word in words):
            return True
    is_unknown = len(words) >= _WORDS_WITHOUT_A_KNOWN_ONE and rules.own_words.isdisjoint(words)
    return is_unknown and not (lexicon.phrases.find(words) or lexicon.sites.find(words))
