"""Scoring has many stages, and on a small test set each takes a moment. Only the slow ones get a bar."""

from collections.abc import Iterable
from typing import TypeVar

from tqdm.auto import tqdm

Item = TypeVar("Item")


def progress_if_slow(items: Iterable[Item], description: str) -> Iterable[Item]:
    return tqdm(items, desc=description, delay=2, mininterval=0.5, leave=False)
