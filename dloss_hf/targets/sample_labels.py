"""One sample's labels, whichever file they came from."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

# (organ, concept) to its weight
WeightedConcepts = dict[tuple[str, str], float]


@dataclass(frozen=True)
class SampleLabels:
    supported: WeightedConcepts
    unsupported: WeightedConcepts
    organ: str | None = None
    weight: float = 1.0

    def row_keys(self, organ: str | None = None) -> dict[str, Any]:
        """The collator's optional row keys, for the whole sample or for one organ of it."""
        organ = organ or self.organ
        keys: dict[str, Any] = {"organ": organ} if organ else {}
        for side, concepts in (("supported", self.supported), ("unsupported", self.unsupported)):
            kept = {key: weight for key, weight in concepts.items() if organ in (None, key[0])}
            keys[side] = [concept if organ else f"{home}/{concept}" for home, concept in kept]
            keys[f"{side}_weights"] = list(kept.values())
        return {**keys, "sample_weight": self.weight}


def find_labels(samples: Mapping[str, SampleLabels], *ids: str) -> SampleLabels | None:
    """The labels of the first id that has any."""
    # MIMIC-CXR calls one study s50414267 among its reports and 50414267 among its labels.
    spellings = (spelling for id in ids for spelling in (id, re.sub(r"^s(?=\d{8}$)", "", id)))
    return next((samples[spelling] for spelling in spellings if spelling in samples), None)
