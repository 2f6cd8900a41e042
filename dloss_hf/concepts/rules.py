"""The tagger's knowledge of a language. All of it is data: see `data/rules/english.json`."""

import json
import re
import unicodedata
from collections.abc import Mapping
from functools import cache, lru_cache
from itertools import product
from pathlib import Path
from typing import Any

from dloss_hf.concepts.checks import merged, named_parts, phrase_list
from dloss_hf.concepts.words import TOKEN, PhraseIndex, Words
from dloss_hf.files.errors import DlossError
from dloss_hf.files.versioned import read_versioned

ENGLISH_FILE = Path(__file__).parent / "data" / "rules" / "english.json"

NEGATION_BEFORE, NEGATION_AFTER = "negation_before", "negation_after"
NEGATION_UNTIL_VERB, NEGATION_OF_ONE_ITEM = "negation_until_verb", "negation_of_one_item"
NEGATION_ADJACENT = "negation_adjacent"
HEDGE_BEFORE, HEDGE_AFTER, ALTERNATIVE = "uncertainty_before", "uncertainty_after", "alternatives"
FALSE_TRIGGER, SCOPE_END, LIST_OPENER = "false_triggers", "scope_ends", "list_openers"
TRIGGER_KINDS = (
    NEGATION_BEFORE,
    NEGATION_AFTER,
    NEGATION_UNTIL_VERB,
    NEGATION_OF_ONE_ITEM,
    NEGATION_ADJACENT,
    HEDGE_BEFORE,
    HEDGE_AFTER,
    ALTERNATIVE,
    FALSE_TRIGGER,
    SCOPE_END,
    LIST_OPENER,
)
_COMPARISON_KINDS = ("false_comparisons", "earlier_studies", "comparisons", "changes", "comparison_modifiers")
_LISTS = (
    *TRIGGER_KINDS,
    *_COMPARISON_KINDS,
    "negative_answers",
    "uncertain_answers",
    "abnormal_words",
    "false_normal",
    "generic_findings",
    "and_words",
    "or_words",
    "with_words",
    "verbs",
    "prepositions",
    "landmarks",
    "linking_words",
    "known_finding_openings",
    "structures_named_by_place",
    "non_noun_endings",
    "list_item_openings",
    "catch_all_nouns",
    "assertive_openings",
    "assertive_endings",
    "pronouns",
    "filler_words",
    "adverbs",
    "open_words",
    "abbreviations",
    "foreign_words",
    "foreign_endings",
)
_SECTIONS = (
    "history",
    "comparison",
    "technique",
    "findings",
    "impression",
    "recommendation",
    "administrative",
)
_TABLES = ("sections", "anatomy")
_CHOICE = re.compile(r"\{([^{}]*)\}")


def expand_choices(phrase: str) -> list[str]:
    """Every reading of a phrase such as "not {seen|identified}". An empty choice makes it optional."""
    parts = [part.split("|") if at % 2 else [part] for at, part in enumerate(_CHOICE.split(phrase))]
    return ["".join(reading) for reading in product(*parts)]


