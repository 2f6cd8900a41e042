"""The concepts of each organ, the phrases that state them, and the way to find those in a report."""

import hashlib
import json
import os
import tempfile
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cache
from pathlib import Path
from typing import Any

from dloss_hf.concepts.checks import merged, named_parts
from dloss_hf.concepts.content import OPTIONAL_KEYS, Organs, checked_content, name_key
from dloss_hf.concepts.language import language_warning
from dloss_hf.concepts.lexicon import Concept, Lexicon
from dloss_hf.concepts.mention import STATUSES, Mention
from dloss_hf.concepts.rules import Rules, load_rules
from dloss_hf.concepts.tagger import find_comparisons, find_organs, tag_text
from dloss_hf.files.errors import DlossError, did_you_mean, reworded
from dloss_hf.files.table_cells import shown_cell
from dloss_hf.files.versioned import read_versioned, write_versioned

VOCABULARY_FILE = "concept_vocabulary.json"
MAX_REPORT_CHARS = 2_000_000
BUNDLED = ("chest-xray", "abdominal-ct", "chest-ct")

_BUNDLED_FOLDER = Path(__file__).parent / "data" / "vocabularies"
_FORMAT, _VERSION = "vocabulary", 2
_FILE_KEYS = ("name", "description", "extends", "organs", "custom_tagger", *OPTIONAL_KEYS)

Tagger = Callable[[str], Iterable[Any]]


