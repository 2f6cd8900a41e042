"""`dloss-hf train`: tables and a model in, a folder that `generate` reads out."""

import sys
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from transformers import EarlyStoppingCallback, TrainerCallback, TrainingArguments, set_seed
from transformers.utils.logging import disable_progress_bar

from dloss_hf.concepts.vocabulary import ConceptVocabulary
from dloss_hf.data.examples import Example, first_scans
from dloss_hf.data.scan_cells import check_images
from dloss_hf.data.splits import TRAIN, VALIDATION
from dloss_hf.evaluation.callback import ReportScoresCallback
from dloss_hf.files.errors import require
from dloss_hf.imaging.settings import PRECOMPUTED
from dloss_hf.imaging.store import FeatureStore, is_store
from dloss_hf.models.generation import Decoding, PromptCollator, generate_reports
from dloss_hf.training.hub_part import ensure_run_repository
from dloss_hf.training.trainers import DiagnosticTrainer
from dloss_hf.workflows import feature_runs, image_runs
from dloss_hf.workflows.saved_run import SavedRun, SaveRunCallback, check_same_run
from dloss_hf.workflows.train.checks import check_arguments, hub_failure_meaning
from dloss_hf.workflows.train.config import RunConfig
from dloss_hf.workflows.train.output_folder import checkpoint_to_resume
from dloss_hf.workflows.training_data import TrainingData, check_prompts, read_training_data, token_counts


@dataclass(frozen=True)
class PreparedRun:
    """A run that has passed its checks, with its model loaded and its trainer built."""

    trainer: Any
    collator: PromptCollator
    validation: list[Example]
    saved: SavedRun
    resume: str | bool

    def train(self) -> None:
        arguments = self.trainer.args
        folder = Path(arguments.output_dir)
        self.trainer.train(self.resume or None)
        self.trainer.save_state()
        if arguments.should_save:
            self.saved.save(folder)
        self.trainer.save_model(_internal_call=True)  # The flag keeps it from pushing.
        if arguments.push_to_hub:
            with hub_failure_meaning(f"The model is saved in {folder}."):
                self.trainer.push_to_hub()


def train(config: RunConfig, *, callbacks: Sequence[TrainerCallback] = ()) -> PreparedRun:
    run = prepare_run(config, callbacks=callbacks)
    run.train()
    return run


def prepare_run(config: RunConfig, *, callbacks: Sequence[TrainerCallback] = ()) -> PreparedRun:
    """Checks the settings and the data, and only then embeds, loads the model and builds the trainer."""
    resume = checkpoint_to_resume(config)
    config.check_model_choice()
    arguments = config.training_arguments()
    check_arguments(arguments)
    if arguments.process_index != 0:
        disable_progress_bar()
    data = _read_data(config, arguments)
    if arguments.push_to_hub and arguments.process_index == 0:
        with hub_failure_meaning("Run `hf auth login` and check --hub-model-id, or leave out --push-to-hub."):
            ensure_run_repository(arguments)
    store = _embed(config, data, arguments) if config.reads_features else None
    saved = _describe_run(config, data, arguments, store)
    if resume:
        check_same_run(saved, config.output_dir, str(resume))
    set_seed(arguments.seed)
    collator: Any
    if store is None:
        check_images(data.examples)
        model, collator = image_runs.start(config.model, saved)
    else:
        model, collator = feature_runs.start(config, data, store, saved)
    check_prompts(data.examples, collator.tokenizer)
    _say_what_was_read(arguments, data, collator.tokenizer, saved)
    # A checkpoint's weights have had their warm-up.
    if (steps := config.features.reading_warmup_steps) and not resume:
        say(arguments, feature_runs.warm_up(model, collator, data, steps, arguments))
    trainer = DiagnosticTrainer(
        model=model,
        args=arguments,
        train_dataset=data.of(TRAIN),
        eval_dataset=data.of(VALIDATION) or None,
        data_collator=collator,
        processing_class=collator.processor if store is None else collator.tokenizer,
        callbacks=[SaveRunCallback(saved, replaces_a_run=config.data.overwrite), *callbacks],
        concepts=data.vocabulary,
        diagnostic_config=config.loss,
    )
    run = PreparedRun(trainer, collator, data.of(VALIDATION), saved, resume)
    if config.scores_validation:
        trainer.add_callback(_report_scores(run, data.vocabulary, config))
    if patience := config.validation.early_stopping_patience:
        trainer.add_callback(EarlyStoppingCallback(patience))
    return run


