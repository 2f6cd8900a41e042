"""Finding before the work starts what would otherwise fail, or destroy an input, at its end."""

import os
from collections.abc import Iterable
from pathlib import Path

from dloss_hf.files.errors import DlossError


def check_is_no_input(output: str | Path, inputs: Iterable[object]) -> None:
    """`inputs` may hold anything. Only the paths among them count."""
    if not os.path.exists(output):
        return
    for path in inputs:
        if isinstance(path, str | os.PathLike) and os.path.exists(path) and os.path.samefile(output, path):
            raise DlossError(f"{output} is one of this command's inputs. Write to another place.")


def check_output_file(path: Path, inputs: Iterable[object], *suffixes: str) -> None:
    """With no `suffixes`, the file may have any name."""
    check_is_no_input(path, inputs)
    if path.is_dir():
        raise DlossError(f"{path} is a folder. Give the name of a file to write.")
    if suffixes and path.suffix.lower() not in suffixes:
        raise DlossError(f"{path} is not named for the format that is written. End it in {suffixes[0]}.")
