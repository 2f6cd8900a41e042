"""Reading the table that `dloss-hf embed` is given."""

from pathlib import Path

from dloss_hf.data.reader import column_for, column_names
from dloss_hf.data.scan_cells import mask_path, scan_paths
from dloss_hf.files.errors import DlossError
from dloss_hf.files.table_columns import MASK_COLUMNS, SCAN_COLUMNS, SCAN_ID_COLUMNS
from dloss_hf.files.tables import open_table
from dloss_hf.imaging.scans import Scan


def read_scans(
    path: str | Path,
    *,
    id_column: str | None = None,
    image_column: str | None = None,
    mask_column: str | None = None,
    precomputed: bool = False,
) -> tuple[list[Scan], int]:
    """The table's scans, and the number of rows that name no file."""
    scan_names = ("features", *SCAN_COLUMNS) if precomputed else SCAN_COLUMNS
    required = column_names([id_column, image_column, mask_column])
    table = open_table(path, required=required, usual=scan_names)
    ids = column_for(table, "id_column", [id_column] if id_column else SCAN_ID_COLUMNS)
    files = column_for(table, "image_column", [image_column] if image_column else scan_names)
    masks = column_for(table, "mask_column", [mask_column]) if mask_column else table.find(*MASK_COLUMNS)
    organs = table.find("organ")
    scans, without_file = [], 0
    for row in table:
        paths = tuple(map(Path, scan_paths(table, row, files, row.text(ids))))
        if not paths:
            without_file += 1
        elif not row.text(ids):
            raise DlossError(f"{row.where}: the {ids!r} cell is empty. Fill it in, or remove the row.")
        else:
            mask = Path(cell) if (cell := mask_path(table, row, masks, row.text(ids))) else None
            scans.append(Scan(row.text(ids), paths, mask, row.text(organs) if organs else "", row.where))
    if not scans:
        raise DlossError(f"{path} has no row with a file in its {files!r} column.")
    return scans, without_file
