"""Whether a user's own loss is scaled for gradient accumulation."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from torch import Tensor
from torch.overrides import TorchFunctionMode

from dloss_hf.files.errors import DlossError


class _Uses(TorchFunctionMode):
    def __init__(self, watched: Tensor) -> None:
        super().__init__()
        self._watched, self.any = watched, False

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        self.any |= any(value is self._watched for value in (*args, *(kwargs or {}).values()))
        return func(*args, **(kwargs or {}))


@contextmanager
def requiring_use_of(num_items: Tensor) -> Iterator[None]:
    """Around a loss that Trainer will not divide, because it expects the loss to divide by `num_items`."""
    with _Uses(num_items) as uses:
        yield
    if not uses.any:
        raise DlossError(
            "Your loss ignores num_items_in_batch, so it is too large by the accumulation steps, which "
            "weakens Diagnostic Loss. Divide its sum by num_items_in_batch or, if it is a compute_loss that "
            "returns a mean, set trainer.model_accepts_loss_kwargs = False."
        )
