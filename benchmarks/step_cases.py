"""The models and rows that `step.py` times."""

import csv
import random
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import peft
import torch
import transformers as hf
from PIL import Image

from dloss_hf import ConceptVocabulary
from dloss_hf.models.tiny_tokenizer import train_tokenizer

SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"


@dataclass(frozen=True)
class Shape:
    """By default, Qwen2.5-0.5B's."""

    batch: int = 2
    prompt: int = 128
    report: int = 64
    layers: int = 24
    vocabulary: int = 151_936
    concept_copies: int = 1
    dtype: str = "float32"


# Two layers keep the tenfold cases within a small machine's memory, and leave the head whole.
_SHALLOW = Shape(layers=2)
SHAPES = {
    "qwen": Shape(),
    "qwen-gpu": Shape(batch=8, prompt=1024, report=128, dtype="bfloat16"),
    "shallow": _SHALLOW,
    "shallow-10x-length": replace(_SHALLOW, prompt=1280, report=640),
    "shallow-10x-concepts": replace(_SHALLOW, concept_copies=10),
    "shallow-10x-vocabulary": replace(_SHALLOW, vocabulary=1_519_360),
}
CASES = [*SHAPES, "smolvlm"]


@dataclass(frozen=True)
class Case:
    model: Any
    processing: Any
    concepts: ConceptVocabulary
    rows: list[dict[str, Any]]
    collate: Callable[[Any], Any]
    batch: int


def build_case(name: str, steps: int, data: Path | None) -> Case:
    hf.set_seed(0)
    if name in SHAPES:
        return _random_decoder(SHAPES[name], steps)
    if data is None:
        raise SystemExit("The smolvlm case needs --data, a folder with Open-i's reports.csv and images.")
    return _smolvlm(data, steps)


def _random_decoder(shape: Shape, steps: int) -> Case:
    concepts = _copied_concepts(shape.concept_copies)
    phrases = [phrase for organ in concepts.organs.values() for own in organ.values() for phrase in own]
    openings = ["There is", "There is no", "No evidence of", "Stable mild"]
    tokenizer = train_tokenizer([*phrases, *openings])
    prompt = [tokenizer.convert_tokens_to_ids("<image>")] * (shape.prompt - 2) + tokenizer.encode(
        "<end><assistant>"
    )
    rows = []
    for _ in range(steps * shape.batch):
        text = "".join(f" {random.choice(openings)} {random.choice(phrases)}." for _ in range(shape.report))
        report = tokenizer.encode(text)[: shape.report]
        rows.append({"input_ids": prompt + report, "labels": [-100] * shape.prompt + report})
    config = hf.Qwen2Config(
        vocab_size=shape.vocabulary,
        hidden_size=896,
        intermediate_size=4864,
        num_hidden_layers=shape.layers,
        num_attention_heads=14,
        num_key_value_heads=2,
        tie_word_embeddings=True,
        use_cache=False,
    )
    model = hf.AutoModelForCausalLM.from_config(config, dtype=getattr(torch, shape.dtype))
    collate = hf.DataCollatorForSeq2Seq(tokenizer)
    return Case(_with_lora(model, "all-linear"), tokenizer, concepts, rows, collate, shape.batch)


def _copied_concepts(copies: int) -> ConceptVocabulary:
    """The chest X-ray vocabulary, with made-up concepts added until it has `copies` times as many."""
    organs = ConceptVocabulary.from_pretrained("chest-xray").organs
    grown: dict[str, dict[str, list[str]]] = {}
    for organ, concepts in organs.items():
        words = [
            "".join(random.choices("bcdfgklmprtaeiou", k=10)) for _ in range((copies - 1) * len(concepts))
        ]
        grown[organ] = {**{name: list(own) for name, own in concepts.items()}, **{w: [w] for w in words}}
    return ConceptVocabulary(grown, name="benchmark")


def _smolvlm(data: Path, steps: int, batch: int = 2) -> Case:
    with (data / "reports.csv").open(encoding="utf-8-sig", newline="") as stream:
        rows = [row for row in csv.DictReader(stream) if row["image"] and row["findings"]][: steps * batch]
    processor = hf.AutoProcessor.from_pretrained(SMOLVLM, do_image_splitting=False)
    question = {
        "role": "user",
        "content": [{"type": "image"}, {"type": "text", "text": "Write the findings."}],
    }
    prompt = processor.apply_chat_template([question], add_generation_prompt=True)

    def collate(rows: list[dict[str, str]]) -> Any:
        images = [[Image.open(data / row["image"]).convert("RGB")] for row in rows]
        texts = [f"{prompt} {row['findings']}<end_of_utterance>" for row in rows]
        inputs = processor(text=texts, images=images, padding=True, padding_side="right", return_tensors="pt")
        inputs["labels"] = inputs["input_ids"].masked_fill(inputs["attention_mask"] == 0, -100)
        inputs["labels"][:, :prompt_length] = -100
        return inputs

    prompt_length = len(processor(text=prompt, images=[Image.new("RGB", (64, 64))])["input_ids"][0])
    model = hf.AutoModelForImageTextToText.from_pretrained(SMOLVLM, dtype="float32")
    for weight in model.parameters():
        weight.data = weight.data.clone()  # Weights that are only mapped would count as the step's memory.
    model = _with_lora(model, r".*text_model.*_proj")
    return Case(model, processor, ConceptVocabulary.from_pretrained("chest-xray"), rows, collate, batch)


def _with_lora(model: Any, modules: str) -> Any:
    return peft.get_peft_model(model, peft.LoraConfig(r=16, target_modules=modules))
