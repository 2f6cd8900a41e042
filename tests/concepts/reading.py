"""A compact way to state what a report should give."""

from functools import cache

from dloss_hf import ConceptVocabulary

bundled = cache(ConceptVocabulary.from_pretrained)
SIGNS = {"present": "+", "absent": "-", "uncertain": "?"}


def findings(vocabulary, text):
    """The named findings, as "+edema, -pneumothorax"."""
    mentions = [found for found in vocabulary.tag(text) if found.concept != "normal" and not found.implied]
    return ", ".join(dict.fromkeys(SIGNS[found.status] + found.concept for found in mentions))


def by_organ(vocabulary, text, organ=None):
    """Every mention, as "+liver/normal, -kidneys/stone"."""
    mentions = vocabulary.tag(text, organ)
    return ", ".join(
        dict.fromkeys(f"{SIGNS[found.status]}{found.organ}/{found.concept}" for found in mentions)
    )