class ConceptVocabulary:
    """The findings to teach, as `{organ: {concept: [phrases]}}`.

    ```python
    neck = ConceptVocabulary({"thyroid": {"normal": ["unremarkable"], "goiter": ["goiter"]}})
    assert neck.tag("No goiter.")[0].status == "absent"
    chest = ConceptVocabulary.from_pretrained("chest-xray")
    ```

    A concept called `normal` holds an organ's normal wording. The other arguments are optional:

    - `organ_names`: `{organ: [more names for it or its parts]}`.
    - `aliases`: `{organ: {concept: [other names]}}`, such as a label file's column names.
    - `patterns`: `{organ: {concept: [{"sites": [...], "words": [...]}]}}`, for findings stated across words.
    - `includes`: `{organ: {concept: [narrower concepts]}}`. Where one of those is present, so is the concept.
    - `ignore`: longer phrases that hide a shorter one, as "joint effusion" hides "effusion".
    - `rules`: additions to the English rules, or the rules of another language.
    - `masks`: `{organ: [classes of a CT's masks]}`, in which `*` stands for any text, as in "rib_*".
    - `tagger`: a function from a text to its mentions, which replaces the rules.
    """

    def __init__(
        self,
        organs: Mapping[str, Mapping[str, Sequence[str]]],
        name: str = "custom",
        *,
        organ_names: Mapping[str, Sequence[str]] | None = None,
        aliases: Mapping[str, Mapping[str, Sequence[str]]] | None = None,
        patterns: Mapping[str, Mapping[str, Sequence[Mapping[str, Sequence[str]]]]] | None = None,
        includes: Mapping[str, Mapping[str, Sequence[str]]] | None = None,
        ignore: Sequence[str] | None = None,
        rules: Mapping[str, Any] | None = None,
        masks: Mapping[str, Sequence[str]] | None = None,
        tagger: Tagger | None = None,
    ) -> None:
        if not isinstance(name, str):
            raise DlossError(f"The vocabulary's name must be text, not {name!r}.")
        if tagger is not None and not callable(tagger):
            raise DlossError("tagger must be a function that takes a text and returns its mentions.")
        parts = (organ_names, aliases, patterns, includes, ignore, rules, masks)
        optional = dict(zip(OPTIONAL_KEYS, parts, strict=True))
        self.__setstate__({"name": name, "content": checked_content(organs, optional), "tagger": tagger})

    def __getstate__(self) -> dict[str, Any]:
        return {"name": self.name, "content": self._content, "tagger": self._tagger}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.name: str = state["name"]
        self._content: dict[str, Any] = state["content"]
        self._tagger: Tagger | None = state["tagger"]
        self._lexicon = Lexicon(self._content, load_rules(self._content.get("rules")))
        self._named = _concepts_by_name(self._content)

    def __repr__(self) -> str:
        concepts = sum(map(len, self.organs.values()))
        return f"ConceptVocabulary({self.name!r}, {len(self.organs)} organs, {concepts} concepts)"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, ConceptVocabulary) and self.__getstate__() == other.__getstate__()

    def __hash__(self) -> int:
        return hash(self.name)

    @property
    def organs(self) -> Organs:
        """`{organ: {concept: phrases}}`. To change it, use `extend`."""
        return self._content["organs"]

    def concepts(self) -> list[Concept]:
        """Every (organ, concept), normal ones too, in the order that the loss numbers them."""
        return [(organ, name) for organ, names in self.organs.items() for name in names]

    @property
    def rules(self) -> Rules:
        return self._lexicon.rules

    def tag(self, text: str, organ: str | None = None) -> list[Mention]:
        """The mentions in `text`, in order. `organ` owns wording that names no organ ("Unremarkable")."""
        check_report(text)
        organ = None if organ is None else self.find_organ(organ)
        if self._tagger is None:
            return tag_text(text, self._lexicon, organ)
        found = self._tagger(text)
        if not isinstance(found, Iterable) or isinstance(found, str | Mapping):
            raise DlossError(f"Your tagger must return a list of mentions, not a {type(found).__name__}.")
        mentions = (self._checked_mention(mention, len(text)) for mention in found)
        return sorted(mentions, key=lambda mention: (mention.start, mention.end))

    def organ_spans(self, text: str) -> list[tuple[str, int, int]]:
        """Each (organ, start, end) where `text` names an organ or a part of it."""
        check_report(text)
        return find_organs(text, self._lexicon)

    def comparison_spans(self, text: str) -> list[tuple[int, int]]:
        """Each (start, end) of wording that compares with an earlier study: "stable", "again seen"."""
        check_report(text)
        return find_comparisons(text, self._lexicon)

    def language_warning(self, texts: Iterable[str]) -> str | None:
        """A message if the reports seem not to be in the rules' language, and otherwise None."""
        if self._tagger is not None:
            return None
        return language_warning([texts] if isinstance(texts, str) else texts, self._lexicon)

    def find_organ(self, name: str) -> str:
        """The organ that `name` means, whatever its letter case: "Kidney" and "renal" are `kidneys`."""
        if name in self.organs:
            return name
        name = str(name)
        found = [organ for organ in self.organs if name_key(organ) == name_key(name)]
        found = found or list(dict.fromkeys(organ for organ, _, _ in find_organs(name, self._lexicon)))
        if len(found) == 1:
            return found[0]
        shown = shown_cell(name, like=self.organs)
        if found:
            raise DlossError(f"The organ {shown} could be {_either(found)} in {self.name!r}. Name one.")
        raise DlossError(
            f"The vocabulary {self.name!r} has no organ {shown}.{did_you_mean(name, self.organs)}"
        )

    def find_concept(self, name: str, organ: str | None = None) -> Concept:
        """The (organ, concept) that a concept's name, an alias or "organ/concept" means."""
        name = str(name)
        organ = None if organ is None else self.find_organ(organ)
        named = self._named.get(name_key(name), {})
        found = [concept for concept in named if organ in (None, concept[0])]
        found = [concept for concept in found if named[concept] == min(named[other] for other in found)]
        if len(found) == 1:
            return found[0]
        if found:
            choices = _either(["/".join(concept) for concept in found])
            raise DlossError(f"The concept {name!r} could be {choices} in {self.name!r}. Write one of those.")
        valid = [
            f"{owner}/{concept}" if "/" in name else concept
            for owner in ([organ] if organ else self.organs)
            for concept in self.organs[owner]
        ]
        wanted = shown_cell(name, like=valid) + (f" for the organ {organ!r}" if organ else "")
        raise DlossError(f"The vocabulary {self.name!r} has no concept {wanted}.{did_you_mean(name, valid)}")

    def mask_classes(self) -> dict[str, list[str]]:
        """The mask classes that make each organ: its `masks`, or a bundled organ's of that name."""
        listed = bundled_masks() | {name_key(k): v for k, v in self._content.get("masks", {}).items()}
        if lacking := [organ for organ in self.organs if not listed.get(name_key(organ))]:
            raise DlossError(
                f"The vocabulary {self.name!r} does not say which mask classes make {_either(lacking)}. Add "
                f'"masks": {{"{lacking[0]}": ["CLASS", ...]}} to it, or embed whole scans with --crop scan.'
            )
        return {organ: list(listed[organ]) for organ in map(name_key, self.organs)}

    def extend(
        self,
        organs: Mapping[str, Mapping[str, Sequence[str]]] | None = None,
        name: str | None = None,
        *,
        tagger: Tagger | None = None,
        **additions: Any,
    ) -> "ConceptVocabulary":
        """A new vocabulary with more organs, concepts or phrases, or more of any optional part."""
        named_parts(additions, "extend", OPTIONAL_KEYS)
        respelled = {}
        for organ, concepts in named_parts(organs or {}, "organs").items():
            organ = _known_spelling(organ, self.organs)
            respelled[organ] = {
                _known_spelling(concept, self.organs.get(organ, {})): phrases
                for concept, phrases in named_parts(concepts, f"The organ {organ!r}").items()
            }
        content = merged(self._content, {"organs": respelled, **additions})
        return type(self)(name=name or self.name, tagger=tagger or self._tagger, **content)

    def fingerprint(self) -> str:
        """A short hash that changes with anything in the vocabulary but its name and its `masks`."""
        content = {key: part for key, part in self._content.items() if key != "masks"}
        described = json.dumps([content, self._tagger_name])
        return hashlib.sha256(described.encode()).hexdigest()[:16]

    @classmethod
    def from_pretrained(cls, source: str | Path, *, tagger: Tagger | None = None) -> "ConceptVocabulary":
        """Load a bundled vocabulary by name, a JSON file, a folder that holds one, or a Hub repository."""
        path = _locate(source)
        content = read_versioned(path, _FORMAT, _VERSION)
        with reworded(f"{path}: "):
            return cls._from_content(content, path, tagger)

    @classmethod
    def _from_content(cls, content: dict[str, Any], path: Path, tagger: Tagger | None) -> "ConceptVocabulary":
        content = (
            {name_key(key).replace(" ", "_"): value for key, value in content.items()}
            if any(name_key(key) in ("organs", "extends", "name") for key in content)
            else {"organs": content}
        )
        named_parts(content, "The file", _FILE_KEYS)
        content.pop("description", None)
        if (function := content.pop("custom_tagger", None)) and tagger is None:
            raise DlossError(
                f"This vocabulary was used with its own tagger, {function}, which a file cannot hold. "
                "Pass it again: ConceptVocabulary.from_pretrained(path, tagger=...). To use the built-in "
                'rules instead, delete the "custom_tagger" line.'
            )
        name = content.pop("name", path.stem)
        organs = content.pop("organs", {})
        if (base := content.pop("extends", None)) is None:
            return cls(organs, name, tagger=tagger, **content)
        if base not in BUNDLED:
            raise DlossError(f'"extends" must be {_either(BUNDLED)}, not {base!r}.')
        return cls.from_pretrained(base).extend(organs, name, tagger=tagger, **content)

    def save_pretrained(self, directory: str | Path) -> Path:
        """Write `concept_vocabulary.json`, which stands alone, into `directory`."""
        payload = {"name": self.name, **self._content}
        if self._tagger is not None:
            payload["custom_tagger"] = self._tagger_name
        if Path(directory).is_file():
            raise DlossError(f"{directory} is a file. Give the folder to save {VOCABULARY_FILE} in.")
        path = Path(directory) / VOCABULARY_FILE
        write_versioned(path, _FORMAT, _VERSION, payload)
        return path

    def push_to_hub(self, repo_id: str, private: bool = True, token: str | None = None) -> str:
        """Upload the vocabulary's file alone. A new repository is private unless `private=False`."""
        from dloss_hf.files.hub import push_files

        with tempfile.TemporaryDirectory() as folder:
            files = {VOCABULARY_FILE: self.save_pretrained(folder)}
            return push_files(repo_id, files, private=private, token=token, commit_message="Add vocabulary")

    @property
    def _tagger_name(self) -> str | None:
        if self._tagger is None:
            return None
        return getattr(self._tagger, "__qualname__", type(self._tagger).__name__)

    def _checked_mention(self, mention: Any, length: int) -> Mention:
        fields = ("organ", "concept", "start", "end", "status")
        implied = isinstance(mention, Mention) and mention.implied
        try:
            if isinstance(mention, Mapping):
                mention = [mention[field] for field in fields]
            elif not isinstance(mention, list | tuple):
                mention = [getattr(mention, field) for field in fields]
            organ, concept, start, end, status = mention
            is_inside = 0 <= start < end <= length
        except (AttributeError, KeyError, TypeError, ValueError) as error:
            raise DlossError(f"Each mention from your tagger needs {', '.join(fields)}.") from error
        if status not in STATUSES:
            raise DlossError(f"Your tagger gave the status {status!r}. It must be {_either(STATUSES)}.")
        if not is_inside:
            raise DlossError(f"Your tagger gave the span {start} to {end} in a text of {length} characters.")
        return Mention(*self.find_concept(concept, organ), int(start), int(end), status, implied)


