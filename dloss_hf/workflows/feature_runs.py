"""Runs on frozen features, in which a projector and a decoder learn."""

from collections import Counter
from collections.abc import Mapping, Sequence
from inspect import signature
from pathlib import Path
from statistics import fmean
from typing import Any

import torch
from transformers import AutoTokenizer, TrainingArguments

from dloss_hf.concepts.content import name_key
from dloss_hf.data.examples import Example
from dloss_hf.data.organ_examples import undescribed_organs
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
from dloss_hf.workflows.embed.encoder_choice import check_organs, check_same_encoder, choose_embedder
from dloss_hf.workflows.embed.job import EmbedResult, embed_missing, scans_of
from dloss_hf.workflows.options import given_for
from dloss_hf.workflows.saved_run import SavedRun
from dloss_hf.workflows.train.config import RunConfig
from dloss_hf.workflows.training_data import TrainingData


def training_features(config: RunConfig, data: TrainingData, device: str) -> EmbedResult:
    """Fills the run's store, and leaves in `data` the rows that it serves."""
    result = _filled_store(config, data, device=device, trust_remote_code=config.model.trust_remote_code)
    store = result.store
    data.examples = with_features(
        data.examples, result, data.skipped, skip_bad_scans=config.data.skip_bad_scans
    )
    if store.every_organ and data.organs:
        marked = {row["id"]: set(store.organs(row["id"])) for row in data.examples}
        # An organ that no mask has was not segmented, rather than removed from every patient.
        segmented = set().union(*marked.values())
        kept = [row for row in data.examples if name_key(row["organ"]) in segmented]
        data.skipped["for an organ that no mask has"] += len(data.examples) - len(kept)
        data.examples = kept
        if config.data.undescribed_organs == "auto":
            # Or zeros would always be taught as surgery, and every woman would have had a prostatectomy.
            silent = undescribed_organs(kept, data.organs)
            silent = [row for row in silent if name_key(row["organ"]) not in marked[row["id"]]]
            data.prompt.add_to(silent)
            data.examples += silent
    return result


def _filled_store(config: RunConfig, data: TrainingData, **how: Any) -> EmbedResult:
    """With no encoder, the store says how to embed the scans that it lacks."""
    folder, settings, scans = config.store_folder, config.embedding, scans_of(data.examples)
    # A store inside the output folder is this run's own, so it follows the table.
    is_own = not config.features.features
    if is_store(folder) and (settings.encoder in (None, PRECOMPUTED) or not scans):
        store, given = FeatureStore(folder), given_for(EmbedSettings, config.settings)
        check_organs(store, data.vocabulary)
        if settings.encoder in (None, PRECOMPUTED):
            check_same_encoder(store, given, skip=["encoder"])
        else:
            check_same_encoder(store, settings.to_record(None), skip=[] if "window" in given else ["window"])
        return features_as(store.record, data.examples, folder, replace_changed=is_own, **how)
    require(
        settings.encoder, f"{folder} is not a feature store. Make it with dloss-hf embed, or add --encoder."
    )
    embedder = choose_embedder(settings, config.settings, scans, data.vocabulary, folder, **how)
    return embed_missing(scans, embedder, folder, replace_changed=is_own)


def features_as(
    record: Mapping[str, Any],
    examples: Sequence[Example],
    folder: Path,
    replace_changed: bool = False,
    **how: Any,
) -> EmbedResult:
    """The store in `folder`, filled by the encoder that `record` describes. `how` goes to `Embedder`."""
    scans, embedded_as, result = scans_of(examples), record, None
    if is_store(folder):
        result = EmbedResult(store := FeatureStore(folder))
        check_same_encoder(store, record, skip=["mask_labels"])
        scans = _to_embed_or_check(store, scans)
        embedded_as = store.record | {"weights": record["weights"] or store.record["weights"]}
    if scans or not result:
        embedder = Embedder.from_record(embedded_as, **how)
        result = embed_missing(scans, embedder, folder, replace_changed=replace_changed)
    # Only a model that was trained with zeros for a missing organ is given them.
    result.store.every_organ = list(record.get("organs", ()))
    return result


def with_features(
    examples: Sequence[Example], result: EmbedResult, skipped: Counter[str], *, skip_bad_scans: bool
) -> list[Example]:
    """The examples that the store serves. An organ without features is counted, a missing scan refused."""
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


def _to_embed_or_check(store: FeatureStore, scans: Sequence[Scan]) -> list[Scan]:
    """Features often travel without their scans, and ready features were never read from them."""
    if store.record["encoder"] == PRECOMPUTED:
        scans = [scan for scan in scans if scan.paths[0].suffix.lower() in FEATURE_SUFFIXES]
    return [scan for scan in scans if not store.has(scan.id) or scan.paths[0].exists()]
