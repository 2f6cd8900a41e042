"""Outputs that appear whole or not at all."""

import os
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TextIO

from dloss_hf.files.errors import DlossError


@contextmanager
def atomic_path(path: str | Path) -> Iterator[Path]:
    """A scratch path beside `path`. The file written there replaces `path` if the block succeeds."""
    path = Path(path)
    if path.is_dir():
        raise DlossError(f"{path} is a folder. Give the name of a file to write.")
    path.parent.mkdir(parents=True, exist_ok=True)
    scratch = path.with_name(f".{uuid.uuid4().hex[:8]}.partial.{path.name}")
    try:
        yield scratch
        os.replace(scratch, path)
    finally:
        scratch.unlink(missing_ok=True)


@contextmanager
def atomic_text(path: str | Path) -> Iterator[TextIO]:
    """A UTF-8 text stream whose content replaces `path` if the block succeeds."""
    with atomic_path(path) as scratch, scratch.open("w", encoding="utf-8", newline="") as stream:
        yield stream
