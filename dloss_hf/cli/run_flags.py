"""The settings of `train` and `tune`, read from flags and from a YAML file by the same parser."""

import argparse
from collections.abc import Mapping, Sequence
from functools import cache
from pathlib import Path
from typing import Any, get_args, get_origin, get_type_hints

import yaml

from dloss_hf.cli.parsing import CommandParser, default_note, flag_of
from dloss_hf.files.errors import DlossError, did_you_mean, require
from dloss_hf.workflows.train.config import GROUPS, TRAINING_DEFAULTS, RunConfig, setting_names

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


def parse_run(parser: CommandParser, argv: Sequence[str]) -> tuple[RunConfig, argparse.Namespace]:
    """Adds the run's flags to a command's own, and returns the run that they describe and all the flags."""
    parser.add_argument("--help-all", action="help", help="also list every flag of TrainingArguments")
    parser.add_argument("--config", metavar="YAML", help="settings by their flags' names; flags win")
    flags = _with_settings(parser, is_brief=bool({"-h", "--help"} & set(argv))).parse_args(argv)
    given = {name: value for name, value in vars(flags).items() if name in setting_names()}
    return read_config(flags.config, **given), flags


def read_config(path: str | Path | None, /, **overrides: Any) -> RunConfig:
    saved = typed_settings(_read_yaml(Path(path)), str(path)) if path else {}
    return RunConfig(saved, overrides)


def typed_settings(settings: Mapping[str, Any], source: str) -> dict[str, Any]:
    """Each value as its flag would give it. YAML reads 1e-4 as text and `no` as false, for example."""
    words, as_given = [], {}
    for key, value in settings.items():
        name, known = setting_name(key), setting_names()
        require(name in known, f"{source}: {key!r} is not a setting.{did_you_mean(name, known)}")
        if value is None or (isinstance(value, dict | list) and _takes_nested_values(name)):
            as_given[name] = value
        elif isinstance(value, dict):
            raise DlossError(f"{source}: {name} cannot be {value!r}. Put text in quotes if it has braces.")
        else:
            items = value if isinstance(value, list) else [value]
            words += [f"--{name}={'no' if item is False else item}" for item in items]
    try:
        return vars(_settings_parser().parse_known_args(words)[0]) | as_given
    except argparse.ArgumentError as error:
        raise DlossError(f"{source}: {error}.") from None


def setting_name(key: object) -> str:
    return str(key).strip().replace("-", "_").lower()


def _takes_nested_values(name: str) -> bool:
    """Trainer takes some settings, such as `report_to` and `fsdp_config`, as a list or a mapping too."""
    from transformers import TrainingArguments

    hint = get_type_hints(TrainingArguments).get(name)
    return any((get_origin(kind) or kind) in (dict, list) for kind in get_args(hint))


@cache
def _settings_parser() -> CommandParser:
    return _with_settings(CommandParser(exit_on_error=False))


def _with_settings(parser: CommandParser, *, is_brief: bool = False) -> CommandParser:
    """`is_brief` is for `--help`, which comes at once if Transformers is not imported."""
    for title, group in GROUPS.items():
        parser.add_settings(group, title)
    if is_brief:
        add = parser.add_argument_group("training", "The commonest of TrainingArguments' flags.").add_argument
        for name, text in _COMMON_TRAINING_FLAGS.items():
            add(flag_of(name), metavar="X", help=text + default_note(TRAINING_DEFAULTS.get(name)))
    else:
        from transformers import TrainingArguments

        parser.add_settings(TrainingArguments, "training", TRAINING_DEFAULTS)
    return parser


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
