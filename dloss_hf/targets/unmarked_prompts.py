"""Prompts that were left in the labels, where nothing marks the start of the report."""

import os
import re
from collections.abc import Sequence

from dloss_hf.concepts.mention import NORMAL, PRESENT
from dloss_hf.concepts.vocabulary import ConceptVocabulary
from dloss_hf.files.errors import DlossError
from dloss_hf.targets.answers import Answer

_SENTENCE_START = r"(?:^|[\n.!?:>\]#*])[ \t]*"
_REQUEST = (
    r"describe|write|generate|produce|draft|compose|summari[sz]e|interpret|analy[sz]e|caption|you are"
    r"|what (?:is|are|do|does)"
    r"|(?:provide|give|create|list) (?:me|an?|the|all)\b[^.\n]{0,40}(?:report|description|findings)"
    r"|(?:identify|evaluate|assess|examine|detect|review|look at|given)\b[^.\n]{0,60}"
    r"\bth(?:is|ese) (?:\w+ )?(?:x-?ray|image|radiograph|scan|picture)s?"
)
_PROMPT_WORDING = re.compile(
    rf"{_SENTENCE_START}(?:please |can you |could you )?(?:{_REQUEST})\b"
    rf"|{_SENTENCE_START}(?:user|human|assistant|gpt|instruction|prompt|q)[ \t]*:"
    r"|\S\s*[\n.!?>\]#]\s*(?:answer|response|report|output|a)[ \t]*:"
    r"|^\s*(?:is there|are there|does th)[^.\n]*\?|\[/?INST\]|<\|?(?:user|assistant)\|?>",
    re.IGNORECASE,
)
_DIFFERENT_REPORTS = 6


def holds_prompt(answer: Answer) -> bool:
    """Whether nothing marks where the report starts, and the labels read like an instruction."""
    return answer.begins_example and bool(_PROMPT_WORDING.search(answer.text))


def count_shared_openings(answers: Sequence[Answer], vocabulary: ConceptVocabulary) -> int:
    """How many answers open with the very same finding, if all do. Only a prompt is that constant."""
    texts = [answer.text for answer in answers if answer.begins_example]
    if len(set(texts)) < _DIFFERENT_REPORTS:
        return 0
    opening = vocabulary.tag(os.path.commonprefix(texts))  # noqa: RUF071
    return len(texts) * any(mention.status == PRESENT and mention.concept != NORMAL for mention in opening)


def refuse_prompts_in_labels(prompted: int, rows: int) -> None:
    if prompted and 2 * prompted >= rows:
        raise DlossError(
            f"In {prompted} of {rows} sampled answers the labels hold a prompt as well as the report, and no "
            "chat template says where the report starts, so the prompt's words would be taught as findings. "
            "Give the text that ends your prompt, as in DiagnosticLossConfig(response_template='Answer:'), "
            "or set the prompt's labels to -100."
        )
