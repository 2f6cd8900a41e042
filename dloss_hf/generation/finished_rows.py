"""Sparing `generate` the rows whose reports have ended, which it would compute until the last one ends."""

import copy
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn
from transformers import Cache, GenerationMixin
from transformers.integrations import is_deepspeed_zero3_enabled, is_fsdp_managed_module

from dloss_hf.heads.probe import uses_tf32

_IS_EXACT: WeakKeyDictionary[nn.Module, bool] = WeakKeyDictionary()


def generating_module(model: Any) -> Any | None:
    """The innermost, since adapters, BLIP-2 and the report model hand generation on to a model they hold."""
    return next((one for one in reversed([*model.modules()]) if isinstance(one, GenerationMixin)), None)


@contextmanager
def skipping_finished_rows(model: Any, stop_ids: Sequence[int]) -> Iterator[None]:
    """For one greedy call of `model.generate`, which still sees a whole batch and chooses every token."""
    generator = generating_module(model)
    # Every process of a sharded model must make the same calls, and the check makes two more.
    is_sharded = is_deepspeed_zero3_enabled() or any(map(is_fsdp_managed_module, model.modules()))
    if generator is None or is_sharded or generator.config.is_encoder_decoder:
        yield
        return
    rows = _UnfinishedRows(stop_ids)
    with (
        generator.register_forward_pre_hook(rows.narrow_inputs, with_kwargs=True),
        generator.register_forward_hook(rows.widen_logits),
    ):
        yield


class _UnfinishedRows:
    def __init__(self, stop_ids: Sequence[int]) -> None:
        self._stop_ids = torch.tensor(stop_ids)
        self._kept: Tensor | None = None  # [rows in the cache]: their places in the batch
        self._logits: Tensor | None = None  # [B, 1, V]

    def narrow_inputs(self, model: Any, args: Any, inputs: dict[str, Any]) -> Any:
        if self._kept is None or not _IS_EXACT.get(model, True) or inputs.get("input_ids") is None:
            return None
        goes_on = ~torch.isin(inputs["input_ids"][:, -1].cpu()[self._kept], self._stop_ids)
        if goes_on.any() and not goes_on.all():
            if model not in _IS_EXACT:
                _IS_EXACT[model] = _gives_the_same_logits(model, inputs, goes_on.nonzero()[:, 0])
            if _IS_EXACT[model]:
                _cache(inputs).reorder_cache(goes_on.nonzero()[:, 0])
                self._kept = self._kept[goes_on]
        return args, _take_rows(inputs, self._kept)

    def widen_logits(self, model: Any, args: Any, output: Any) -> None:
        if self._kept is None or self._logits is None:  # after the prompts
            self._kept, self._logits = torch.arange(len(output.logits)), output.logits[:, -1:].clone()
        elif len(self._kept) < len(self._logits):
            # The other rows keep stale logits, and `generate` pads them whatever those say.
            self._logits[self._kept] = output.logits
            output.logits = self._logits


def _cache(inputs: dict[str, Any]) -> Cache:
    (cache,) = (value for value in inputs.values() if isinstance(value, Cache) and not value.is_compileable)
    return cache


def _take_rows(inputs: dict[str, Any], rows: Tensor) -> dict[str, Any]:
    taken = dict(inputs)
    for name, value in inputs.items():
        if isinstance(value, Tensor) and value.ndim > 1:
            axis = int(name == "position_ids" and value.ndim == 3)  # Qwen-VL's are [axes, B, T].
            if len(rows) < value.shape[axis] == len(inputs["input_ids"]):
                taken[name] = value.index_select(axis, rows.to(value.device))
    return taken


def _gives_the_same_logits(model: Any, inputs: dict[str, Any], rows: Tensor) -> bool:
    """Takes one step on copies of the cache, with every row and with `rows` alone."""
    try:
        whole = model.forward(**copy.deepcopy(inputs)).logits[rows]
        fewer = copy.deepcopy(_take_rows(inputs, rows))
        _cache(fewer).reorder_cache(rows)
        error = (model.forward(**fewer).logits - whole).float().norm() / whole.float().norm()
        if error < (1e-3 if whole.dtype == torch.float32 and not uses_tf32(whole.device) else 0.05):
            return True
        cause = "its logits would change"
    except Exception as failure:  # A model with a cache or inputs of its own may raise anything.
        cause = f"leaving them out raises {type(failure).__name__}"
    warnings.warn(f"{type(model).__name__} keeps computing finished reports, since {cause}.", stacklevel=2)
    return False
