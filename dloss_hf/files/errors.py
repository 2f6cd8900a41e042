"""The one error that users are meant to read, and helpers that word it."""

from collections.abc import Iterable
from difflib import get_close_matches
from importlib import import_module
from types import ModuleType


class DlossError(ValueError):
    """Bad input or an unsupported setup. The message names the cause and the fix."""


def require(condition: object, message: str) -> None:
    if not condition:
        raise DlossError(message)


def did_you_mean(name: str, valid: Iterable[str]) -> str:
    """A sentence that offers the nearest valid name, with a leading space; empty if there is none."""
    by_folded = {candidate.casefold(): candidate for candidate in valid}
    nearest = get_close_matches(name.casefold(), by_folded, n=1, cutoff=0)
    return f" The nearest valid name is {by_folded[nearest[0]]!r}." if nearest else ""


def import_extra(module: str, extra: str) -> ModuleType:
    """Import a module that one of the package's extras provides."""
    try:
        return import_module(module)
    except ImportError as error:
        raise DlossError(
            f"{module} could not be imported ({error}). "
            f"Install the {extra!r} extra: pip install '.[{extra}]' in the dloss-hf checkout."
        ) from error
