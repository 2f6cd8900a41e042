"""The files that a table's cell of scans stands for: one path, several, or images stored in the table."""

import hashlib
import io
import os
import tempfile
from collections.abc import Iterable
from functools import cache
from pathlib import Path
from typing import Any

from PIL import Image

from dloss_hf.data.examples import Example
from dloss_hf.files.errors import DlossError, reading
from dloss_hf.files.progress import progress_if_slow
from dloss_hf.files.table_cells import cell_text, listed_items, shown_cell
from dloss_hf.files.tables import Row, Table

MAX_IMAGES_PER_ROW = 64


def scan_paths(table: Table, row: Row, column: str | None) -> list[str]:
    """Absolute paths, none if the cell is empty."""
    value = row.values.get(column or "")
    items = value if isinstance(value, list | tuple) else _listed(table, value)
    if len(items) > MAX_IMAGES_PER_ROW:
        raise DlossError(
            f"{row.where}: {len(items)} images are over the limit of {MAX_IMAGES_PER_ROW} a row."
        )
    return [os.path.abspath(path) for item in items if (path := _path(table, item))]


def check_images(examples: Iterable[Example]) -> None:
    """Reads each image's header, so that a file that is no image stops a run before its first step."""
    first_row = {path: example["where"] for example in examples for path in example["images"]}
    for path, where in progress_if_slow(first_row.items(), "Checking images"):
        shown = f"{where}: {shown_cell(Path(path))}"
        if not os.path.exists(path):
            raise DlossError(
                f"{shown} does not exist. Paths are relative to the table; --image-column names their column."
            )
        with reading(
            shown, "cannot be opened as an image", "Give PNG, JPEG or TIFF; volumes need --encoder."
        ):
            Image.open(path).close()


def _listed(table: Table, value: Any) -> list[Any]:
    if not isinstance(value, str) or os.path.exists(table.resolve(value)):
        return [value]
    return listed_items(value)


def _path(table: Table, item: Any) -> Path | None:
    if isinstance(item, Image.Image):
        if getattr(item, "filename", ""):
            return Path(item.filename)  # type: ignore[attr-defined]
        stream = io.BytesIO()
        item.save(stream, format="TIFF", compression="tiff_deflate")
        item = stream.getvalue()
    if isinstance(item, dict):
        item = item.get("bytes") or item.get("path")
    if isinstance(item, bytes):
        path = Path(_scratch().name, hashlib.sha256(item).hexdigest())
        path.write_bytes(item)
        return path
    return table.resolve(cell_text(item)) if cell_text(item) else None


@cache
def _scratch() -> tempfile.TemporaryDirectory[str]:
    """Holds the images stored inside tables until the process ends, so that they need not stay in memory."""
    return tempfile.TemporaryDirectory(prefix="dloss-hf-images-")
