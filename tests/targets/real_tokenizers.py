from functools import cache

from transformers import AutoTokenizer

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
NAMES = [
    SMOLLM,
    "openai-community/gpt2",
    "google-t5/t5-small",
    "google-bert/bert-base-uncased",
    "FacebookAI/xlm-roberta-base",
]


@cache
def load(name):
    return AutoTokenizer.from_pretrained(name)
