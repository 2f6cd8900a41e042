"""One flat set of settings for a training run, split into the groups that each part of it reads."""

import json
import os
from collections.abc import Mapping
from dataclasses import fields, replace
from functools import cache, reduce
from pathlib import Path
from typing import TYPE_CHECKING, Any

import yaml

from dloss_hf.files.atomic import atomic_text
from dloss_hf.files.errors import DlossError, did_you_mean, require
from dloss_hf.imaging.settings import EmbedSettings
from dloss_hf.loss.config import DiagnosticLossConfig
from dloss_hf.workflows.options import (
    Columns,
    DataOptions,
    FeatureOptions,
    ModelOptions,
    ValidationOptions,
    given_for,
    refuse_unused,
)
from dloss_hf.workflows.presets import load_preset

if TYPE_CHECKING:
    from transformers import TrainingArguments

GROUPS: dict[str, Any] = {
    "data": DataOptions,
    "columns": Columns,
    "model": ModelOptions,
    "frozen features and a decoder, in place of --model": FeatureOptions,
    "encoder": EmbedSettings,
    "validation": ValidationOptions,
    "loss": DiagnosticLossConfig,
}
_IMAGE_SETTINGS = "load_in_4bit|projector_modules|tile_images|max_image_size|image_size|image_cache"
_RECIPE_SETTINGS = {item.name for item in fields(DiagnosticLossConfig)} - {"response_template", "head"}

# Where the stock defaults, made for full fine-tuning of a text model, would serve a LoRA run badly.
TRAINING_DEFAULTS = {
    "learning_rate": 2e-4,
    "lr_scheduler_type": "cosine",
    "warmup_steps": 0.05,
    "per_device_train_batch_size": 4,
    "logging_steps": 10,
    "save_strategy": "epoch",
    "save_total_limit": 2,
    "report_to": "none",
    "label_names": ["labels"],
}
# A decoder that starts from random weights needs larger steps, and more of them.
SMALL_DECODER_DEFAULTS = {"learning_rate": 2e-3, "per_device_train_batch_size": 16, "num_train_epochs": 8}


