"""Writing one batch of reports, with any model whose collator can build prompts."""

import sys
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, Protocol, runtime_checkable

import torch

from dloss_hf.data.examples import ExampleLike
from dloss_hf.files.errors import DlossError, require
from dloss_hf.generation.findings import read_guide
from dloss_hf.generation.finished_rows import skipping_finished_rows
from dloss_hf.generation.guide import Guide
from dloss_hf.heads.cache_folder import CacheFolder
from dloss_hf.heads.image_cache import ImageCache

_FEWEST_ROWS, _MOST_ROWS, _PROMPT_TOKENS_IN_A_BATCH = 16, 32, 1024


@runtime_checkable
class PromptCollator(Protocol):
    tokenizer: Any
    stop_token_id: int
    max_report_tokens: int

    def __call__(self, examples: Sequence[ExampleLike]) -> dict[str, torch.Tensor]:
        """A training batch."""

    def prompts(self, examples: Sequence[ExampleLike]) -> dict[str, torch.Tensor]:
        """The arguments of `generate`, with `input_ids` [B, T] padded on the left."""


@dataclass(frozen=True)
class Decoding:
    """Greedy or beam search, so that a model always gives the same report for the same image."""

    batch_size: int | None = None  # default: see `rows_in_a_batch`
    max_new_tokens: int | None = None  # default: the longest report that training kept, and its end token
    num_beams: int = 1
    no_repeat_ngram_size: int = 0
    guide: str | None = None  # "f1", "precision=P" or "recall=R"

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            least = 0 if name == "no_repeat_ngram_size" else 1
            if name != "guide" and value is not None and value < least:
                raise DlossError(f"{name} must be at least {least}, not {value}.")
        if self.guide is not None:
            read_guide(self.guide)
            require(self.num_beams == 1, "A guide steers one report for each row. Leave out the beams.")

    def rows_in_a_batch(self, collator: PromptCollator, example: ExampleLike) -> int:
        """A step reads every weight however few its rows, so more are taken where they need little memory."""
        if self.batch_size or self.num_beams > 1:
            return self.batch_size or _FEWEST_ROWS
        fitting = _PROMPT_TOKENS_IN_A_BATCH // collator.prompts([example])["input_ids"].shape[1]
        return min(max(fitting, _FEWEST_ROWS), _MOST_ROWS)


def open_image_cache(model: Any, folder: str | Path, limit_gb: float) -> ImageCache:
    return ImageCache(
        model, CacheFolder(folder, limit_gb, partial(print, file=sys.stderr)), is_training=False
    )


class WrittenReport(NamedTuple):
    text: str
    is_cut: bool  # by `max_new_tokens`, before the model ended it
    findings: dict[str, Any]  # from a guide: the "probabilities", and those that it has "chosen"


@torch.no_grad()
def write_batch(
    model: Any,
    collator: PromptCollator,
    batch: dict[str, torch.Tensor],
    decoding: Decoding,
    cache: ImageCache | None = None,
    guide: Guide | None = None,
    organs: Sequence[str | None] = (),
) -> list[WrittenReport]:
    """`batch` is from `collator.prompts`. A `guide` needs each row's organ, or None for a whole report.

    The model is left in the mode, training or not, that it was in.
    """
    stops = sorted({collator.stop_token_id, collator.tokenizer.eos_token_id} - {None})
    weight = model.get_input_embeddings().weight
    batch = {name: tensor.to(weight.device) for name, tensor in batch.items()}
    is_half = weight.dtype in (torch.float16, torch.bfloat16)

    def first_logits() -> torch.Tensor:
        only_logits = {"max_new_tokens": 1, "output_logits": True, "return_dict_in_generate": True}
        return model.generate(**batch, **only_logits, pad_token_id=collator.tokenizer.pad_token_id).logits[0]

    was_training = model.training
    model.eval()
    try:
        with (
            # Trained weights stay in float32 beside a half-precision base.
            torch.autocast(weight.device.type, dtype=weight.dtype if is_half else None, enabled=is_half),
            cache.serving(first_logits) if cache else nullcontext(),
            skipping_finished_rows(model, stops) if decoding.num_beams == 1 else nullcontext(),
            guide.watching(model, batch, organs, collator.tokenizer, stops)
            if guide
            else nullcontext() as guided,
        ):
            output = model.generate(
                **batch,
                do_sample=False,
                use_cache=True,
                num_beams=decoding.num_beams,
                max_new_tokens=decoding.max_new_tokens or collator.max_report_tokens + 1,
                no_repeat_ngram_size=decoding.no_repeat_ngram_size,
                eos_token_id=stops,
                **({"logits_processor": [guided]} if decoding.guide else {}),
                pad_token_id=collator.tokenizer.pad_token_id,
            )
    finally:
        model.train(was_training)
    start = 1 if model.config.is_encoder_decoder else batch["input_ids"].shape[1]
    rows = output[:, start:].tolist()
    kept, findings = guided.results(rows) if guided else (rows, [{} for _ in rows])
    return [
        WrittenReport(text.strip(), set(stops).isdisjoint(ids), own)
        for text, ids, own in zip(
            collator.tokenizer.batch_decode(kept, skip_special_tokens=True), rows, findings, strict=True
        )
    ]
