"""What a cell or a column name says, whichever format it came from."""

import json
import math
import re
from functools import lru_cache
from typing import Any


@lru_cache(maxsize=4096)
def fold_name(name: str) -> str:
    """A column name without what people vary: letter case, spaces, hyphens and underscores."""
    return "".join(name.casefold().replace("_", " ").replace("-", " ").split()).lstrip("\ufeff")


def is_empty(value: Any) -> bool:
    if isinstance(value, str):
        return not value.strip()
    return value is None or (isinstance(value, float) and math.isnan(value))


def cell_text(value: Any) -> str:
    if isinstance(value, str):
        # Word processors leave no-break spaces, and fixed-width exports pad with NUL.
        return value.replace("\xa0", " ").replace("\0", "").strip()
    if is_empty(value):
        return ""
    # pandas turns a column of whole numbers into floats as soon as one cell is blank.
    if isinstance(value, float) and value.is_integer():
        return str(int(value))
    return str(value)


def shown_cell(cell: str) -> str:
    """A cell for a message. A wrongly chosen column may hold reports, which stay out of messages."""
    is_prose = len(cell.split()) > 3 or (" " in cell and cell.endswith("."))
    return "(text)" if is_prose else repr(cell[:80])


def typed_list(cell: str) -> list[Any]:
    """A list as JSON or pandas, with its single quotes, writes it. Raises ValueError for anything else."""
    return list(json.loads(cell if '"' in cell else cell.replace("'", '"')))


def listed_paths(cell: str) -> list[Any]:
    """The paths of a cell that holds a JSON or Python list, or has separators between them."""
    if not cell.lstrip().startswith("["):
        return re.split("[;|\n]" if re.search("[;|\n]", cell) else ",", cell)
    try:
        return typed_list(cell)
    except ValueError:
        return [cell]
