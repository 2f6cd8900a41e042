"""Mined phrases grouped into concepts by a language model, as in the paper."""

import json
from collections.abc import Collection
from typing import Any

from dloss_hf.concepts.content import name_key
from dloss_hf.concepts.mention import NORMAL
from dloss_hf.concepts.vocabulary import ConceptVocabulary
from dloss_hf.files.errors import DlossError
from dloss_hf.reports.llm_client import MALFORMED, LlmClient, NoAnswer, strict_object
from dloss_hf.reports.mining import Phrases, Proposals

_TASK = """You build a vocabulary of radiology findings. The user gives an organ, its known concepts, and \
phrases from reports. Reply with one JSON object that has a key for each phrase. Its value is the name of \
the finding that the phrase states: a known concept if the phrase is a synonym of it, or else a short new \
name, the same for phrases that mean the same. It is null if the phrase names no finding."""
_LONGEST_NAME = 60
_NAME_OR_NULL = {"anyOf": [{"type": "null"}, {"type": "string"}]}


def group_with_llm(phrases: Phrases, vocabulary: ConceptVocabulary, llm: LlmClient) -> Proposals:
    """Only the phrases are sent, never a report. Those that name no finding are left out."""

    def question(organ: str) -> dict[str, list[str]]:
        known = [concept for concept in vocabulary.organs.get(organ, ()) if concept != NORMAL]
        text = json.dumps({"organ": organ, "known concepts": known, "phrases": list(phrases[organ])})
        schema = strict_object(dict.fromkeys(phrases[organ], _NAME_OR_NULL))
        return llm.ask(_TASK, text, schema, lambda reply: _checked_groups(reply, phrases[organ], known))

    proposals: Proposals = {}
    for organ, groups in list(llm.map(question, phrases)):
        if isinstance(groups, NoAnswer):
            raise DlossError(f"The phrases of {organ!r} were not grouped, so nothing was written: {groups}.")
        if groups:
            proposals[organ] = groups
    return proposals


def _checked_groups(reply: Any, phrases: Collection[str], known: list[str]) -> dict[str, list[str]]:
    if not isinstance(reply, dict) or reply.keys() != set(phrases):
        raise NoAnswer(MALFORMED)
    spellings = {name_key(concept): concept for concept in known}
    groups: dict[str, list[str]] = {}
    for phrase, name in reply.items():
        if name is None:
            continue
        if (
            not isinstance(name, str)
            or not 0 < len(name_key(name)) <= _LONGEST_NAME
            or not name.isprintable()
        ):
            raise NoAnswer(MALFORMED)
        # These phrases come from abnormal rows, and normal wording must not be guessed from them.
        if name_key(name) != NORMAL:
            concept = spellings.setdefault(name_key(name), name_key(name).replace("/", "or"))
            groups.setdefault(concept, []).append(phrase)
    return groups
