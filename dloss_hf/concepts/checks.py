"""Shape checks for the parts of a vocabulary, worded for the person who typed it."""

from collections.abc import Iterable, Mapping
from typing import Any

from dloss_hf.files.errors import DlossError, did_you_mean


def named_parts(value: Any, what: str, valid: Iterable[str] | None = None) -> Mapping[str, Any]:
    """`value` as a mapping from names, which must be among `valid` if that is given."""
    if not isinstance(value, Mapping):
        raise DlossError(f"{what} must be an object of names and values, not a {type(value).__name__}.")
    for name in value:
        if not isinstance(name, str) or not name.strip():
            raise DlossError(f"{what} holds the name {name!r}. Names must be text and not empty.")
        if valid is not None and name not in valid:
            raise DlossError(f"{what} holds the unknown name {name!r}.{did_you_mean(name, valid)}")
    return value


def phrase_list(value: Any, what: str) -> tuple[str, ...]:
    """`value` as distinct phrases in their given order, with runs of white space made single."""
    if isinstance(value, set | frozenset):
        value = sorted(value, key=str)
    if not isinstance(value, list | tuple):
        raise DlossError(f'{what} must be a list such as ["one phrase", "another"], not {value!r}.')
    for phrase in value:
        if not isinstance(phrase, str) or not phrase.strip():
            raise DlossError(f"{what} holds {phrase!r}. Phrases must be text and not empty.")
    return tuple(dict.fromkeys(" ".join(phrase.split()) for phrase in value))


def merged(base: Mapping[str, Any], additions: Mapping[str, Any]) -> dict[str, Any]:
    """`base` with `additions` merged in at every depth. Lists are joined and other values replaced."""
    result = dict(base)
    for key, value in additions.items():
        old = result.get(key)
        if isinstance(old, Mapping) and isinstance(value, Mapping):
            value = merged(old, value)
        elif isinstance(old, list | tuple) and isinstance(value, list | tuple):
            value = [*old, *value]
        result[key] = value
    return result
