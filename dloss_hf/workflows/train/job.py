"""`dloss-hf train`: tables and a model in, a folder that `generate` reads out."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from transformers import EarlyStoppingCallback, TrainerCallback, TrainingArguments, set_seed
from transformers.utils.logging import disable_progress_bar

from dloss_hf.concepts.vocabulary import ConceptVocabulary
from dloss_hf.data.examples import Example, first_scans
from dloss_hf.data.splits import TRAIN, VALIDATION
from dloss_hf.evaluation.callback import ReportScoresCallback
from dloss_hf.files.errors import require
from dloss_hf.files.outputs import check_is_no_input
from dloss_hf.imaging.settings import PRECOMPUTED
from dloss_hf.imaging.store import FeatureStore, is_store
from dloss_hf.models.generation import Decoding, PromptCollator, generate_reports
from dloss_hf.training.trainers import DiagnosticTrainer
from dloss_hf.workflows import feature_runs, image_runs
from dloss_hf.workflows.processes import first_process_first, say
from dloss_hf.workflows.saved_run import SavedRun, SaveRunCallback, check_same_run
from dloss_hf.workflows.train.argument_checks import check_arguments
from dloss_hf.workflows.train.config import RunConfig
from dloss_hf.workflows.train.output_folder import (
    check_output_folder,
    checkpoint_to_resume,
)
from dloss_hf.workflows.train.pushing import check_can_push, hub_failure_meaning
from dloss_hf.workflows.training_data import (
    TrainingData,
    check_prompts,
    read_training_data,
    token_counts,
)


@dataclass(frozen=True)
class PreparedRun:
    """A run that is ready to start. `generate_reports(trainer.model, collator, validation)` works on it."""

    trainer: Any
    collator: PromptCollator
    validation: list[Example]
    saved: SavedRun

    def train(self) -> None:
        arguments = self.trainer.args
        folder = Path(arguments.output_dir)
        self.trainer.train(checkpoint_to_resume(folder, arguments.resume_from_checkpoint) or None)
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
    folder = _checked_output_folder(config)
    config.check_model_choice()
    arguments = config.training_arguments()
    check_arguments(arguments)
    if arguments.process_index != 0:
        disable_progress_bar()
    data = _read_data(config, arguments)
    check_can_push(arguments)
    store = _embed(config, data, arguments) if config.reads_features else None
    saved = _describe_run(config, data, arguments, store)
    if arguments.resume_from_checkpoint:
        check_same_run(saved, folder, arguments.resume_from_checkpoint)
    set_seed(arguments.seed)
    collator: Any
    if store is None:
        image_runs.check_images(data.examples)
        model, collator = image_runs.start(config.model, saved)
    else:
        model, collator = feature_runs.start(config, data.of(TRAIN), store, saved, data.vocabulary)
    check_prompts(data.examples, collator.tokenizer)
    _say_what_was_read(arguments, data, collator.tokenizer, saved)
    # A checkpoint's weights have had their warm-up.
    steps = config.features.reading_warmup_steps
    if steps and not checkpoint_to_resume(folder, arguments.resume_from_checkpoint):
        feature_runs.warm_up(model, collator, data.of(TRAIN), data.vocabulary, steps, arguments)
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
    run = PreparedRun(trainer, collator, data.of(VALIDATION), saved)
    if config.scores_validation:
        trainer.add_callback(_report_scores(run, data.vocabulary, config.validation.score_validation_limit))
    if patience := config.validation.early_stopping_patience:
        trainer.add_callback(EarlyStoppingCallback(patience))
    return run


def _report_scores(run: PreparedRun, vocabulary: ConceptVocabulary, limit: int | None) -> TrainerCallback:
    rows = first_scans([example for example in run.validation if example["text"]], limit)
    longest = min(Decoding.max_new_tokens, run.saved.max_report_tokens + 1)
    decoding = Decoding(batch_size=run.trainer.args.per_device_eval_batch_size, max_new_tokens=longest)
    return ReportScoresCallback(
        run.trainer,
        rows,
        lambda model, batch: generate_reports(model, run.collator, batch, decoding),
        concepts=vocabulary,
    )


def _checked_output_folder(config: RunConfig) -> Path:
    folder = config.output_dir
    resume = config.settings.get("resume_from_checkpoint")
    resume = None if str(resume).casefold() in ("false", "no") else resume
    require(not (resume and config.data.overwrite), "Give --resume-from-checkpoint or --overwrite, not both.")
    models = [config.model.model, config.features.decoder, config.embedding.encoder]
    check_is_no_input(folder, [*models, config.features.features, *(config.data.data or ())])
    check_output_folder(folder, may_hold_a_run=bool(resume) or config.data.overwrite)
    checkpoint_to_resume(folder, resume)
    return folder


def _read_data(config: RunConfig, arguments: TrainingArguments) -> TrainingData:
    data = read_training_data(
        config.data,
        config.columns,
        has_store=config.reads_features and is_store(_store_folder(config, arguments)),
        likely_columns={"image_column": "features"} if config.embedding.encoder == PRECOMPUTED else None,
    )
    require(
        arguments.eval_strategy == "no" or data.of(VALIDATION),
        "Evaluation needs validation rows. Mark some in a split column, or give --validation-fraction.",
    )
    return data


def _store_folder(config: RunConfig, arguments: TrainingArguments) -> Path:
    return Path(config.features.features or Path(arguments.output_dir, "features")).expanduser()


def _embed(config: RunConfig, data: TrainingData, arguments: TrainingArguments) -> FeatureStore:
    """Fills the store, and leaves in `data` the rows that it serves."""
    with first_process_first(arguments, Path(arguments.output_dir)):
        result = feature_runs.training_features(
            config, data.examples, _store_folder(config, arguments), str(arguments.device)
        )
    if result.embedded:
        say(arguments, result.summary())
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
    saved = SavedRun(
        prompt=data.prompt.text,
        columns={role: name for role, name in asdict(config.columns).items() if name},
        organs=data.organs,
        max_report_tokens=config.data.max_report_tokens,
        dtype="bfloat16" if arguments.bf16 else "float16" if arguments.fp16 else "float32",
    )
    if store is not None:
        return replace(saved, features=store.record)
    return replace(saved, tile_images=config.model.tile_images, max_image_size=config.model.max_image_size)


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
