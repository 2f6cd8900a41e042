"""`dloss-hf train`: tables and a model in, a folder that `generate` reads out."""

import sys
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from transformers import EarlyStoppingCallback, TrainerCallback, TrainerState, TrainingArguments, set_seed
from transformers.utils.logging import disable_progress_bar

from dloss_hf.concepts.vocabulary import ConceptVocabulary
from dloss_hf.data.examples import Example, first_scans
from dloss_hf.data.image_checks import with_readable_images
from dloss_hf.data.splits import TRAIN, VALIDATION
from dloss_hf.evaluation.callback import ReportScoresCallback
from dloss_hf.evaluation.processes import on_main_process
from dloss_hf.files.errors import require
from dloss_hf.generation.decoding import PromptCollator
from dloss_hf.generation.reports import generate_reports
from dloss_hf.imaging.settings import PRECOMPUTED
from dloss_hf.imaging.store import FeatureStore, is_store
from dloss_hf.models.report.build import SMALL_DECODER
from dloss_hf.training.checkpoints import STATE_FILE
from dloss_hf.training.hub import ensure_run_repository
from dloss_hf.training.shortcuts import image_cache_of
from dloss_hf.workflows import feature_runs, image_runs
from dloss_hf.workflows.replacing import move_in, remove
from dloss_hf.workflows.saved_run import SavedRun
from dloss_hf.workflows.train.checks import check_arguments, check_model, failure_meaning
from dloss_hf.workflows.train.config import RunConfig
from dloss_hf.workflows.train.output_folder import SAVING, StartingPoint, replace_run, starting_point
from dloss_hf.workflows.train.resuming import base_sample, check_resume, settings_to_record
from dloss_hf.workflows.train.trainer import CommandTrainer, writing_to
from dloss_hf.workflows.training_data import TrainingData, read_training_data, token_counts


@dataclass(frozen=True)
class PreparedRun:
    """A run that has passed its checks, with its model loaded and its trainer built."""

    trainer: Any
    collator: PromptCollator
    validation: list[Example]
    start: StartingPoint
    out: Path

    def train(self) -> None:
        trainer, arguments, start = self.trainer, self.trainer.args, self.start
        is_sharded = trainer.is_fsdp_enabled or trainer.is_deepspeed_enabled
        if start.has_steps_left or (is_sharded and not start.is_finished):
            if start.folder != self.out and not start.earlier:
                on_main_process(arguments, lambda: remove(start.folder))  # an earlier try at replacing
            trainer.train(start.earlier and str(start.earlier))
        elif start.earlier:
            self._take_weights_of(start.earlier)
        if not start.is_finished:
            self._save()
        if start.folder != self.out:
            on_main_process(arguments, lambda: replace_run(self.out))
            arguments.output_dir = str(self.out)
        if arguments.push_to_hub:
            with failure_meaning("The push to the Hub failed", f"The model is saved in {self.out}."):
                trainer.push_to_hub()

    def _take_weights_of(self, folder: Path) -> None:
        """For a run that has taken all its steps."""
        state = self.trainer.state = TrainerState.load_from_json(folder / STATE_FILE)
        if (
            self.trainer.args.load_best_model_at_end
            and state.best_model_checkpoint
            and not self.start.is_finished
        ):
            folder = folder.with_name(Path(state.best_model_checkpoint).name)
        self.trainer._load_from_checkpoint(str(folder))

    def _save(self) -> None:
        """Beside the folder's files first, so that a kill or a full disk leaves no half of a model."""
        scratch = self.start.folder / SAVING
        with writing_to(self.start.folder):
            try:
                self.trainer.save_model(str(scratch), _internal_call=True)  # The flag keeps it from pushing.
                self.trainer.accelerator.wait_for_everyone()
                if self.trainer.args.should_save:
                    self.trainer.state.save_to_json(scratch / STATE_FILE)
                    move_in(scratch, [])
            finally:
                if self.trainer.args.should_save:
                    remove(scratch)


def train(config: RunConfig, *, callbacks: Sequence[TrainerCallback] = ()) -> PreparedRun:
    run = prepare_run(config, callbacks=callbacks)
    run.train()
    return run


