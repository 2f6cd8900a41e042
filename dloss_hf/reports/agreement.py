"""How well the tagger agrees with labels that a user already has."""

from collections import Counter
from collections.abc import Collection, Mapping
from typing import Any

from dloss_hf.concepts.lexicon import Concept
from dloss_hf.concepts.mention import PRESENT, Mention
from dloss_hf.concepts.sentences import sentence_spans
from dloss_hf.concepts.vocabulary import ConceptVocabulary


class Agreement:
    """`counts` holds, for each concept, the reports by (labelled present, tagged present)."""

    def __init__(self, vocabulary: ConceptVocabulary, *, keep_sentences: bool = False) -> None:
        self._vocabulary, self._keep_sentences = vocabulary, keep_sentences
        self.counts: dict[Concept, Counter[tuple[bool, bool]]] = {}
        self.disagreements: list[dict[str, Any]] = []

    def add(
        self, name: str, text: str, mentions: Collection[Mention], labels: Mapping[Concept, bool]
    ) -> None:
        present = {(found.organ, found.concept) for found in mentions if found.status == PRESENT}
        for concept, label in labels.items():
            self.counts.setdefault(concept, Counter())[label, concept in present] += 1
            if self._keep_sentences and label != (concept in present):
                own = [found for found in mentions if (found.organ, found.concept) == concept]
                own = [found for found in own if label or found.status == PRESENT]
                spans = sentence_spans(text, self._vocabulary.rules)
                sentences = [text[a:b] for a, b in spans if not own or any(a <= m.start < b for m in own)]
                tagged = " and ".join(sorted({found.status for found in own})) or "not mentioned"
                row = {"id": name, "concept": "/".join(concept), "label": int(label), "tagger": tagged}
                self.disagreements.append({**row, "sentences": sentences})


def scores(outcomes: Counter[tuple[bool, bool]]) -> dict[str, float]:
    """Percentages from the counts of (labelled present, tagged present)."""
    hit, missed, invented = outcomes[True, True], outcomes[True, False], outcomes[False, True]
    return {
        "positives": hit + missed,
        "precision": round(100 * hit / max(1, hit + invented), 1),
        "recall": round(100 * hit / max(1, hit + missed), 1),
        "f1": round(200 * hit / max(1, 2 * hit + missed + invented), 1),
    }
