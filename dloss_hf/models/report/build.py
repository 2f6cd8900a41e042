"""A new report model and its tokenizer, from plain settings and the training examples."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from transformers import CONFIG_MAPPING, AutoModelForCausalLM, AutoTokenizer
from transformers.pytorch_utils import Conv1D

from dloss_hf.concepts.vocabulary import ConceptVocabulary, as_vocabulary
from dloss_hf.data.examples import ExampleLike
from dloss_hf.files.errors import DlossError
from dloss_hf.imaging.store import FeatureStore
from dloss_hf.models.loading import loading
from dloss_hf.models.lora import layers_to_adapt
from dloss_hf.models.report.alignment import align_projector, findings_of
from dloss_hf.models.report.collator import features_of, prompt_of
from dloss_hf.models.report.config import ReportConfig
from dloss_hf.models.report.model import ReportModel
from dloss_hf.models.report.small_decoder import small_decoder, train_tokenizer

SMALL_DECODER = "small"
_STATISTICS_SAMPLE = 4096
# So few vectors are pooled views (class token, quadrants), each with a distribution of its own.
_MOST_POOLED_VECTORS = 8


def build_report_model(
    examples: Sequence[ExampleLike],
    store: FeatureStore | None = None,
    *,
    decoder: str = SMALL_DECODER,
    projector: str = "linear",
    concepts: str | Path | ConceptVocabulary | None = None,
    resampler_tokens: int = 32,
    standardize_features: bool = True,
    feature_dropout: float = 0.0,
    lora_r: int = 16,
    lora_alpha: float = 32,
    lora_dropout: float = 0.05,
    lora_targets: Sequence[str] | None = None,
    small_width: int = 128,
    small_layers: int = 2,
    small_vocab_size: int = 4096,
    dtype: torch.dtype = torch.float32,
    trust_remote_code: bool = False,
) -> tuple[ReportModel, Any]:
    """The model and its tokenizer. Seed torch first for repeatable weights.

    Example: `model, tokenizer = build_report_model(rows, FeatureStore("features"), decoder="gpt2")`

    `examples` are the training rows alone, as `ReportCollator` takes them. They give the features' width and
    statistics, and the small decoder's vocabulary.
    `decoder` is "small" (from scratch, all of it trained, no LoRA), or a causal language model's folder or
    Hub id. That one gets LoRA on `lora_targets` (default: every linear layer but the head), its frozen
    weights held in `dtype`; with `lora_r=0` all of it is trained and saved.
    `concepts` is the vocabulary whose findings the "aligned" projector is fitted to.
    """
    if not len(examples):
        raise DlossError("There is no training example to build a model from.")
    if lora_r < 0:
        raise DlossError(f"lora_r must be 0 or more, not {lora_r}.")
    if projector == "aligned" and concepts is None:
        raise DlossError("The aligned projector is fitted to a vocabulary's findings. Add concepts=.")
    vocabulary = as_vocabulary(concepts) if projector == "aligned" and concepts is not None else None
    mean, deviation = _feature_statistics(examples, store)
    config = ReportConfig(
        feature_size=mean.shape[1],
        projector=projector,
        resampler_tokens=resampler_tokens,
        statistics_rows=len(mean) if standardize_features else 0,
        feature_dropout=feature_dropout,
        aligned_findings=0 if vocabulary is None else len(findings_of(vocabulary)),
    )
    if decoder == SMALL_DECODER:
        texts = (text for example in examples for text in (prompt_of(example), example["text"]))
        tokenizer = train_tokenizer(texts, small_vocab_size)
        language_model = small_decoder(tokenizer, width=small_width, layers=small_layers)
    else:
        with loading(decoder):
            tokenizer = AutoTokenizer.from_pretrained(decoder, trust_remote_code=trust_remote_code)
            language_model = AutoModelForCausalLM.from_pretrained(
                decoder, dtype=dtype if lora_r else torch.float32, trust_remote_code=trust_remote_code
            )
        _check_causal(language_model, decoder)
        if not lora_r and language_model.config.model_type not in CONFIG_MAPPING:
            raise DlossError(
                f"{decoder!r} has code of its own, so it can be saved only with LoRA. Raise lora_r."
            )
        if tokenizer.pad_token is None:
            tokenizer.pad_token = tokenizer.eos_token
        # The prompt is plain text, and a saved template would suggest otherwise.
        tokenizer.chat_template = None
        if lora_r:
            config.base_decoder = str(Path(decoder).resolve()) if Path(decoder).is_dir() else decoder
            head = language_model.get_output_embeddings()
            config.lora = {
                "r": lora_r,
                "lora_alpha": lora_alpha,
                "lora_dropout": lora_dropout,
                "target_modules": layers_to_adapt(language_model, head, lora_targets),
                "fan_in_fan_out": any(isinstance(module, Conv1D) for module in language_model.modules()),
            }
    model = ReportModel(config, language_model)
    if standardize_features:
        model.projector.mean.copy_(torch.from_numpy(mean))
        model.projector.deviation.copy_(torch.from_numpy(deviation))
    if vocabulary is not None:
        align_projector(model, tokenizer, examples, store, vocabulary)
    return model.train(), tokenizer


def _feature_statistics(
    examples: Sequence[ExampleLike], store: FeatureStore | None
) -> tuple[np.ndarray, np.ndarray]:
    """Mean and deviation, [1 or vectors, width], of a fixed sample that is read one example at a time."""
    chosen = np.random.default_rng(0).permutation(len(examples))[:_STATISTICS_SAMPLE].tolist()
    shapes = {features_of(examples[index], store).shape for index in chosen}
    if len({shape[1:] for shape in shapes}) > 1 or any(len(shape) != 2 for shape in shapes):
        raise DlossError(
            f"Features must be [vectors, width] with one width, but some are {sorted(shapes)[:3]}."
        )
    by_position = len(shapes) == 1 and min(shapes)[0] <= _MOST_POOLED_VECTORS
    moments = np.zeros((2, min(shapes)[0] if by_position else 1, min(shapes)[1]))
    for index in chosen:
        vectors = features_of(examples[index], store).astype(np.float64)
        powers = np.stack([vectors, vectors**2])
        moments += powers if by_position else powers.mean(axis=1, keepdims=True)
    if not np.isfinite(moments).all():
        raise DlossError("The features hold NaN or infinite values. Compute them again, in float32.")
    mean, square = moments / len(chosen)
    deviation = np.sqrt(np.maximum(square - mean**2, 0))
    # A channel that is constant in training must not explode when a new scan moves it.
    constant = deviation <= 1e-6 * np.maximum(np.abs(mean), deviation.max())
    return mean, np.where(constant, deviation.max() or 1.0, deviation)


@torch.no_grad()
def _check_causal(model: Any, name: str) -> None:
    """BERT and its kin load as causal models too, and would learn to copy the next token."""
    logits = model.eval()(input_ids=torch.tensor([[5, 6], [5, 7]], device=model.device)).logits.float()
    before_change, at_change = (logits[0] - logits[1]).abs().mean(dim=1)
    if before_change > 0.05 * at_change:
        raise DlossError(
            f"{name!r} reads ahead, so it is no causal decoder. Give one such as Qwen, Llama or GPT-2."
        )
