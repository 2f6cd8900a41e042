"""Generated data and a tiny model, to try things on without a download. None of it is real.

Example: `table, model = samples.chest_xrays("data", studies=200), samples.tiny_model("model")`
"""

import csv
import os
from collections.abc import Callable
from pathlib import Path
from tempfile import TemporaryDirectory

from dloss_hf.files.errors import DlossError, require
from dloss_hf.files.versioned import read_versioned, write_versioned
from dloss_hf.workflows.demo.drawings import draw_studies, save_model_for_drawings
from dloss_hf.workflows.phantom import write_phantoms

__all__ = ["chest_xrays", "ct_studies", "tiny_model"]

_MARKER = "dloss_sample.json"


def chest_xrays(folder: str | Path, studies: int = 1000) -> Path:
    """Draw chest "X-rays" with four rare findings, and return their CSV table of `id, split, image, text`."""
    return _sample(folder, "chest_xrays", studies, _draw_chest_xrays) / "reports.csv"


def ct_studies(folder: str | Path, studies: int = 120) -> Path:
    """Draw abdominal "CT" volumes, and return their CSV table of `id, volume, mask, split, text, lesions`."""
    return _sample(folder, "ct_studies", studies, write_phantoms) / "studies.csv"


def tiny_model(folder: str | Path) -> Path:
    """Save a LLaVA with random weights that fits `chest_xrays`, with its processor, and return its folder."""
    return _sample(folder, "tiny_model", 1, lambda scratch, _: save_model_for_drawings(scratch, seed=0))


def _draw_chest_xrays(folder: Path, studies: int) -> None:
    rows = draw_studies(folder, train=studies - studies // 5, test=studies // 5, seed=0)
    with (folder / "reports.csv").open("w", encoding="utf-8", newline="") as stream:
        table = csv.DictWriter(stream, ["id", "split", "image", "text"], extrasaction="ignore")
        table.writeheader()
        table.writerows(rows)


def _sample(folder: str | Path, name: str, size: int, write: Callable[[Path, int], object]) -> Path:
    """Fills a new or empty folder, whole or not at all. One that holds this very sample is left as it is."""
    require(isinstance(size, int) and size > 0, f"studies must be a whole number, 1 or more, not {size!r}.")
    folder, mark = Path(os.path.expanduser(folder)), {"sample": name, "size": size}
    if (folder / _MARKER).is_file() and read_versioned(folder / _MARKER, "sample", 1) == mark:
        return folder
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise DlossError(f"{folder} holds something other than this sample. Name a new or empty folder.")
    folder.mkdir(parents=True, exist_ok=True)
    with TemporaryDirectory(dir=folder, prefix=".partial-") as scratch:
        write(Path(scratch), size)
        for path in list(Path(scratch).iterdir()):
            path.rename(folder / path.name)
    write_versioned(folder / _MARKER, "sample", 1, mark)
    return folder