def as_vocabulary(concepts: "str | Path | ConceptVocabulary") -> ConceptVocabulary:
    if isinstance(concepts, ConceptVocabulary):
        return concepts
    if isinstance(concepts, Mapping):
        return ConceptVocabulary(concepts)
    if not isinstance(concepts, str | Path):
        raise DlossError(f"concepts must be {_either(BUNDLED)}, a path, a Hub id or a ConceptVocabulary.")
    return ConceptVocabulary.from_pretrained(concepts)


def _locate(source: str | Path) -> Path:
    typed = name_key(str(source)).replace(" ", "")
    for name in BUNDLED:
        if isinstance(source, str) and typed == name.replace("-", ""):
            return _BUNDLED_FOLDER / f"{name}.json"
    path = Path(os.path.expanduser(source))
    if path.is_file():
        return path
    if not path.exists() and (path.suffix == ".json" or "/" not in str(source)):
        raise DlossError(
            f"The vocabulary {str(source)!r} is no file or folder, and the bundled ones are "
            f"{', '.join(BUNDLED)}.{'' if path.suffix else did_you_mean(str(source), BUNDLED)}"
        )
    from dloss_hf.files.hub import fetch_file

    return fetch_file(path if path.exists() else source, VOCABULARY_FILE)


@cache
def bundled_masks() -> dict[str, Sequence[str]]:
    """The mask classes of every organ of the bundled CT vocabularies."""
    files = [read_versioned(_locate(name), _FORMAT, _VERSION) for name in BUNDLED]
    return {organ: classes for content in files for organ, classes in content.get("masks", {}).items()}


