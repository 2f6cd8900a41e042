"""One flat set of settings for a training run, from a YAML file, flags or Python.

config = RunConfig.load("run.yaml", seed=1)
train(config.replace(lambda_pos=0.01, output_dir="runs/a"))
"""

import argparse
from collections.abc import Mapping
from dataclasses import fields, replace
from functools import cache
from pathlib import Path
from typing import Any

import yaml
from transformers import HfArgumentParser, TrainingArguments

from dloss_hf.files.atomic import atomic_text
from dloss_hf.files.errors import DlossError, did_you_mean
from dloss_hf.imaging.settings import EmbedSettings
from dloss_hf.loss.config import DiagnosticLossConfig
from dloss_hf.models.loading import best_device
from dloss_hf.models.report.build import SMALL_DECODER
from dloss_hf.workflows.options import Columns, DataOptions, FeatureOptions, ModelOptions, ValidationOptions
from dloss_hf.workflows.presets import load_preset

_GROUPS = (
    DataOptions,
    Columns,
    ModelOptions,
    FeatureOptions,
    EmbedSettings,
    ValidationOptions,
    DiagnosticLossConfig,
    TrainingArguments,
)
_IMAGE_SETTINGS = ("projector_modules", "tile_images", "max_image_size")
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
    """`settings` holds only what was given, under the flags' names with underscores."""

    def __init__(self, settings: Mapping[str, Any], *, source: str = "The settings") -> None:
        self.settings = _typed_settings(settings, source)
        preset = load_preset(name).settings if (name := self.settings.get("preset")) else {}
        self._with_preset = _overridden(_typed_settings(preset, "The preset"), self.settings)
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
        saved = _typed_settings(_read_yaml(Path(path)), str(path)) if path else {}
        return cls(_overridden(saved, _typed_settings(overrides, "The settings")))

    def replace(self, **changes: Any) -> "RunConfig":
        return RunConfig(_overridden(self.settings, _typed_settings(changes, "The settings")))

    def save(self, path: str | Path) -> None:
        """Writes a YAML file that `load` reads. The Hub token is left out."""
        with atomic_text(path) as stream:
            kept = {name: value for name, value in self.settings.items() if name != "hub_token"}
            yaml.safe_dump(kept, stream, sort_keys=False, allow_unicode=True)

    def training_arguments(self) -> TrainingArguments:
        """Builds them, which also joins the process group under `accelerate launch`."""
        # Without `use_cpu`, several CPU processes would each train alone.
        on_cpu = best_device().type == "cpu"
        values = {**TRAINING_DEFAULTS, "use_cpu": on_cpu, "dataloader_pin_memory": not on_cpu}
        if self.reads_features and self.features.decoder == SMALL_DECODER:
            values |= SMALL_DECODER_DEFAULTS
        values |= self._evaluation_defaults() | self._of(TrainingArguments)
        values["remove_unused_columns"] = False  # The collator reads the rows, not the model.
        try:
            return TrainingArguments(**values)
        except (TypeError, ValueError) as error:
            raise DlossError(f"The training settings cannot be used: {error}") from error

    def _evaluation_defaults(self) -> dict[str, Any]:
        """Any setting that is of no use without evaluation turns it on."""
        given, defaults = self._of(TrainingArguments), dict[str, Any]()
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


def run_parser(**settings: Any) -> argparse.ArgumentParser:
    """A parser with `--config` and a flag for every setting. A command may add flags of its own."""
    parser = HfArgumentParser(_GROUPS, formatter_class=argparse.HelpFormatter, allow_abbrev=False, **settings)
    for action in parser._actions:
        default = TRAINING_DEFAULTS.get(action.dest, action.default)
        if action.help and action.nargs != 0 and default not in (None, argparse.SUPPRESS):
            action.help += f" (default: {default})".replace("%", "%%")
        action.default = argparse.SUPPRESS  # so that a flag that was not given overrides nothing
    parser.conflict_handler = "resolve"
    repeatable = parser.add_argument_group("files")
    repeatable.add_argument("--config", metavar="YAML", help="settings by their flags' names; flags win")
    repeatable.add_argument(
        "--data",
        nargs="+",
        action="extend",
        default=argparse.SUPPRESS,
        metavar="TABLE",
        help="a table of scans and reports; repeat it to pool several",
    )
    return parser


def config_from_flags(flags: argparse.Namespace) -> RunConfig:
    """The run that `run_parser`'s result describes. A command's own flags are ignored."""
    given = {name: value for name, value in vars(flags).items() if name in _actions()}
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
    if not isinstance(content, dict):
        raise DlossError(f"{path} must hold one `name: value` line for each setting.")
    seen = set()
    for key, _ in tree.value:
        if _setting_name(key.value) in seen:
            raise DlossError(f"{path}, line {key.start_mark.line + 1}: {key.value!r} is set twice. Keep one.")
        seen.add(_setting_name(key.value))
    return content


@cache
def _actions() -> dict[str, argparse.Action]:
    """The flag of each setting, which knows its type and choices."""
    return {action.dest: action for action in HfArgumentParser(_GROUPS)._actions if action.nargs != 0}


def _setting_name(key: object) -> str:
    return str(key).strip().replace("-", "_").lower()


def _typed_settings(settings: Mapping[str, Any], source: str) -> dict[str, Any]:
    typed = {}
    for key, value in settings.items():
        name = _setting_name(key)
        if name not in _actions():
            raise DlossError(f"{source}: {key!r} is not a setting.{did_you_mean(name, _actions())}")
        action = _actions()[name]
        try:
            typed[name] = _typed(action, value)
        except (TypeError, ValueError, argparse.ArgumentTypeError) as error:
            raise DlossError(f"{source}: {name} cannot be {value!r}. It takes {_kind(action)}.") from error
    return typed


def _typed(action: argparse.Action, value: Any) -> Any:
    """`value` as its flag would give it. YAML reads 1e-4 as text and `no` as false, for example."""
    if value is None:
        return None
    if action.nargs == "+":
        return [_scalar(action, item) for item in (value if isinstance(value, list | tuple) else [value])]
    if isinstance(value, dict | list) and action.dest in TrainingArguments.__dataclass_fields__:
        if action.type in (int, float) or action.choices:
            raise TypeError
        return value
    if value is False and action.choices and "no" in action.choices:
        return "no"
    return _scalar(action, value)


def _scalar(action: argparse.Action, value: Any) -> Any:
    if isinstance(value, dict | list) or not callable(action.type):
        raise TypeError
    typed = action.type(str(value))
    if action.choices and typed not in action.choices:
        raise ValueError
    return typed


def _kind(action: argparse.Action) -> str:
    if action.choices:
        return "one of " + ", ".join(map(str, action.choices))
    kinds: dict[Any, str] = {
        int: "a whole number",
        float: "a number",
        str: "text, in quotes if it has braces",
    }
    return kinds.get(action.type, "true or false")
