"""Doing a thing once, when `accelerate launch` runs a command in several processes."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock
from transformers import TrainingArguments


def say(arguments: TrainingArguments, message: str) -> None:
    if arguments.process_index == 0:
        print(message, file=sys.stderr)


@contextmanager
def first_process_first(arguments: TrainingArguments, folder: Path) -> Iterator[None]:
    """The others enter after the first has left. They wait on a file, since a barrier would time out."""
    if arguments.world_size == 1:
        yield
        return
    folder.mkdir(parents=True, exist_ok=True)
    lock = FileLock(folder / ".first-process.lock")
    if arguments.process_index == 0:
        lock.acquire()
    arguments.distributed_state.wait_for_everyone()
    if arguments.process_index != 0:
        lock.acquire()
    try:
        yield
    finally:
        lock.release()