def _concepts_by_name(content: Mapping[str, Any]) -> dict[str, dict[Concept, int]]:
    """Each name with its concepts, ranked: a concept's own name, then an alias, then one of its phrases."""
    named: dict[str, dict[Concept, int]] = {}
    for organ, concepts in content["organs"].items():
        for concept, phrases in concepts.items():
            aliases = content.get("aliases", {}).get(organ, {}).get(concept, ())
            for rank, names in enumerate(([concept], aliases, phrases)):
                for name in names:
                    for key in (name, f"{organ}/{name}"):
                        named.setdefault(name_key(key), {}).setdefault((organ, concept), rank)
    return named


def _known_spelling(name: str, known: Iterable[str]) -> str:
    return next((other for other in known if name_key(other) == name_key(name)), name)


def _either(names: Sequence[str]) -> str:
    quoted = [repr(name) for name in names]
    return " or ".join(filter(None, [", ".join(quoted[:-1]), quoted[-1]]))


def check_report(text: str, limit: int = MAX_REPORT_CHARS) -> None:
    if not isinstance(text, str):
        raise DlossError(f"A report must be text, not a {type(text).__name__}.")
    if len(text) > limit:
        raise DlossError(
            f"The report has {len(text):,} characters, and the limit is {limit:,}. "
            "Check that it is one report."
        )
