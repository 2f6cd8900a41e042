"""The one flag parser, which every command uses."""

import argparse
import os
import re
import warnings
from collections.abc import Mapping
from dataclasses import MISSING, fields
from enum import EnumMeta
from pathlib import Path
from types import UnionType
from typing import Any, Literal, Union, get_args, get_origin, get_type_hints

from dloss_hf.files.errors import DlossError, did_you_mean

CONCEPTS_HELP = "chest-xray, chest-ct, abdominal-ct, a path or a Hub id"
_NAMES_AN_INPUT = re.compile(
    r".*_column|data|config|concepts|labels|label_table|target_file|split|organ|group_by"
)


class _Store(argparse.Action):
    """A flag of one value. Given twice, it overrides a setting and says so, but never drops an input."""

    def __call__(self, parser: Any, namespace: Any, value: Any, flag: str | None = None) -> None:
        earlier = parser.given.get(self.dest, value)
        if earlier != value and _NAMES_AN_INPUT.fullmatch(self.dest):
            raise DlossError(f"{flag} is given twice, and takes one value here. Keep one.")
        if earlier != value:
            warnings.warn(f"{flag} is given twice, and its last value is used.", stacklevel=2)
        parser.given[self.dest] = value
        setattr(namespace, self.dest, value)


class _OneOrMore(argparse.Action):
    """Text where the flag is given once, and a list where it is repeated."""

    def __call__(self, parser: Any, namespace: Any, value: Any, flag: str | None = None) -> None:
        values = parser.given[self.dest] = [*parser.given.get(self.dest, ()), value]
        setattr(namespace, self.dest, values if len(values) > 1 else value)


class CommandParser(argparse.ArgumentParser):
    def __init__(self, **settings: Any) -> None:
        super().__init__(allow_abbrev=False, **settings)
        self.register("action", None, _Store)

    def parse_known_args(self, args: Any = None, namespace: Any = None) -> Any:
        """Takes `--id_column` for `--id-column`, as Transformers does, without listing both in the help."""
        self.given: dict[str, Any] = {}
        flags = self._option_string_actions
        flags |= {flag[:2] + flag[2:].replace("-", "_"): action for flag, action in flags.items()}
        parsed, unknown = super().parse_known_args(args, namespace)
        if unknown and unknown[0].startswith("-"):
            self.error(f"{unknown[0]!r} is not a flag.{did_you_mean(unknown[0], flags)}")
        return parsed, unknown

    def add_table(self, description: str, *, required: bool = True) -> None:
        """Its path is then `flags.table or flags.data`."""
        either = self.add_mutually_exclusive_group(required=required)
        either.add_argument("table", nargs="?", metavar="TABLE", help=description)
        either.add_argument("--data", metavar="TABLE", help="the same, as `train` spells it")

    def add_settings(self, group: Any, title: str, defaults: Mapping[str, Any] | None = None) -> None:
        """A flag for each field of the dataclass `group`. One that is not given is left out of the result."""
        add = self.add_argument_group(title, argument_default=argparse.SUPPRESS).add_argument
        types = get_type_hints(group)
        for item in (item for item in fields(group) if item.init):
            default = (defaults or {}).get(item.name, item.default)
            text = item.metadata.get("help", "") + default_note(default)
            # The default decides for warmup_steps, which is a whole number in Transformers 4.
            hint = float if isinstance(default, float) else types[item.name]
            add(flag_of(item.name), help=text, **_form(hint, item.metadata))
            if default is True:
                add(flag_of(f"no_{item.name}"), dest=item.name, action="store_false")


def user_path(text: str) -> Path:
    """`Path.expanduser` would raise for a name such as ~scan1.png."""
    return Path(os.path.expanduser(text))


def flag_of(name: str) -> str:
    return f"--{name.replace('_', '-')}"


def default_note(default: Any) -> str:
    return "" if default in (None, MISSING) else f" (default: {default})"


def _form(hint: Any, metadata: Mapping[str, Any]) -> dict[str, Any]:
    """The arguments of `add_argument` for a field of this type."""
    kinds = get_args(hint) if get_origin(hint) in (Union, UnionType) else (hint,)
    form = {key: metadata[key] for key in ("choices", "nargs", "const") if key in metadata}
    if bool in kinds:
        return {"type": true_or_false, "nargs": "?", "const": True, "metavar": "true|false"}
    if get_origin(hint) is Literal:
        return {"choices": get_args(hint)}
    if isinstance(kinds[0], EnumMeta):
        return {"choices": [member.value for member in kinds[0].__members__.values()]}  # type: ignore[var-annotated]
    if get_origin(kinds[0]) is list:
        form, kinds = {"nargs": "+", "action": "extend"}, get_args(kinds[0])
    elif str in kinds and list[str] in kinds:
        form = {"action": _OneOrMore}
    kind = kinds[0] if kinds[0] in (int, float) else str
    return {"type": kind, "metavar": None if "choices" in form else "X", **form}


def true_or_false(text: str) -> bool:
    from transformers.hf_argparser import string_to_bool

    return string_to_bool(text)
