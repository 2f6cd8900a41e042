"""Progress bars on standard error, so that standard output holds results alone."""

from collections.abc import Iterable, Iterator
from typing import TypeVar

from tqdm.auto import tqdm

Item = TypeVar("Item")


def with_progress(items: Iterable[Item], description: str, total: int | None = None) -> Iterator[Item]:
    yield from tqdm(items, desc=description, total=total, mininterval=0.5)
