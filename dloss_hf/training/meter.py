"""The logged values, kept on the device until they are logged."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor


class Meter:
    """Sums of named scalars. Every process must add the same names, and read together."""

    def __init__(self) -> None:
        self._names: list[str] = []
        self._sums: Tensor | None = None

    def add(self, values: Mapping[str, Tensor]) -> None:
        row = torch.stack([value.detach().float() for value in values.values()])
        self._names = list(values)
        self._sums = row if self._sums is None else self._sums + row

    def read(self, accelerator: Any) -> dict[str, float]:
        """The sums over all processes."""
        if self._sums is None:
            return {}
        return dict(zip(self._names, accelerator.reduce(self._sums.clone(), "sum").tolist(), strict=True))

    def clear(self) -> None:
        self._sums = None
