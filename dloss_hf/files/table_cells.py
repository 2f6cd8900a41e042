"""What a cell or a column name says, whichever format it came from."""

import math
import os
import re
from ast import literal_eval
from collections.abc import Iterable
from difflib import get_close_matches
from functools import lru_cache
from pathlib import Path
from typing import Any

# Thai, Lao, Tibetan, Burmese, Khmer, Japanese and Chinese, which put no spaces between words.
UNSPACED_LETTER = (
    r"[\u0e00-\u109f\u1780-\u17ff\u3040-\u30ff\u3400-\u9fff\uf900-\ufaff\uff66-\uff9f\U00020000-\U0003ffff]"
)
NAME_WORDS = 4  # the most that the name of a column or a group has
_LONGEST_NAME = 120
_SENTENCE_END = re.compile(r"[^\W\d][.!?](\s|$)|[\n\r\u3002]")
_SCAN_FILE = re.compile(r"\.(png|jpe?g|tiff?|bmp|gif|webp|dcm|nii|gz|np[yz]|pth?|safetensors)$", re.I)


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


def shown_cell(cell: object, *, words: int = 1, like: Iterable[str] = ()) -> str:
    """A user's cell for a message: in quotation marks if it is a name, and otherwise "(text)".

    Any cell may hold a report, as when the wrong column was chosen, so every message quotes cells with this.
    A name has up to `words` words, or is a near miss of one in `like`. Give a path as a `Path`.
    """
    text = unseen = str(cell)
    if isinstance(cell, Path):
        found = next((part for part in (cell, *cell.parents) if os.path.exists(part)), "")
        unseen = "" if _SCAN_FILE.search(text) else text.removeprefix(str(found))
    is_near = len(text) <= _LONGEST_NAME and get_close_matches(fold_name(text), map(fold_name, like), 1, 0.8)
    # `repr` also spells out a terminal's escape codes.
    return repr(text) if is_near or is_name(unseen, words) else "(text)"


def is_name(text: str, words: int = 1) -> bool:
    """Whether the text is too short to be part of a report. Numbers do not count as words."""
    if len(text) > _LONGEST_NAME or _SENTENCE_END.search(text):
        return False
    spaced = re.sub(f"{UNSPACED_LETTER}{{1,2}}", " word ", text)
    return sum(any(map(str.isalpha, word)) for word in spaced.split()) <= words


def listed_items(cell: str) -> list[Any]:
    """The items of a cell that holds a list as JSON or pandas writes it, or has separators between them."""
    if not cell.lstrip().startswith("["):
        return re.split("[;|\n]" if re.search("[;|\n]", cell) else ",", cell)
    try:
        return list(literal_eval(cell.strip()))
    except (ValueError, SyntaxError, TypeError, MemoryError, RecursionError):
        return [cell]
