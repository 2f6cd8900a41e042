"""The user's own `module:function` as an encoder."""

import inspect
import os
import runpy
import sys
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from importlib import import_module
from pathlib import Path
from typing import Any

import torch
from PIL import Image

from dloss_hf.files.errors import DlossError
from dloss_hf.imaging.checksums import code_digest
from dloss_hf.imaging.crops import Crop


class FunctionEncoder:
    """Calls `function(image)` or `function(voxels)`, plus `mask`, `organ` and `spacing` if it names them."""

    def __init__(self, name: str) -> None:
        self._name = name
        self._function = _imported(name)
        module, _, function = name.rpartition(":")
        source = module if module.endswith(".py") else getattr(sys.modules[module], "__file__", None) or ""
        # This package's own encoder must open its stores in every release, however its code is tidied.
        is_users = source.endswith(".py") and not module.startswith("dloss_hf.")
        self.weights = code_digest(Path(source), function) if is_users else None
        self._parameters: Sequence[str] = []
        with suppress(ValueError):  # a built-in function has no signature
            self._parameters = list(inspect.signature(self._function).parameters)[1:]

    def encode_images(self, images: Sequence[Image.Image]) -> list[Any]:
        return [self._call(image, mask=None, organ="", spacing=None) for image in images]

    def encode_crop(self, crop: Crop) -> Any:
        return self._call(crop.voxels, mask=crop.mask, organ=crop.organ, spacing=crop.spacing)

    @torch.no_grad()
    def _call(self, view: Any, **known: Any) -> Any:
        wanted = {name: known[name] for name in known if name in self._parameters}
        try:
            with neighbours_importable(self._name):
                return self._function(view, **wanted)
        except Exception as error:
            # The first frame is this one, and the second is the user's own.
            frame = traceback.extract_tb(error.__traceback__)[:2][-1]
            place = f" at line {frame.lineno}" if frame.filename != __file__ else ""
            raise DlossError(
                f"the encoder {self._name} raised {type(error).__name__}{place}: {error}"
            ) from error


def _imported(name: str) -> Callable[..., Any]:
    module, _, attribute = name.rpartition(":")
    try:
        with neighbours_importable(name):
            if module.endswith(".py"):
                function = runpy.run_path(module).get(attribute)
            else:
                function = getattr(import_module(module), attribute, None)
    except Exception as error:
        raise DlossError(
            f"The encoder {name} could not be imported ({type(error).__name__}: {error}). Name a module "
            "that is installed or in the working folder, or a file: path/to/encoder.py:function."
        ) from error
    if not callable(function):
        raise DlossError(f"The encoder {name} does not exist: {module} has no function {attribute!r}.")
    return function


@contextmanager
def neighbours_importable(name: str) -> Iterator[None]:
    """Adds the folder of the encoder's file, or else the working folder, to the end of the import path."""
    module = name.rpartition(":")[0]
    folder = os.path.dirname(module) if module.endswith(".py") else os.getcwd()
    sys.path.append(folder)
    try:
        yield
    finally:
        del sys.path[len(sys.path) - 1 - sys.path[::-1].index(folder)]
