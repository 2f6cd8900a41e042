"""Merlin and SPECTRE, through their own PyPI packages. Each downloads its weights when first used."""

import sys
from collections.abc import Sequence
from contextlib import redirect_stdout
from importlib import import_module
from types import ModuleType
from typing import Any

import torch
from PIL import Image

from dloss_hf.files.errors import DlossError
from dloss_hf.imaging.crops import Crop
from dloss_hf.imaging.hub_encoder import weights_digest

_PACKAGES = {"merlin": "merlin-vlm", "spectre": "spectre-fm"}


class PackagedEncoder:
    def __init__(self, name: str, device: torch.device) -> None:
        self._name = name
        self._device = device
        package = _package(name)
        try:
            with redirect_stdout(sys.stderr):
                if name == "merlin":
                    model = package.Merlin(RadiologyReport=True).model.encode_image
                else:
                    model = package.SpectreImageFeatureExtractor.from_pretrained("spectre-large")
        except (OSError, ValueError, RuntimeError) as error:
            raise DlossError(f"{_PACKAGES[name]} could not load its weights: {error}") from error
        self._model = model.to(device).eval()
        self.weights = weights_digest(self._model)

    def encode_images(self, images: Sequence[Image.Image]) -> list[Any]:
        raise DlossError(f"{self._name} reads CT volumes, not 2-D images.")

    @torch.no_grad()
    def encode_crop(self, crop: Crop) -> torch.Tensor:
        voxels = crop.voxels.to(self._device)
        if self._name == "merlin":
            return self._model(voxels[None, None])
        return self._model(voxels[None], max_crops_per_forward=16)


def _package(name: str) -> ModuleType:
    try:
        return import_module(name)
    except (ImportError, RuntimeError) as error:
        raise DlossError(
            f"The encoder {name} could not be imported ({error}). Run: pip install {_PACKAGES[name]}"
        ) from error
