"""Prompts that were left in the labels, where nothing marks the start of the report."""

import re

from dloss_hf.files.errors import DlossError
from dloss_hf.targets.answers import Answer

_SENTENCE_START = r"(?:^|[\n.!?:>\]#*])[ \t]*"
_PROMPT_WORDING = re.compile(
    rf"{_SENTENCE_START}(?:please |can you |could you )?"
    r"(?:describe|write|generate|produce|draft|compose|summari[sz]e|interpret|analy[sz]e|caption|you are"
    r"|what (?:is|are|do|does)|(?:provide|give|create|list) (?:me|an?|the|all)\b[^.\n]{0,40}"
    r"(?:report|description|findings|impression|caption))\b"
    rf"|{_SENTENCE_START}(?:user|human|assistant|gpt|instruction|prompt|q)[ \t]*:"
    r"|\S\s*[\n.!?>\]#]\s*(?:answer|response|report|output|a)[ \t]*:|\?\s+(?:findings|impression)[ \t]*:"
    r"|\[/?INST\]|<\|?(?:user|assistant)\|?>",
    re.IGNORECASE,
)


def holds_prompt(answer: Answer) -> bool:
    """Whether nothing marks where the report starts, and the labels read like an instruction."""
    return answer.begins_example and bool(_PROMPT_WORDING.search(answer.text))


def refuse_prompts_in_labels(prompted: int, rows: int) -> None:
    if prompted and 2 * prompted >= rows:
        raise DlossError(
            f"In {prompted} of {rows} sampled answers the labels hold a prompt as well as the report, and no "
            "chat template says where the report starts, so the prompt's words would be taught as findings. "
            "Give the text that ends your prompt, as in DiagnosticLossConfig(response_template='Answer:'), "
            "or set the prompt's labels to -100."
        )
