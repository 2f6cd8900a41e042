"""Finding the header in a grid of cells, under any title rows, and the separator or sheet that holds it."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice, zip_longest
from pathlib import Path
from statistics import median_high
from typing import Any

from dloss_hf.files.errors import DlossError
from dloss_hf.files.table_cells import cell_text, fold_name, is_empty

# Row number, the row's place where "FILE, row N" is not it, and the values by column.
Record = tuple[int, str | None, dict[str, Any]]
# One way to read a file as rows of cells: with one separator, or one sheet.
Grid = Callable[[], Iterator[Sequence[Any]]]

_ROWS_SEARCHED = 50


@dataclass(frozen=True)
class Wanted:
    """The column names by which a header is known: all the required ones, or else any usual one."""

    required: Sequence[str]
    usual: Sequence[str]

    def is_header(self, cells: Sequence[Any]) -> bool:
        names = {fold_name(cell_text(cell)) for cell in cells}
        if self.required:
            return names.issuperset(map(fold_name, self.required))
        return not names.isdisjoint(map(fold_name, self.usual))


@dataclass(frozen=True)
class Layout:
    grid: Grid
    header_number: int
    header: list[str]
    has_required: bool = False
    regularity: float = 0.0
    error: DlossError | None = None

    def records(self, path: Path) -> Iterator[Record]:
        named = [(index, name) for index, name in enumerate(self.header) if name]
        width = named[-1][0] + 1
        for number, cells in islice(enumerate(self.grid(), 1), self.header_number, None):
            if not all(map(is_empty, cells[width:])):
                raise DlossError(
                    f"{path}, row {number}: the row has {_width(cells)} cells, but the header (row "
                    f"{self.header_number}) has {width}. Name every column, and put text that holds the "
                    "separator in quotation marks."
                )
            # Files that were joined end to end repeat their header.
            if all(cell_text(cell) == (name or "") for cell, name in zip_longest(cells, self.header)):
                continue
            yield number, None, {name: cells[index] if index < len(cells) else None for index, name in named}


def best_grid(grids: Sequence[Grid], wanted: Wanted, *, first_that_fits: bool) -> Layout:
    """The reading with the required columns. Among sheets the first wins, among separators the tidiest."""
    layouts = [_find_header(grid, wanted) for grid in grids]
    if first_that_fits:
        best = max(layouts, key=lambda layout: (layout.has_required, min(len(layout.header), 2)))
    else:
        best = max(layouts, key=lambda layout: (layout.has_required, layout.regularity, len(layout.header)))
    if best.error:
        raise best.error
    return best


def _width(cells: Sequence[Any]) -> int:
    return max((index + 1 for index, cell in enumerate(cells) if not is_empty(cell)), default=0)


def _find_header(grid: Grid, wanted: Wanted) -> Layout:
    rows: list[tuple[int, Sequence[Any]]] = []
    error = None
    try:
        filled = ((number, cells) for number, cells in enumerate(grid(), 1) if _width(cells))
        for row in islice(filled, _ROWS_SEARCHED):
            rows.append(row)
    except DlossError as raised:  # counts only if this turns out to be the right separator
        error = raised
    if not rows:
        return Layout(grid, 0, [], error=error)

    named = [row for row in rows if wanted.is_header(row[1])]
    # A title is narrower than the table below it.
    usual_width = median_high(_width(cells) for _, cells in rows)
    wide = [row for row in named or rows if _width(row[1]) >= usual_width]
    number, header = (wide or named)[0]

    below = [cells for later, cells in rows if later > number]
    alike = sum(len(cells) == len(header) for cells in below)
    regularity = (alike + 1) / (len(below) + 1) if len(header) > 1 else 0.0
    return Layout(grid, number, [cell_text(cell) for cell in header], bool(named), regularity, error)