def _report_scores(run: PreparedRun, vocabulary: ConceptVocabulary, config: RunConfig) -> TrainerCallback:
    limit = config.validation.score_validation_limit
    rows = first_scans([example for example in run.validation if example["text"]], limit)
    longest = min(Decoding.max_new_tokens, run.saved.max_report_tokens + 1)
    decoding = Decoding(batch_size=run.trainer.args.per_device_eval_batch_size, max_new_tokens=longest)
    return ReportScoresCallback(
        run.trainer,
        rows,
        lambda model, batch: generate_reports(model, run.collator, batch, decoding),
        concepts=vocabulary,
        trust_remote_code=config.model.trust_remote_code,
    )


def _read_data(config: RunConfig, arguments: TrainingArguments) -> TrainingData:
    data = read_training_data(
        config.data,
        config.columns,
        has_store=config.reads_features and is_store(config.store_folder),
        likely_columns={"image_column": "features"} if config.embedding.encoder == PRECOMPUTED else None,
    )
    require(
        arguments.eval_strategy == "no" or data.of(VALIDATION),
        "Evaluation needs validation rows. Mark some in a split column, or give --validation-fraction.",
    )
    return data


def say(arguments: TrainingArguments, message: str) -> None:
    """Once, however many processes `accelerate launch` has started."""
    if arguments.process_index == 0:
        print(message, file=sys.stderr)


def _embed(config: RunConfig, data: TrainingData, arguments: TrainingArguments) -> FeatureStore:
    """Fills the store, and leaves in `data` the rows that it serves."""
    result = feature_runs.training_features(config, data.examples, str(arguments.device))
    if result.embedded:  # Processes take turns at the store, so only the first finds anything to embed.
        print(result.summary(), file=sys.stderr)
    data.examples = feature_runs.with_features(
        data.examples, result, data.skipped, skip_bad_scans=config.features.skip_bad_scans
    )
    for message in result.failures.values():
        say(arguments, f"Skipped {message}")
    data.check_has_training_rows()
    return result.store


def _describe_run(
    config: RunConfig, data: TrainingData, arguments: TrainingArguments, store: FeatureStore | None
) -> SavedRun:
    return SavedRun(
        prompt=data.prompt.text,
        columns={role: name for role, name in asdict(config.columns).items() if name},
        organs=data.organs,
        max_report_tokens=config.data.max_report_tokens,
        dtype="bfloat16" if arguments.bf16 else "float16" if arguments.fp16 else "float32",
        tile_images=config.model.tile_images,
        max_image_size=config.model.max_image_size if store is None else 0,
        features=None if store is None else store.record,
    )


def _say_what_was_read(
    arguments: TrainingArguments, data: TrainingData, tokenizer: Any, saved: SavedRun
) -> None:
    say(arguments, data.describe())
    counts = token_counts(data.examples, "text", tokenizer)
    if cut := sum(count > saved.max_report_tokens for count in counts):
        say(arguments, f"{cut:,} reports are cut at {saved.max_report_tokens} tokens (--max-report-tokens).")
    if seldom := data.seldom_described():
        say(
            arguments,
            f"Under half of the scans have a row for: {', '.join(seldom)}. If reports name those only when "
            "abnormal, the model will always state a finding there. --undescribed-organs empty avoids that.",
        )
