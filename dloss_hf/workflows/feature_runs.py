"""Runs on frozen features, in which a projector and a decoder learn."""

from collections import Counter
from collections.abc import Mapping, Sequence
from inspect import signature
from pathlib import Path
from statistics import fmean
from typing import Any

import torch
from transformers import AutoTokenizer, TrainingArguments

from dloss_hf.data.examples import Example
from dloss_hf.data.splits import TRAIN
from dloss_hf.files.errors import DlossError, require
from dloss_hf.files.progress import with_progress
from dloss_hf.imaging.embedder import Embedder
from dloss_hf.imaging.feature_files import FEATURE_SUFFIXES
from dloss_hf.imaging.scans import Scan
from dloss_hf.imaging.settings import PRECOMPUTED, EmbedSettings
from dloss_hf.imaging.store import FeatureStore, is_store
from dloss_hf.models.loading import loading
from dloss_hf.models.report.build import build_report_model
from dloss_hf.models.report.collator import ReportCollator
from dloss_hf.models.report.model import ReportModel
from dloss_hf.models.report.reading_warmup import warm_up_reading
from dloss_hf.workflows.embed.job import EmbedResult, check_same_encoder, check_settings_apply, embed_missing
from dloss_hf.workflows.options import given_for
from dloss_hf.workflows.saved_run import SavedRun
from dloss_hf.workflows.train.config import RunConfig
from dloss_hf.workflows.training_data import TrainingData


def training_features(config: RunConfig, examples: Sequence[Example], device: str) -> EmbedResult:
    """The run's store, with the scans that it lacked. With no encoder, the store says how to embed them."""
    folder, settings = config.store_folder, config.embedding
    how: dict[str, Any] = {"device": device, "trust_remote_code": config.model.trust_remote_code}
    # A store inside the output folder is this run's own, so it follows the table.
    is_own = not config.features.features
    if not is_store(folder):
        require(
            settings.encoder,
            f"{folder} is not a feature store. Make it with dloss-hf embed, or add --encoder.",
        )
    elif settings.encoder in (None, PRECOMPUTED):
        record, given = FeatureStore(folder).record, given_for(EmbedSettings, config.settings)
        stored = {name: record[name] for name in given if name != "encoder"}
        check_same_encoder(folder, stored, given, "Leave that out, or embed anew into another folder.")
        return features_as(record, examples, folder, replace_changed=is_own, **how)
    elif not _scans(examples):
        record = settings.to_record(FeatureStore(folder).record["weights"])
        return features_as(record, examples, folder, **how)
    check_settings_apply(config.settings, settings, _scans(examples))
    return embed_missing(_scans(examples), Embedder(settings, **how), folder, replace_changed=is_own)


def features_as(
    record: Mapping[str, Any],
    examples: Sequence[Example],
    folder: Path,
    replace_changed: bool = False,
    **how: Any,
) -> EmbedResult:
    """The store in `folder`, filled by the encoder that `record` describes. `how` goes to `Embedder`."""
    scans = _scans(examples)
    if is_store(folder):
        store = FeatureStore(folder)
        check_same_encoder(folder, store.record, record, "Give --features another folder.")
        if not (scans := _to_embed_or_check(store, scans)):
            return EmbedResult(store)
    return embed_missing(scans, Embedder.from_record(record, **how), folder, replace_changed=replace_changed)


def with_features(
    examples: Sequence[Example], result: EmbedResult, skipped: Counter[str], *, skip_bad_scans: bool
) -> list[Example]:
    """The examples that the store serves. An organ outside its scan is counted, a missing scan refused."""
    store, failed = result.store, {scan.id for scan in result.failures}
    lacking = [example for example in examples if example["id"] in failed or not store.has(example["id"])]
    if lacking and not skip_bad_scans:
        unstored = (
            f"{lacking[0]['where']}: {store.path} has no features for this row's id (rows like this: "
            f"{len(lacking):,}). Embed those scans, or remove the rows."
        )
        cause = result.describe_failures() if failed else unstored
        raise DlossError(f"{cause} --skip-bad-scans goes on without them.")
    skipped["without features"] += len(lacking)
    unusable = {example["id"] for example in lacking}
    embedded = [example for example in examples if example["id"] not in unusable]
    kept = [example for example in embedded if store.has(example["id"], example.get("organ", ""))]
    skipped["for an organ that its scan has no features of"] += len(embedded) - len(kept)
    return kept


def start(
    config: RunConfig, data: TrainingData, store: FeatureStore, saved: SavedRun
) -> tuple[Any, ReportCollator]:
    """The model to train, and its collator."""
    flags = vars(config.features) | vars(config.model)
    settings = {name: flags[name] for name in signature(build_report_model).parameters if name in flags}
    model, tokenizer = build_report_model(
        data.of(TRAIN), store, concepts=data.vocabulary, dtype=getattr(torch, saved.dtype), **settings
    )
    return model, ReportCollator(tokenizer, model.config, store, max_report_tokens=saved.max_report_tokens)


def warm_up(
    model: Any, collator: ReportCollator, data: TrainingData, steps: int, args: TrainingArguments
) -> str:
    """Returns a sentence on how it went. Every process takes the same steps, so none waits for another."""
    model.to(args.device)
    taken = warm_up_reading(
        model, collator, data.of(TRAIN), data.vocabulary, steps=steps, rate=args.learning_rate, seed=args.seed
    )
    losses = list(with_progress(taken, "Reading warm-up", steps) if args.process_index == 0 else taken)
    tenth = max(steps // 10, 1)
    return (
        f"The reading warm-up's loss went from {fmean(losses[:tenth]):.2f} to {fmean(losses[-tenth:]):.2f}."
    )


def load(
    source: str,
    saved: SavedRun,
    store: FeatureStore,
    *,
    base_model: str | None,
    trust_remote_code: bool,
    dtype: Any,
) -> tuple[Any, ReportCollator]:
    """A trained model, and its collator."""
    model = ReportModel.from_pretrained(
        source, base_decoder=base_model, dtype=dtype, trust_remote_code=trust_remote_code
    )
    require(
        model.config.base_decoder or not base_model, "This model has no frozen base. Leave out --base-model."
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
