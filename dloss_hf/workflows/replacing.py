"""Replacing a folder's earlier results only once the new ones are whole."""

import shutil
from collections.abc import Iterable
from pathlib import Path

# Where a job with --overwrite works, inside its output folder, until it has finished.
REPLACEMENT = "dloss-replacement"
_MOVING = ".dloss-moving"


def move_in(source: Path, stale: Iterable[Path]) -> None:
    """Removes `stale`, and moves what `source` holds up into its parent."""
    for path in list(stale):
        remove(path)
    source.rename(source.with_name(_MOVING))
    finish_moving(source.parent)


def finish_moving(folder: Path) -> None:
    """Also completes a `move_in` that a kill cut short."""
    for path in list((folder / _MOVING).glob("*")):
        # A README that is still there is the user's own.
        if path.name != "README.md" or not (folder / path.name).exists():
            remove(folder / path.name)
            path.rename(folder / path.name)
    remove(folder / _MOVING)


def remove(path: Path) -> None:
    shutil.rmtree(path) if path.is_dir() and not path.is_symlink() else path.unlink(missing_ok=True)
