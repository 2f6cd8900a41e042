"""The files that a table's cell of scans stands for: one path, several, or images stored in the table."""

import hashlib
import io
import os
import tempfile
from functools import cache
from pathlib import Path
from typing import Any

from PIL import Image

from dloss_hf.files.errors import DlossError
from dloss_hf.files.table_cells import cell_text, listed_items
from dloss_hf.files.tables import Row, Table
from dloss_hf.reports.carried_columns import filled_pattern

MAX_IMAGES_PER_ROW = 64


def scan_paths(table: Table, row: Row, column: str | None, identifier: str) -> list[str]:
    """Absolute paths, none if the cell is empty. `column` may be a pattern such as "scans/{id}.png"."""
    is_pattern = column and column not in table.columns
    value = filled_pattern(str(column), row, identifier) if is_pattern else row.values.get(column or "")
    items = value if isinstance(value, list | tuple) else _listed(table, value)
    if len(items) > MAX_IMAGES_PER_ROW:
        raise DlossError(
            f"{row.where}: {len(items)} images are over the limit of {MAX_IMAGES_PER_ROW} a row."
        )
    return [os.path.abspath(path) for item in items if (path := _path(table, item))]


def mask_path(table: Table, row: Row, column: str | None, identifier: str) -> str:
    cell = column and (
        row.text(column) if column in table.columns else filled_pattern(column, row, identifier)
    )
    return str(table.resolve(cell).absolute()) if cell else ""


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
        path = scratch_folder() / hashlib.sha256(item).hexdigest()
        path.write_bytes(item)
        return path
    return table.resolve(cell_text(item)) if cell_text(item) else None


def scratch_folder() -> Path:
    return Path(_scratch().name)


@cache
def _scratch() -> tempfile.TemporaryDirectory[str]:
    """Holds the images stored inside tables until the process ends, so that they need not stay in memory."""
    return tempfile.TemporaryDirectory(prefix="dloss-hf-images-")
