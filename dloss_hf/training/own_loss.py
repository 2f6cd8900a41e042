"""Whether a user's own loss is scaled for gradient accumulation and for several processes."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from torch import Tensor
from torch.overrides import TorchFunctionMode

from dloss_hf.files.errors import DlossError

_IF_A_MEAN = "if it is a compute_loss that returns a mean, set trainer.model_accepts_loss_kwargs = False"


class _Arithmetic(TorchFunctionMode):
    """Notes whether the step's count of labels is used, and whether a scalar is scaled by the processes."""

    def __init__(self, num_items: Tensor, processes: int) -> None:
        super().__init__()
        self._num_items, self._processes = num_items, processes
        self.uses_count = self.uses_processes = False

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        self.uses_count |= any(value is self._num_items for value in (*args, *(kwargs or {}).values()))
        if len(args) == 2 and type(args[1]) in (int, float) and args[1] == self._processes:
            name = getattr(func, "__name__", "").strip("_")
            multiplies_loss = name in ("mul", "rmul", "imul") and args[0].numel() == 1
            self.uses_processes |= multiplies_loss or ("div" in name and args[0] is self._num_items)
        return func(*args, **(kwargs or {}))


@contextmanager
def requiring_exact_scale(num_items: Tensor, micro_batches: int, processes: int) -> Iterator[None]:
    """Around a loss that Trainer will not divide, because it expects the loss to divide by `num_items`.

    `num_items` counts the labels of `micro_batches` batches on each of `processes` processes.
    """
    with _Arithmetic(num_items, processes) as seen:
        yield
    if not seen.uses_count and (micro_batches > 1 or seen.uses_processes):
        factor = "the accumulation steps" if micro_batches > 1 else "the number of processes"
        raise DlossError(
            f"Your loss ignores num_items_in_batch, so it is too large by {factor}, which weakens "
            f"Diagnostic Loss. Divide its sum by num_items_in_batch or, {_IF_A_MEAN}."
        )
    if processes > 1 and seen.uses_count and not seen.uses_processes:
        raise DlossError(
            "Your compute_loss divides by num_items_in_batch, which counts the labels of all processes, and "
            "their gradients are then averaged. So it is too small by the number of processes, beside "
            "Diagnostic Loss. Multiply it by self.accelerator.num_processes, as Trainer does, or set "
            "average_tokens_across_devices=False."
        )