def prepare_run(config: RunConfig, *, callbacks: Sequence[TrainerCallback] = ()) -> PreparedRun:
    """Checks the settings and the data, and only then embeds, loads the model and builds the trainer."""
    out = config.output_dir
    config.check_model_choice()
    arguments = config.training_arguments()
    check_arguments(config, arguments)
    start = on_main_process(arguments, lambda: starting_point(config, arguments))
    arguments.hub_model_id = arguments.hub_model_id or out.absolute().name
    arguments.output_dir = str(start.folder)
    if arguments.process_index != 0:
        disable_progress_bar()
    data = _read_data(config, arguments)
    check_model(config)
    if arguments.push_to_hub and arguments.process_index == 0:
        advice = "Run `hf auth login` and check --hub-model-id, or leave out --push-to-hub."
        with failure_meaning("The push to the Hub failed", advice):
            ensure_run_repository(arguments)
    store = _embed(config, data, arguments) if config.reads_features else None
    if store is None:
        data.examples = with_readable_images(
            data.examples, data.skipped, skip_bad_scans=config.data.skip_bad_scans
        )
    data.check_has_training_rows()
    saved = _describe_run(config, data, arguments, store)
    set_seed(arguments.seed)
    collator: Any
    if store is None:
        model, collator = image_runs.start(config.model, config.base_model, saved)
    else:
        model, collator = feature_runs.start(config, data, store, saved)
    if config.base_model != SMALL_DECODER:
        saved = replace(saved, base_sample=on_main_process(arguments, lambda: base_sample(model)))
    saved = on_main_process(arguments, lambda: check_resume(saved, start, config))
    token_counts(data.examples, "prompt", collator.tokenizer)  # It refuses control tokens.
    _say_what_was_read(arguments, data, collator.tokenizer, saved)
    # A checkpoint's weights have had their warm-up.
    if (steps := config.features.reading_warmup_steps) and not start.earlier:
        say(arguments, feature_runs.warm_up(model, collator, data, steps, arguments))
    trainer = CommandTrainer(
        saved,
        model=model,
        args=arguments,
        train_dataset=data.of(TRAIN),
        eval_dataset=data.of(VALIDATION) or None,
        data_collator=collator,
        processing_class=collator.processor if store is None else collator.tokenizer,
        callbacks=list(callbacks),
        concepts=data.vocabulary,
        diagnostic_config=config.loss,
        image_cache=config.model.image_cache,
        image_cache_gb=config.model.image_cache_gb,
        fit_projector=False if config.model.adapts_tower else config.model.fit_projector,
    )
    run = PreparedRun(trainer, collator, data.of(VALIDATION), start, out)
    if config.scores_validation:
        trainer.add_callback(_report_scores(run, data.vocabulary, config))
    if patience := config.validation.early_stopping_patience:
        trainer.add_callback(EarlyStoppingCallback(patience))
    return run


def _report_scores(run: PreparedRun, vocabulary: ConceptVocabulary, config: RunConfig) -> TrainerCallback:
    limit = config.validation.score_validation_limit
    rows = first_scans(run.validation, limit)
    return ReportScoresCallback(
        run.trainer,
        rows,
        lambda model, batch: generate_reports(
            model, run.collator, batch, batch_size=len(batch), image_cache=image_cache_of(run.trainer)
        ),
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
    result = feature_runs.training_features(config, data, str(arguments.device))
    if result.embedded:  # Processes take turns at the store, so only the first finds anything to embed.
        print(result.summary(), file=sys.stderr)
    for message in result.failures.values():
        say(arguments, f"Skipped {message}")
    return result.store


def _describe_run(
    config: RunConfig, data: TrainingData, arguments: TrainingArguments, store: FeatureStore | None
) -> SavedRun:
    return SavedRun(
        prompt=data.prompt.text,
        columns=data.columns,
        organs=data.organs,
        max_report_tokens=config.data.max_report_tokens,
        dtype="bfloat16" if arguments.bf16 else "float16" if arguments.fp16 else "float32",
        tile_images=config.model.tile_images,
        max_image_size=config.model.max_image_size if store is None else 0,
        features=None if store is None else store.record,
        settings=settings_to_record(config, arguments, data),
        row_keys=data.row_keys,
    )


def _say_what_was_read(
    arguments: TrainingArguments, data: TrainingData, tokenizer: Any, saved: SavedRun
) -> None:
    say(arguments, data.describe())
    counts = token_counts(data.examples, "text", tokenizer)
    if cut := sum(count > saved.max_report_tokens for count in counts):
        say(arguments, f"{cut:,} reports are cut at {saved.max_report_tokens} tokens (--max-report-tokens).")
    if empty := dict.fromkeys(example["organ"] for example in data.examples if not example["text"]):
        say(
            arguments,
            f"Where a report leaves them out, the model learns to say nothing of: {', '.join(empty)}.",
        )
