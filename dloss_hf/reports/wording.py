"""The words that reports use around their findings. All of it is data: see `data/english.json`."""

from collections.abc import Iterable, Sequence
from functools import lru_cache
from pathlib import Path

from dloss_hf.concepts.rules import Rules
from dloss_hf.concepts.words import PhraseIndex, Words
from dloss_hf.files.versioned import read_versioned

_FILE = Path(__file__).parent / "data" / "english.json"


class Wording:
    """The lists of the data file, in the form in which `rules` compares words."""

    def __init__(self, rules: Rules) -> None:
        data = read_versioned(_FILE, "report-wording", 1)

        def words(key: str) -> frozenset[str]:
            return frozenset(word for phrase in rules.readings(data[key]) for word in phrase)

        def phrases(key: str) -> PhraseIndex[bool]:
            return _index(rules.readings(data[key]))

        self.placeholders = rules.readings(data["placeholders"])
        self.advice = phrases("advice")
        self.procedure = phrases("procedure")
        self.earlier_study = phrases("earlier_study")
        self.this_study = phrases("this_study")
        self.limitations = phrases("limitations")
        self.landmarks = phrases("landmarks")
        self.landmarks_within = words("landmarks_within")
        self.false_names = phrases("false_names")
        self.surgical_sites = phrases("surgical_sites")
        self.digestive_organs = frozenset(data["digestive_organs"])
        self.digestive_contents = words("digestive_contents")
        self.usual_organs = {rules.fold(word): organ for word, organ in data["usual_organs"].items()}
        self.regions = phrases("regions")
        self.not_abnormal = phrases("not_abnormal")
        self.abnormal = phrases("abnormal_words")
        self.other_structures = _index([*rules.readings(data["other_structures"]), *rules.structures_named])
        self.neighbours = words("neighbours")
        self.back_references = words("back_references")
        self.sides = words("sides")
        self.list_modifiers = words("list_modifiers")
        self.list_nouns = words("list_nouns")
        self.descriptions = words("descriptions").union(
            words("extreme"), rules.assertive_openings, rules.filler_words
        )
        self.no_phrases = phrases("no_phrases")
        self.vague = words("vague")
        self.extreme = words("extreme")
        self.normal = words("normal_words")
        self.removed = words("removed")
        self.neutral = words("neutral_words").union(rules.verbs, rules.prepositions, rules.separators)
        self.abnormal_endings = tuple(data["abnormal_endings"])
        self.singular_verbs: dict[str, str] = data["singular_verbs"]
        self.filling_states: dict[str, list[str]] = data["filling_states"]

        self.largest_normal_mm: PhraseIndex[float] = PhraseIndex()
        for name, size in data["largest_normal_mm"].items():
            for reading in rules.readings([name]):
                self.largest_normal_mm.setdefault(reading, size)

        # Words that stand for organs without naming them, with those organs' plain names.
        self.indirect_names: PhraseIndex[Sequence[str]] = PhraseIndex()
        for name, organs in data["organ_groups"].items():
            for reading in rules.readings([name]):
                self.indirect_names.setdefault(reading, organs)
        for organ, parts in data["organ_parts"].items():
            for reading in rules.readings(parts):
                self.indirect_names.setdefault(reading, [organ])


@lru_cache(maxsize=16)
def wording_for(rules: Rules) -> Wording:
    return Wording(rules)


def _index(phrases: Iterable[Words]) -> PhraseIndex[bool]:
    index: PhraseIndex[bool] = PhraseIndex()
    for phrase in phrases:
        index.setdefault(phrase, True)
    return index
