"""The images in a collated batch, whatever a model calls them and however it stacks them."""

import hashlib
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor

_IMAGE_KEY = re.compile("pixel|image|video|feature|volume")
_OTHER_KEY = re.compile("mask|weight|sizes|grid|inputs_embeds")
# Not 0, since Idefics3 and its kin drop a picture of zeros as padding.
_GREY = 1e-3


def image_entries(batch: Mapping[str, Any]) -> dict[str, Any]:
    return {
        key: value
        for key, value in batch.items()
        if value is not None
        and not _OTHER_KEY.search(key)
        and (
            _IMAGE_KEY.search(key)
            or (torch.is_tensor(value) and value.is_floating_point() and value.ndim > 1)
        )
    }


def with_blank_images(batch: Mapping[str, Any]) -> dict[str, Any]:
    """The same prompts and shapes, with every picture an even grey."""
    return {**batch, **{key: _blank(value) for key, value in image_entries(batch).items()}}


def _blank(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return type(value)(map(_blank, value))
    if isinstance(value, Mapping):
        return with_blank_images(value)
    if isinstance(value, Image.Image):
        return Image.new(value.mode, value.size, "gray")
    if not _holds_pixels(value):
        return value
    if isinstance(value, np.ndarray):
        return _blank(torch.tensor(value)).numpy()
    blank = torch.full_like(value, _GREY if value.is_floating_point() else 128)
    if value.ndim < 5:
        return blank
    is_picture = value.flatten(2).any(dim=2).bool()  # [B, pictures]: the others pad a row
    return blank * is_picture.view(*is_picture.shape, *[1] * (value.ndim - 2))


def _holds_pixels(value: Any) -> bool:
    is_array = isinstance(value, Tensor | np.ndarray) and value.ndim > 1
    return is_array and ("float" in str(value.dtype) or "uint8" in str(value.dtype))


def image_digests(batch: Mapping[str, Any], image_tokens: Sequence[int]) -> list[bytes]:
    """A digest of each example's images. `image_tokens` counts each example's placeholders."""
    digests = [hashlib.sha256() for _ in image_tokens]
    for images in image_entries(batch).values():
        if isinstance(images, Mapping):
            parts: Any = [[own] for own in image_digests(images, image_tokens)]
        elif isinstance(images, list | tuple) or _holds_pixels(images):
            parts = map(_pixel_bytes, _split(images, image_tokens))
        else:
            continue
        for digest, own in zip(digests, parts, strict=True):
            for part in own:
                digest.update(part)
    return [digest.digest() for digest in digests]


def _split(images: Any, image_tokens: Sequence[int]) -> list[Any]:
    """Each example's share: in proportion to its placeholders, as Qwen-VL stacks patches, or else its row."""
    total, size = sum(image_tokens), len(images)
    if total and not any(count * size % total for count in image_tokens):
        counts = [count * size // total for count in image_tokens]
    else:
        counts = [
            size // len(image_tokens) + (at < size % len(image_tokens)) for at in range(len(image_tokens))
        ]
    return [images[stop - count : stop] for count, stop in zip(counts, np.cumsum(counts), strict=True)]


def _pixel_bytes(images: Any) -> Iterator[Any]:
    """Without the zeros that pad them, which depend on the rest of the batch."""
    if isinstance(images, list | tuple):
        for part in images:
            yield from _pixel_bytes(part)
    elif isinstance(images, Image.Image):
        yield images.tobytes()
    elif _holds_pixels(images) and len(images):
        values = np.ravel(images.detach().cpu().float().numpy() if isinstance(images, Tensor) else images)
        yield values[: len(values) - int(np.argmax(values[::-1] != 0))]
