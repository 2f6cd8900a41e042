"""Finding a table's header under any title rows, and the separator or sheet that holds it."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice, zip_longest
from statistics import median_high
from typing import Any

from dloss_hf.files.errors import DlossError
from dloss_hf.files.table_cells import cell_text, fold_name, is_empty

# Row number, the row's place where "FILE, row N" is not it, and the values by column.
Record = tuple[int, str | None, dict[str, Any]]
# One way to read a file as rows of cells: with one separator, or one sheet.
CellRows = Callable[[], Iterator[Sequence[Any]]]
# Whether a row of cells has the column names that the caller looks for.
HeaderTest = Callable[[Sequence[Any]], bool]

_ROWS_SEARCHED = 50


def header_test(required: Sequence[str], usual: Sequence[str]) -> HeaderTest:
    """A header has all the required names or, where none is required, any usual one."""
    wanted, enough = [fold_name(name) for name in required or usual], all if required else any
    return lambda cells: enough(name in map(fold_name, map(cell_text, cells)) for name in wanted)


@dataclass(frozen=True)
class Layout:
    """Where the header is, in one way to read a file. `regularity` is the share of rows as wide as it."""

    cell_rows: CellRows
    header_number: int
    header: list[str]
    has_required: bool = False
    regularity: float = 0.0
    error: DlossError | None = None

    def records(self, place: str, *, ragged: bool = False) -> Iterator[Record]:
        """`place` is the file or sheet. A sheet is `ragged`: it stores no empty cells at a row's end."""
        named = [(index, name) for index, name in enumerate(self.header) if name]
        width = named[-1][0] + 1
        for number, cells in islice(enumerate(self.cell_rows(), 1), self.header_number, None):
            filled = _width(cells)
            if filled > width or (filled and len(cells) < width and not ragged):
                count = filled if filled > width else len(cells)
                raise DlossError(
                    f"{place}, row {number}: the row has {count} cell{'s' * (count > 1)}, "
                    f"but the header (row {self.header_number}) has {width}. Give every row a cell for each "
                    "named column, and put text that holds the separator or a line break in quotation marks."
                )
            # Files that were joined end to end repeat their header.
            if all(cell_text(cell) == (name or "") for cell, name in zip_longest(cells, self.header)):
                continue
            values = {name: cells[index] if index < len(cells) else None for index, name in named}
            yield number, f"{place}, row {number}", values


def _width(cells: Sequence[Any]) -> int:
    return next((count for count in range(len(cells), 0, -1) if not is_empty(cells[count - 1])), 0)


def find_header(cell_rows: CellRows, is_header: HeaderTest) -> Layout:
    rows: list[tuple[int, Sequence[Any]]] = []
    error = None
    try:
        filled = ((number, cells) for number, cells in enumerate(cell_rows(), 1) if _width(cells))
        for row in islice(filled, _ROWS_SEARCHED):
            rows.append(row)
    except DlossError as raised:  # counts only if this turns out to be the right separator
        error = raised
    if not rows:
        return Layout(cell_rows, 0, [], error=error)

    named = [row for row in rows if is_header(row[1])]
    # A title is narrower than the table below it.
    usual_width = median_high(_width(cells) for _, cells in rows)
    wide = [row for row in named or rows if _width(row[1]) >= usual_width]
    number, header = (wide or named)[0]

    below = [cells for later, cells in rows if later > number]
    alike = sum(len(cells) == len(header) for cells in below)
    regularity = (alike + 1) / (len(below) + 1) if len(header) > 1 else 0.0
    return Layout(cell_rows, number, [cell_text(cell) for cell in header], bool(named), regularity, error)
