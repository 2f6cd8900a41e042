"""The image tokens that a decoder is given, and the scores that a fitted projector has put in them."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn

from dloss_hf.heads.interception import replaced
from dloss_hf.heads.model_parts import VisionParts, text_decoder
from dloss_hf.heads.output_layer import pretrained_models
from dloss_hf.loss.calibration import Calibration
from dloss_hf.loss.target_batch import STATED, UNSTATED

# In standard deviations. A decoder learns a wide gap between "stated" and "not stated" from few reports.
MARGIN = 1.0


class ImageTokens:
    """Where a model's images enter its decoder. It is made once, since finding that walks every module."""

    def __init__(self, model: nn.Module) -> None:
        self.decoder, self.projectors = text_decoder(model), VisionParts(model).projectors
        parts = self.decoder.modules() if self.decoder else ()
        self.layers = next((part for part in parts if isinstance(part, nn.ModuleList)), ())
        names = ("image_token_id", "image_token_index")
        marks = (getattr(inner.config, name, None) for inner in pretrained_models(model) for name in names)
        self._mark = next((mark for mark in marks if mark is not None), None)

    def positions(self, inputs: Mapping[str, Any], ends: Tensor | None = None) -> Tensor | None:
        """[B, T] bool: the placeholders, up to each row's column in `ends` [B]. None if they are unknown."""
        if (marks := inputs.get("placeholder_mask")) is None:  # A report model's batch has one.
            if self._mark is None or "input_ids" not in inputs:
                return None
            marks = inputs["input_ids"] == self._mark
        is_early = True if ends is None else torch.arange(marks.shape[1], device=marks.device) < ends[:, None]
        return marks.bool() & is_early

    def changed(
        self, is_image: Tensor | None, change: Callable[[Tensor, Tensor], Tensor]
    ) -> AbstractContextManager[Any]:
        """In a pass on that batch, `change` gets the decoder's input [B, T, width] and `is_image` [B, T]."""
        if is_image is None:
            return nullcontext()

        def hook(module: nn.Module, args: Any, kwargs: dict[str, Any]) -> Any:
            given = kwargs.get("inputs_embeds")
            if given is None or given.shape[1] != is_image.shape[1] or len(given) % len(is_image):
                return None
            own = is_image.to(given.device).repeat_interleave(len(given) // len(is_image), dim=0)  # for beams
            with torch.autocast(given.device.type, enabled=False):
                return args, kwargs | {"inputs_embeds": change(given, own)}

        return self.decoder.register_forward_pre_hook(hook, with_kwargs=True)

    @contextmanager
    def at_middle(self, look: Callable[[Tensor], None]) -> Iterator[None]:
        """In each pass, `look` gets the output [B, T, width] of the decoder's middle layer."""
        layer = self.layers[(len(self.layers) - 1) // 2]
        with (
            replaced(layer, "gradient_checkpointing", False),  # One kind of it would hide the gradient.
            layer.register_forward_hook(lambda _, __, out: look(out[0] if isinstance(out, tuple) else out)),
        ):
            yield

    def state_size(self, ids: Tensor) -> float:
        """The median length of the middle layer's output, for a text of `ids` [T]."""
        states: list[Tensor] = []
        with self.at_middle(states.append):
            self.decoder(input_ids=ids[None], use_cache=False)
        return float(states[0].float().norm(dim=2).median())

    def has_weight(self, sample: list[float]) -> bool:
        """Whether a weight of the projector starts with these values, in any precision."""
        wanted = torch.tensor(sample)
        weights = (weight for part in self.projectors for weight in part.parameters())
        starts = (weight.detach().flatten()[: len(sample)].float().cpu() for weight in weights)
        return any(len(one) == len(wanted) and (one - wanted).norm() < 0.01 * wanted.norm() for one in starts)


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

    def of_means(self, means: Tensor) -> Tensor:
        """[B, K], from each row's mean image token, [B, width]."""
        self._directions = directions = self._directions.to(means.device)
        return means @ directions.T / directions.square().sum(dim=1)

    def corrected(self, embeddings: Tensor, is_image: Tensor, stated: Tensor) -> Tensor:
        """The embeddings, with each score on the side of its threshold that `stated` [B, K] asks for."""
        scores, device = self.of_means(mean_token(embeddings, is_image)), embeddings.device
        above, stated = scores - self._thresholds.to(device), stated.to(device)
        shift = (MARGIN - above).relu() * (stated == STATED) - (MARGIN + above).relu() * (stated == UNSTATED)
        moved = (shift @ self._directions).to(embeddings.dtype)
        return embeddings + is_image[..., None] * moved[:, None]
