"""The names and types of a run's settings, as flags. Only what needs `TrainingArguments` imports torch."""

import argparse
from collections.abc import Mapping, Sequence
from dataclasses import fields
from functools import cache
from typing import Any, Literal, get_args, get_origin

from dloss_hf.files.errors import DlossError, did_you_mean
from dloss_hf.imaging.settings import EmbedSettings
from dloss_hf.loss.config import DiagnosticLossConfig
from dloss_hf.workflows.options import Columns, DataOptions, FeatureOptions, ModelOptions, ValidationOptions

_OWN_GROUPS: tuple[Any, ...] = (
    DataOptions,
    Columns,
    ModelOptions,
    FeatureOptions,
    EmbedSettings,
    ValidationOptions,
    DiagnosticLossConfig,
)
_OWN_NAMES = {item.name for group in _OWN_GROUPS for item in fields(group)}
_COMMON_TRAINING_FLAGS = {
    "output_dir": "the folder for the trained model",
    "num_train_epochs": "passes over the training rows (default: 3)",
    "max_steps": "stop after this many updates instead",
    "learning_rate": "the peak of the schedule",
    "per_device_train_batch_size": "rows in each forward pass",
    "gradient_accumulation_steps": "forward passes in each update (default: 1)",
    "seed": "of the new weights, dropout and the order of rows (default: 42)",
    "resume_from_checkpoint": "a checkpoint-N folder, or the word last",
    "hub_model_id": "where --push-to-hub uploads, privately",
}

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


def all_groups() -> tuple[Any, ...]:
    from transformers import TrainingArguments

    return (*_OWN_GROUPS, TrainingArguments)


class RunParser:
    """Reads `--config` and a flag for every setting. `settings` go to `argparse.ArgumentParser`."""

    def __init__(self, **settings: Any) -> None:
        self._settings = {"formatter_class": argparse.HelpFormatter, "allow_abbrev": False, **settings}

    def parse_args(self, argv: Sequence[str]) -> argparse.Namespace:
        if {"-h", "--help"}.intersection(argv):
            return self._short().parse_args(["--help"])
        parser = self._full()
        flags, unknown = parser.parse_known_args(argv)
        if unknown:
            known = (flag for flag in parser._option_string_actions if "_" not in flag)
            hint = did_you_mean(unknown[0], known) if unknown[0].startswith("-") else ""
            parser.error(f"{unknown[0]!r} is not a flag.{hint}")
        return flags

    def _full(self) -> argparse.ArgumentParser:
        from transformers.hf_argparser import HfArgumentParser, string_to_bool

        parser = HfArgumentParser(all_groups(), **self._settings)
        for action in parser._actions:
            if action.help and action.nargs != 0:
                action.help += _default_note(TRAINING_DEFAULTS.get(action.dest, action.default))
            if action.type is string_to_bool:
                action.nargs, action.const = "?", True  # Every switch works bare, --disable-tqdm too.
            action.default = argparse.SUPPRESS  # so that a flag that was not given overrides nothing
        _add_shared_flags(parser)
        # Replaces the flag above, which would keep only the last table.
        parser.conflict_handler = "resolve"
        parser.add_argument_group("tables").add_argument(
            "--data",
            nargs="+",
            action="extend",
            default=argparse.SUPPRESS,
            metavar="TABLE",
            help=DataOptions.__dataclass_fields__["data"].metadata["help"],
        )
        return parser

    def _short(self) -> argparse.ArgumentParser:
        """For its help alone, which then comes at once."""
        parser = argparse.ArgumentParser(**self._settings)
        _add_shared_flags(parser)
        for group in _OWN_GROUPS:
            add = parser.add_argument_group(getattr(group, "_argument_group_name", "loss")).add_argument
            for item in fields(group):
                is_literal = get_origin(item.type) is Literal
                choices = get_args(item.type) if is_literal else item.metadata.get("choices")
                form: dict[str, Any] = {"choices": choices} if choices else {"metavar": "X"}
                if item.default is False:
                    add(_flag(item.name), action="store_true", help=item.metadata["help"])
                else:
                    add(_flag(item.name), help=item.metadata["help"] + _default_note(item.default), **form)
        add = parser.add_argument_group("training", "The commonest of TrainingArguments' flags.").add_argument
        for name, text in _COMMON_TRAINING_FLAGS.items():
            add(_flag(name), metavar="X", help=text + _default_note(TRAINING_DEFAULTS.get(name)))
        return parser


def _add_shared_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--help-all", action="help", help="also list every flag of TrainingArguments")
    parser.add_argument("--config", metavar="YAML", help="settings by their flags' names; flags win")


def _flag(name: str) -> str:
    return f"--{name.replace('_', '-')}"


def _default_note(default: Any) -> str:
    return "" if default in (None, argparse.SUPPRESS) else f" (default: {default})".replace("%", "%%")


@cache
def setting_flags() -> dict[str, argparse.Action]:
    """The flag of each setting, which knows its type and choices."""
    from transformers import HfArgumentParser

    return {action.dest: action for action in HfArgumentParser(all_groups())._actions if action.nargs != 0}


def setting_name(key: object) -> str:
    return str(key).strip().replace("-", "_").lower()


def typed_settings(settings: Mapping[str, Any], source: str) -> dict[str, Any]:
    typed = {}
    for key, value in settings.items():
        name = setting_name(key)
        if name not in setting_flags():
            raise DlossError(f"{source}: {key!r} is not a setting.{did_you_mean(name, setting_flags())}")
        action = setting_flags()[name]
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
    if isinstance(value, dict | list) and action.dest not in _OWN_NAMES:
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
