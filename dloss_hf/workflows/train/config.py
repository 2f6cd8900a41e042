"""One flat set of settings for a training run, from a YAML file, flags or Python.

config = RunConfig.load("run.yaml", seed=1)
train(config.replace(lambda_pos=0.01, output_dir="runs/a"))
"""

import argparse
from collections.abc import Mapping
from dataclasses import fields, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import yaml

from dloss_hf.files.atomic import atomic_text
from dloss_hf.files.errors import DlossError
from dloss_hf.imaging.settings import EmbedSettings
from dloss_hf.loss.config import DiagnosticLossConfig
from dloss_hf.workflows.options import Columns, DataOptions, FeatureOptions, ModelOptions, ValidationOptions
from dloss_hf.workflows.presets import load_preset
from dloss_hf.workflows.run_flags import (
    TRAINING_DEFAULTS,
    RunParser,
    setting_flags,
    setting_name,
    typed_settings,
)

if TYPE_CHECKING:
    from transformers import TrainingArguments

_IMAGE_SETTINGS = ("projector_modules", "tile_images", "max_image_size")
_RECIPE_SETTINGS = {item.name for item in fields(DiagnosticLossConfig)} - {"response_template", "head"}

# A decoder that starts from random weights needs larger steps, and more of them.
SMALL_DECODER_DEFAULTS = {"learning_rate": 2e-3, "per_device_train_batch_size": 16, "num_train_epochs": 8}


class RunConfig:
    """`settings` holds only what was given, under the flags' names with underscores."""

    def __init__(self, settings: Mapping[str, Any], *, source: str = "The settings") -> None:
        self.settings = typed_settings(settings, source)
        preset = load_preset(name).settings if (name := self.settings.get("preset")) else {}
        self._with_preset = _overridden(typed_settings(preset, "The preset"), self.settings)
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
        elif stray := [name for name in _IMAGE_SETTINGS if name in self._of(ModelOptions)]:
            raise DlossError(f"{stray[0]} applies to --model alone, and this run reads frozen features.")

    @classmethod
    def load(cls, path: str | Path | None = None, /, **overrides: Any) -> "RunConfig":
        saved = typed_settings(_read_yaml(Path(path)), str(path)) if path else {}
        return cls(_overridden(saved, typed_settings(overrides, "The settings")))

    def replace(self, **changes: Any) -> "RunConfig":
        return RunConfig(_overridden(self.settings, typed_settings(changes, "The settings")))

    def save(self, path: str | Path) -> None:
        """Writes a YAML file that `load` reads. The Hub token is left out."""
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
        values = {**TRAINING_DEFAULTS, "use_cpu": on_cpu, "dataloader_pin_memory": not on_cpu}
        if self.reads_features and self.features.decoder == SMALL_DECODER:
            values |= SMALL_DECODER_DEFAULTS
        given = self._of(TrainingArguments)
        values |= self._evaluation_defaults(given) | given
        values["remove_unused_columns"] = False  # The collator reads the rows, not the model.
        try:
            return TrainingArguments(**values)
        except (TypeError, ValueError) as error:
            raise DlossError(f"The training settings cannot be used: {error}") from error

    def _evaluation_defaults(self, given: Mapping[str, Any]) -> dict[str, Any]:
        """Any setting that is of no use without evaluation turns it on."""
        defaults: dict[str, Any] = {}
        if self.validation.early_stopping_patience or given.get("metric_for_best_model"):
            defaults["load_best_model_at_end"] = True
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
        given = {name: value for name, value in self._with_preset.items() if value is not None}
        return {item.name: given[item.name] for item in fields(group) if item.name in given}


def run_parser(**settings: Any) -> RunParser:
    """A parser for `config_from_flags`. A command adds flags of its own with `parents`."""
    return RunParser(**settings)


def config_from_flags(flags: argparse.Namespace) -> RunConfig:
    """The run that `run_parser`'s result describes. A command's own flags are ignored."""
    given = {name: value for name, value in vars(flags).items() if name in setting_flags()}
    return RunConfig.load(flags.config, **given)


def _overridden(earlier: Mapping[str, Any], later: Mapping[str, Any]) -> dict[str, Any]:
    """`later` wins. Another recipe starts afresh, or a file's lambda would stay in a cross-entropy run."""
    if later.get("recipe") not in (None, earlier.get("recipe", "default")):
        earlier = {name: value for name, value in earlier.items() if name not in _RECIPE_SETTINGS}
    return {**earlier, **later}


def _recipe(name: str) -> DiagnosticLossConfig:
    if name == "paper":
        return DiagnosticLossConfig.paper()
    return DiagnosticLossConfig.cross_entropy_only() if name == "cross-entropy" else DiagnosticLossConfig()


def _read_yaml(path: Path) -> dict[str, Any]:
    try:
        text = path.read_bytes()
        content, tree = yaml.safe_load(text), yaml.compose(text, Loader=yaml.SafeLoader)
    except OSError as error:
        raise DlossError(f"{path} cannot be read: {error.strerror}.") from error
    except yaml.YAMLError as error:
        raise DlossError(f"{path} is not valid YAML: {' '.join(str(error).split())}") from error
    if tree is None or not isinstance(content, dict):
        raise DlossError(f"{path} must hold one `name: value` line for each setting.")
    seen = set()
    for key, _ in tree.value:
        if setting_name(key.value) in seen:
            raise DlossError(f"{path}, line {key.start_mark.line + 1}: {key.value!r} is set twice. Keep one.")
        seen.add(setting_name(key.value))
    return content
