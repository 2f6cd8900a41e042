"""Runs on frozen features, in which a projector and a decoder learn."""

from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from statistics import fmean
from typing import Any

import torch
from transformers import AutoTokenizer, TrainingArguments

from dloss_hf.concepts.vocabulary import ConceptVocabulary
from dloss_hf.data.examples import Example
from dloss_hf.files.errors import DlossError
from dloss_hf.files.progress import with_progress
from dloss_hf.imaging.embedder import Embedder
from dloss_hf.imaging.feature_files import FEATURE_SUFFIXES
from dloss_hf.imaging.scans import Scan
from dloss_hf.imaging.settings import PRECOMPUTED
from dloss_hf.imaging.store import FeatureStore, is_store
from dloss_hf.models.loading import loading
from dloss_hf.models.report.build import build_report_model
from dloss_hf.models.report.collator import ReportCollator
from dloss_hf.models.report.model import ReportModel
from dloss_hf.models.report.reading_warmup import warm_up_reading
from dloss_hf.workflows.embed.job import EmbedResult, check_same_encoder, embed_missing
from dloss_hf.workflows.processes import say
from dloss_hf.workflows.saved_run import SavedRun
from dloss_hf.workflows.train.config import RunConfig

_OTHER_STORE = "Give --features another folder."


def training_features(
    config: RunConfig, examples: Sequence[Example], folder: Path, device: str
) -> EmbedResult:
    """The store in `folder`, with the scans that it lacked. An existing store says how those are embedded."""
    trust = config.model.trust_remote_code
    scans = _scans(examples)
    if config.embedding.encoder in (None, PRECOMPUTED) and is_store(folder):
        store = FeatureStore(folder)
        if not (scans := _to_embed_or_check(store, scans)):
            return EmbedResult(store)
        embedder = Embedder.from_record(store.record, device=device, trust_remote_code=trust)
    elif not config.embedding.encoder:
        raise DlossError(f"{folder} is not a feature store. Make it with dloss-hf embed, or add --encoder.")
    else:
        embedder = Embedder(config.embedding, device=device, trust_remote_code=trust)
    if scans:
        # A store inside the output folder is this run's own, so it follows the table.
        return embed_missing(scans, embedder, folder, replace_changed=not config.features.features)
    store = FeatureStore(folder)
    asked = {**config.embedding.to_record(None), "weights": store.record["weights"]}
    check_same_encoder(folder, store.record, asked, _OTHER_STORE)
    return EmbedResult(store)


def generation_features(
    saved: SavedRun, examples: Sequence[Example], folder: Path, *, device: str, trust_remote_code: bool
) -> EmbedResult:
    """Like `training_features`, but by the encoder that the model was trained with."""
    assert saved.features is not None
    scans = _scans(examples)
    if is_store(folder):
        store = FeatureStore(folder)
        check_same_encoder(folder, store.record, saved.features, _OTHER_STORE)
        if not (scans := _to_embed_or_check(store, scans)):
            return EmbedResult(store)
    embedder = Embedder.from_record(saved.features, device=device, trust_remote_code=trust_remote_code)
    return embed_missing(scans, embedder, folder)


def with_features(
    examples: Sequence[Example], result: EmbedResult, skipped: Counter[str], *, skip_bad_scans: bool
) -> list[Example]:
    """The examples that the store serves. An organ outside its scan is counted, a missing scan refused."""
    store, failed = result.store, {scan.id for scan in result.failures}
    lacking = [example for example in examples if example["id"] in failed or not store.has(example["id"])]
    if lacking and not skip_bad_scans:
        try:
            result.require_all()
            raise DlossError(
                f"{lacking[0]['where']}: {store.path} has no features for this row's id (rows like this: "
                f"{len(lacking):,}). Embed those scans, or remove the rows."
            )
        except DlossError as error:
            raise DlossError(f"{error} --skip-bad-scans goes on without them.") from None
    skipped["without features"] += len(lacking)
    unusable = {example["id"] for example in lacking}
    embedded = [example for example in examples if example["id"] not in unusable]
    kept = [example for example in embedded if store.has(example["id"], example.get("organ", ""))]
    skipped["for an organ that its scan has no features of"] += len(embedded) - len(kept)
    return kept


def start(
    config: RunConfig,
    examples: Sequence[Example],
    store: FeatureStore,
    saved: SavedRun,
    vocabulary: ConceptVocabulary,
) -> tuple[Any, ReportCollator]:
    """The model to train, and its collator. `examples` are the training rows alone."""
    options, lora = config.features, config.model
    model, tokenizer = build_report_model(
        examples,
        store,
        decoder=options.decoder,
        projector=options.projector,
        concepts=vocabulary,
        resampler_tokens=options.resampler_tokens,
        standardize_features=options.standardize_features,
        feature_dropout=options.feature_dropout,
        small_width=options.small_width,
        small_layers=options.small_layers,
        small_vocab_size=options.small_vocab_size,
        lora_r=lora.lora_r,
        lora_alpha=lora.lora_alpha,
        lora_dropout=lora.lora_dropout,
        lora_targets=lora.lora_targets,
        dtype=getattr(torch, saved.dtype),
        trust_remote_code=lora.trust_remote_code,
    )
    return model, ReportCollator(tokenizer, model.config, store, max_report_tokens=saved.max_report_tokens)


def warm_up(
    model: Any,
    collator: ReportCollator,
    examples: Sequence[Example],
    vocabulary: ConceptVocabulary,
    steps: int,
    arguments: TrainingArguments,
) -> None:
    """Every process takes the same steps, so none waits for another."""
    model.to(arguments.device)
    taken = warm_up_reading(
        model, collator, examples, vocabulary, steps=steps, rate=arguments.learning_rate, seed=arguments.seed
    )
    losses = list(with_progress(taken, "Reading warm-up", steps) if arguments.process_index == 0 else taken)
    tenth = max(steps // 10, 1)
    first, last = fmean(losses[:tenth]), fmean(losses[-tenth:])
    say(arguments, f"The reading warm-up's loss went from {first:.2f} to {last:.2f}.")


def load(
    source: str,
    saved: SavedRun,
    store: FeatureStore,
    *,
    dtype: torch.dtype,
    base_model: str | None,
    trust_remote_code: bool,
) -> tuple[Any, ReportCollator]:
    """A trained model, and its collator."""
    model = ReportModel.from_pretrained(
        source, base_decoder=base_model, dtype=dtype, trust_remote_code=trust_remote_code
    )
    with loading(source):
        tokenizer = AutoTokenizer.from_pretrained(source, trust_remote_code=trust_remote_code)
    return model, ReportCollator(tokenizer, model.config, store, max_report_tokens=saved.max_report_tokens)


def _scans(examples: Sequence[Example]) -> list[Scan]:
    return [
        Scan(
            example["id"],
            tuple(map(Path, example["images"])),
            Path(example["mask"]) if example["mask"] else None,
            example.get("files_organ", ""),
            example["where"],
        )
        for example in examples
        if example["images"]
    ]


def _to_embed_or_check(store: FeatureStore, scans: Sequence[Scan]) -> list[Scan]:
    """Features often travel without their scans, and ready features were never read from them."""
    if store.record["encoder"] == PRECOMPUTED:
        scans = [scan for scan in scans if scan.paths[0].suffix.lower() in FEATURE_SUFFIXES]
    return [scan for scan in scans if not store.has(scan.id) or scan.paths[0].exists()]
