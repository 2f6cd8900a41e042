"""One sample's labels, whichever file they came from."""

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