class RunConfig:
    """Takes layers of settings under the flags' names with underscores. A later layer wins.

    `settings` holds only what was given, as plain JSON values.
    """

    def __init__(self, *layers: Mapping[str, Any]) -> None:
        self.settings = json.loads(json.dumps(reduce(_overridden, layers), default=os.fspath))
        for name in self.settings.keys() - setting_names():
            raise DlossError(f"{name!r} is not a setting.{did_you_mean(name, setting_names())}")
        preset = load_preset(name).settings if (name := self.settings.get("preset")) else {}
        self._with_preset = _overridden(preset, self.settings)
        self.data = DataOptions(**self._of(DataOptions))
        self.columns = Columns(**self._of(Columns))
        self.model = ModelOptions(**self._of(ModelOptions))
        self.features = FeatureOptions(**self._of(FeatureOptions))
        self.embedding = EmbedSettings(**self._of(EmbedSettings))
        self.validation = ValidationOptions(**self._of(ValidationOptions))
        self.loss = replace(_recipe(self.model.recipe), **self._of(DiagnosticLossConfig))

    @property
    def reads_features(self) -> bool:
        """Whether the run trains a projector and decoder on frozen features, not a vision-language model."""
        return bool(self.embedding.encoder or self.features.features)

    @property
    def scores_validation(self) -> bool:
        """Whether evaluation writes reports, as it must when anything but a loss picks the best model."""
        deciding = self.settings.get("metric_for_best_model") or "loss"
        return self.validation.score_validation or "loss" not in deciding

    @property
    def output_dir(self) -> Path:
        require(self.settings.get("output_dir"), "Give --output-dir: the folder to write to.")
        return Path(os.path.expanduser(self.settings["output_dir"]))

    @property
    def store_folder(self) -> Path:
        return Path(os.path.expanduser(self.features.features or self.output_dir / "features"))

    @property
    def base_model(self) -> str:
        """As the saved model records it, to find it again from any working folder."""
        name = os.path.expanduser(self.model.model or self.features.decoder)
        return os.path.realpath(name) if os.path.isdir(name) else name

    def check_model_choice(self) -> None:
        """Refuses settings that the chosen kind of model would ignore."""
        if self.model.model:
            if stray := [*self._of(FeatureOptions), *self._of(EmbedSettings)]:
                raise DlossError(
                    f"--model reads the images itself, so {stray[0]} does not apply. Leave one out; "
                    "the language model that goes with --encoder is named by --decoder."
                )
        elif not self.reads_features:
            raise DlossError(
                "Give --model (a vision-language model), or train on frozen features with --encoder, "
                "--features or --preset."
            )
        is_small = self.reads_features and self.features.decoder == "small"
        for is_unused, group, names, reason in (
            (self.reads_features, ModelOptions, _IMAGE_SETTINGS, "on frozen features, only on --model"),
            (is_small and self.model.lora_r, ModelOptions, "lora_.*", "on the small decoder"),
            (
                not self.model.lora_r,
                ModelOptions,
                "lora_[^r].*|projector_modules|load_in_4bit",
                "with lora_r 0",
            ),
            (not self.model.image_cache, ModelOptions, "image_cache_gb", "without image_cache"),
            (not is_small, FeatureOptions, "small_.*", "on a pretrained decoder"),
            (self.features.projector != "resampler", FeatureOptions, "resampler_tokens", "on this projector"),
            (not self.data.label_table, DataOptions, "blank_labels", "without label_table"),
            (not self.scores_validation, ValidationOptions, ".*_limit", "without score_validation"),
            (not self.reads_features, Columns, "mask_column", "on --model, which reads no volumes"),
        ):
            if is_unused:
                refuse_unused(group, self.settings, names, reason)

    def replace(self, **changes: Any) -> "RunConfig":
        return RunConfig(self.settings, changes)

    def save(self, path: str | Path) -> None:
        """Writes a YAML file that `--config` reads. The Hub token is left out."""
        with atomic_text(path) as stream:
            kept = {name: value for name, value in self.settings.items() if name != "hub_token"}
            yaml.safe_dump(kept, stream, sort_keys=False, allow_unicode=True)

    def training_arguments(self) -> "TrainingArguments":
        """Builds them, which also joins the process group under `accelerate launch`."""
        # Imported here, so that a command's help needs no torch.
        from transformers import TrainingArguments

        from dloss_hf.models.loading import best_device
        from dloss_hf.models.report.build import SMALL_DECODER

        # Without `use_cpu`, several CPU processes would each train alone.
        on_cpu = best_device().type == "cpu"
        values: dict[str, Any] = {**TRAINING_DEFAULTS, "use_cpu": on_cpu, "dataloader_pin_memory": not on_cpu}
        if self.reads_features and self.features.decoder == SMALL_DECODER:
            values |= SMALL_DECODER_DEFAULTS
        given = self._of(TrainingArguments)
        values |= self._evaluation_defaults(given) | given
        values["remove_unused_columns"] = False  # The collator reads the rows, not the model.
        if TrainingArguments.__annotations__["warmup_steps"] is int:  # as in Transformers 4
            warmup = values.pop("warmup_steps")
            values = ({"warmup_ratio": warmup} if warmup < 1 else {"warmup_steps": int(warmup)}) | values
        try:
            return TrainingArguments(**values)
        except (TypeError, ValueError) as error:
            raise DlossError(f"The training settings cannot be used: {error}") from error

    def _evaluation_defaults(self, given: Mapping[str, Any]) -> dict[str, Any]:
        """Any setting that is of no use without evaluation turns it on."""
        defaults: dict[str, Any] = {}
        if self.validation.early_stopping_patience or given.get("metric_for_best_model"):
            defaults["load_best_model_at_end"] = True
        if self.validation.early_stopping_patience:
            defaults["restore_callback_states_from_checkpoint"] = True  # or a resume would count afresh
        picks_best = {**defaults, **given}.get("load_best_model_at_end")
        if given.get("eval_steps"):
            defaults["eval_strategy"] = "steps"
        elif picks_best or self.scores_validation or self.data.validation_fraction:
            defaults["eval_strategy"] = "epoch"
        if given.get("save_steps"):
            defaults["save_strategy"] = "steps"
        elif picks_best and {**defaults, **given}["eval_strategy"] == "steps":
            defaults |= {"save_strategy": "steps", "save_steps": given.get("eval_steps", 500)}
        return defaults

    def _of(self, group: Any) -> dict[str, Any]:
        return given_for(group, self._with_preset)


@cache
def setting_names() -> frozenset[str]:
    from transformers import TrainingArguments

    return frozenset(item.name for group in (*GROUPS.values(), TrainingArguments) for item in fields(group))


def _overridden(earlier: Mapping[str, Any], later: Mapping[str, Any]) -> dict[str, Any]:
    """`later` wins. Another recipe starts afresh, or a file's lambda would stay in a cross-entropy run."""
    if later.get("recipe") not in (None, earlier.get("recipe", "default")):
        earlier = {name: value for name, value in earlier.items() if name not in _RECIPE_SETTINGS}
    return {**earlier, **later}


def _recipe(name: str) -> DiagnosticLossConfig:
    if name == "paper":
        return DiagnosticLossConfig.paper()
    return DiagnosticLossConfig.cross_entropy_only() if name == "cross-entropy" else DiagnosticLossConfig()
