"""Progress bars on standard error, so that standard output holds results alone."""

from collections.abc import Iterable, Iterator
from typing import TypeVar

from tqdm.auto import tqdm

Item = TypeVar("Item")


def with_progress(items: Iterable[Item], description: str, total: int | None = None) -> Iterator[Item]:
    yield from tqdm(items, desc=description, total=total, mininterval=0.5)


def progress_if_slow(items: Iterable[Item], description: str) -> Iterable[Item]:
    """For one of many stages, each of which takes a moment on a small input."""
    return tqdm(items, desc=description, delay=2, mininterval=0.5, leave=False)