class Rules:
    """One language's rules, ready for look-up."""

    def __init__(self, data: Mapping[str, Any]) -> None:
        self.language: str = data.get("language", "the rules' language")
        self.is_english = _is_english(data)
        self._spellings = [(re.compile(old), new) for old, new in data.get("spellings", {}).items()]
        self.fold = lru_cache(maxsize=100_000)(self._fold)
        self._data = data

        kinds: dict[Words, set[str]] = {}
        for kind in TRIGGER_KINDS:
            for words in self._phrases(kind):
                kinds.setdefault(words, set()).add(kind)
        self.triggers: PhraseIndex[frozenset[str]] = PhraseIndex()
        for words, found in kinds.items():
            self.triggers.setdefault(words, frozenset([FALSE_TRIGGER] if FALSE_TRIGGER in found else found))

        self.trigger_phrases = frozenset(kinds)
        self.comparisons: PhraseIndex[str] = PhraseIndex()
        for kind in _COMPARISON_KINDS:
            for words in self._phrases(kind):
                self.comparisons.setdefault(words, kind)

        self.negative_answers = self._phrases("negative_answers")
        self.uncertain_answers = self._phrases("uncertain_answers")
        self.abnormal_words = self._phrases("abnormal_words")
        self.false_normal = self._phrases("false_normal")
        self.generic_findings = self._phrases("generic_findings")
        self.and_words = self._words("and_words")
        self.or_words = self._words("or_words")
        self.with_words = self._words("with_words")
        self.verbs = self._words("verbs")
        self.prepositions = self._words("prepositions")
        self.landmarks = self._phrases("landmarks")
        self.linking_words = self._words("linking_words")
        self.known_finding_openings = self._phrases("known_finding_openings")
        self.structures_named_by_place = self._phrases("structures_named_by_place")
        self.list_item_openings = self._words("list_item_openings")
        self.catch_all_nouns = self._words("catch_all_nouns")
        self._non_noun_endings = tuple(data.get("non_noun_endings", ()))
        self.assertive_openings = self._words("assertive_openings")
        self.assertive_endings = self._words("assertive_endings")
        self.pronouns = self._words("pronouns")
        self.filler_words = self._words("filler_words")
        self.adverbs = self._words("adverbs")
        self.open_words = self._words("open_words")
        self.foreign_words: PhraseIndex[bool] = PhraseIndex()
        for words in self._phrases("foreign_words"):
            self.foreign_words.setdefault(words, True)
        self.foreign_endings = tuple(data.get("foreign_endings", ()))
        self.abbreviations = frozenset(word.casefold().rstrip(".") for word in data.get("abbreviations", ()))
        self.list_words = self.and_words | self.or_words | {",", "/"}
        self.separators = self.list_words | self.with_words | {"(", ")", "-", "\u2013", "\u2014"}
        self.common_words = self.and_words.union(
            self.or_words, self.with_words, self.verbs, self.prepositions, self.open_words
        )
        trigger_words = (word for words in kinds for word in words if word.isalpha())
        self.own_words = self.common_words.union(self.filler_words, trigger_words)

        self._non_nouns = self.filler_words.union(
            self.open_words, self.adverbs, self.pronouns, self.assertive_openings, self.assertive_endings
        )

        self.sections = {
            words: section
            for section, names in data.get("sections", {}).items()
            for words in self.readings(names)
        }
        # Each structure, under its plain name, with every way to name it.
        self.anatomy = {
            self.words(name): self.readings([name, *others])
            for name, others in data.get("anatomy", {}).items()
        }
        self.structures_named: dict[Words, list[Words]] = {}
        for structure, names in self.anatomy.items():
            for name in names:
                self.structures_named.setdefault(name, []).append(structure)

    def __reduce__(self) -> tuple[Any, ...]:
        return Rules, (self._data,)

    def may_be_noun(self, word: str) -> bool:
        return word.isalpha() and not (word in self._non_nouns or word.endswith(self._non_noun_endings))

    def words(self, phrase: str) -> Words:
        return tuple(map(self.fold, TOKEN.findall(phrase)))

    def readings(self, phrases: list[str] | tuple[str, ...]) -> frozenset[Words]:
        """The words of each phrase, with its choices written out."""
        readings = (self.words(reading) for phrase in phrases for reading in expand_choices(phrase))
        return frozenset(filter(None, readings))

    def _fold(self, token: str) -> str:
        """The form in which words are compared: letter case, plurals and spelling variants are gone."""
        word = unicodedata.normalize("NFKC", token).casefold().replace("\u2019", "'").replace("\u00ad", "")
        for old, new in self._spellings:
            word = old.sub(new, word)
        return word or token

    def _phrases(self, key: str) -> frozenset[Words]:
        return self.readings(self._data.get(key, ()))

    def _words(self, key: str) -> frozenset[str]:
        return frozenset(word for words in self._phrases(key) for word in words)


def checked_rules(custom: Any) -> dict[str, Any]:
    """A user's rules as plain data."""
    checked: dict[str, Any] = {}
    for key, value in named_parts(custom, "rules", (*_LISTS, *_TABLES, "spellings", "language")).items():
        what = f"rules/{key}"
        if key in _LISTS:
            value = list(phrase_list(value, what))
        elif key in _TABLES:
            parts = named_parts(value, what, _SECTIONS if key == "sections" else None).items()
            value = {name: list(phrase_list(phrases, f"{what}/{name}")) for name, phrases in parts}
        elif key == "spellings":
            value = dict(named_parts(value, what))
            for old, new in value.items():
                try:
                    re.sub(old, new, "")
                except (re.error, TypeError, IndexError) as error:
                    raise DlossError(
                        f"{what}: {old!r} to {new!r} is no valid replacement: {error}."
                    ) from error
        elif not isinstance(value, str):
            raise DlossError(f'{what} must be a name such as "German", not {value!r}.')
        checked[key] = value
    if not _is_english(checked) and not any(
        checked.get(kind) for kind in TRIGGER_KINDS if "negation" in kind
    ):
        raise DlossError(
            f"The rules for {checked['language']} replace the English ones but hold no negation, so every "
            f'finding would be present. Add "{NEGATION_BEFORE}" or "{NEGATION_AFTER}".'
        )
    return checked


def load_rules(custom: Mapping[str, Any] | None = None) -> Rules:
    """The English rules with `custom` added, or `custom` alone if it names another language."""
    return _compiled(json.dumps(custom) if custom else "{}")


@lru_cache(maxsize=16)
def _compiled(custom_json: str) -> Rules:
    custom = json.loads(custom_json)
    return Rules(merged(_english(), custom) if _is_english(custom) else custom)


def _is_english(rules: Mapping[str, Any]) -> bool:
    return rules.get("language", "English").casefold() in ("english", "en")


@cache
def _english() -> dict[str, Any]:
    return read_versioned(ENGLISH_FILE, "rules", 1)
