"""When it is safe to run a `module:function` that a saved model names."""

import hashlib
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path

import huggingface_hub.constants

from dloss_hf.imaging.function_encoder import neighbours_importable

_PHANTOM_ENCODER = "dloss_hf.workflows.phantom:encode"


def remember_as_trusted(name: str) -> None:
    """Notes that this user chose the function, so that models trained with it may run it unasked."""
    with suppress(OSError):
        if not is_trusted(name):
            note = _note(name)
            note.parent.mkdir(parents=True, exist_ok=True)
            note.write_text(name, encoding="utf-8")


def is_trusted(name: str) -> bool:
    """Runs none of the function's code."""
    return name == _PHANTOM_ENCODER or _note(name).is_file()


def _note(name: str) -> Path:
    module = name.rpartition(":")[0]
    place = module
    if not module.endswith(".py"):
        # The place counts too: a downloaded folder may hold a module with a trusted one's name.
        with neighbours_importable(name), suppress(ImportError, ValueError):
            spec = find_spec(module.partition(".")[0])
            place = str(spec and (spec.origin or list(spec.submodule_search_locations or ())))
    digest = hashlib.sha256(f"{name}\n{place}".encode()).hexdigest()[:32]
    return Path(huggingface_hub.constants.HF_HOME, "dloss_hf", "trusted_encoders", digest)
