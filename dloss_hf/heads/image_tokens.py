"""The image tokens that a decoder is given, and the scores that a fitted projector has put in them."""

from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn

from dloss_hf.heads.model_parts import text_decoder
from dloss_hf.heads.output_layer import pretrained_models
from dloss_hf.loss.calibration import Calibration
from dloss_hf.loss.target_batch import STATED, UNSTATED

# In standard deviations. A decoder learns a wide gap between "stated" and "not stated" from few reports.
MARGIN = 1.0


def image_positions(model: nn.Module, inputs: Mapping[str, Any], ends: Tensor | None = None) -> Tensor | None:
    """[B, T] bool: the image placeholders, up to each row's column in `ends` [B]. None if not known."""
    names = ("image_token_id", "image_token_index")
    marks = (getattr(inner.config, name, None) for inner in pretrained_models(model) for name in names)
    mark, ids = next((mark for mark in marks if mark is not None), None), inputs.get("input_ids")
    if mark is None or ids is None:
        return None
    if ends is None:
        return ids == mark
    return (ids == mark) & (torch.arange(ids.shape[1], device=ids.device) < ends[:, None])


def at_decoder_input(
    model: nn.Module, is_image: Tensor | None, change: Callable[[Tensor, Tensor], Tensor]
) -> AbstractContextManager[Any]:
    """In a pass on that batch, `change` gets the embeddings [B, T, width] and `is_image` [B, T]."""
    if is_image is None:
        return nullcontext()

    def hook(module: nn.Module, args: Any, kwargs: dict[str, Any]) -> Any:
        given = kwargs.get("inputs_embeds")
        if given is None or given.shape[1] != is_image.shape[1] or len(given) % len(is_image):
            return None
        own = is_image.to(given.device).repeat_interleave(len(given) // len(is_image), dim=0)  # for beams
        with torch.autocast(given.device.type, enabled=False):
            return args, kwargs | {"inputs_embeds": change(given, own)}

    return text_decoder(model).register_forward_pre_hook(hook, with_kwargs=True)


def mean_token(embeddings: Tensor, is_image: Tensor) -> Tensor:
    """[B, width], from `embeddings` [B, T, width] and `is_image` [B, T]."""
    total = torch.where(is_image[..., None], embeddings.detach(), 0).sum(dim=1, dtype=torch.float32)
    return total / is_image.sum(dim=1, keepdim=True).clamp(min=1)


class ShownScores:
    """Each of K findings has a direction, and its score is how far the mean image token lies along it."""

    def __init__(self, calibration: Calibration) -> None:
        self.findings = [(one.organ, one.concept) for one in calibration.read]
        self._directions = torch.tensor([one.direction for one in calibration.read])
        self._thresholds = torch.tensor([one.stated_above for one in calibration.read])

    def read(self, embeddings: Tensor, is_image: Tensor) -> Tensor:
        """[B, K], from `embeddings` [B, T, width] and `is_image` [B, T]."""
        directions = self._directions.to(embeddings.device)
        return mean_token(embeddings, is_image) @ directions.T / directions.square().sum(dim=1)

    def corrected(self, embeddings: Tensor, is_image: Tensor, stated: Tensor) -> Tensor:
        """The embeddings, with each score on the side of its threshold that `stated` [B, K] asks for."""
        scores, device = self.read(embeddings, is_image), embeddings.device
        above, stated = scores - self._thresholds.to(device), stated.to(device)
        shift = (MARGIN - above).relu() * (stated == STATED) - (MARGIN + above).relu() * (stated == UNSTATED)
        moved = (shift @ self._directions.to(device)).to(embeddings.dtype)
        return embeddings + is_image[..., None] * moved[:, None]
