"""Generated data and a tiny model, to try things on without a download. None of it is real."""

import csv
import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

from dloss_hf.files.errors import DlossError
from dloss_hf.files.versioned import read_versioned, write_versioned
from dloss_hf.workflows.demo.drawings import IMAGE_SIZE, SENTENCES, write_demo_table
from dloss_hf.workflows.phantom import write_phantoms

__all__ = ["chest_xrays", "ct_studies", "tiny_model"]

_MARKER = "dloss_sample.json"


def chest_xrays(folder: str | Path, studies: int = 1000) -> Path:
    """Draw chest "X-rays" with four rare findings, and return their CSV table of `id, split, image, text`."""
    if not _holds(folder := Path(folder).expanduser(), "chest_xrays", studies):
        with _filling(folder, "chest_xrays", studies) as scratch:
            drawn = write_demo_table(scratch, train=studies - studies // 5, test=studies // 5, seed=0)
            with (scratch / "reports.csv").open("w", encoding="utf-8", newline="") as stream:
                table = csv.DictWriter(stream, ["id", "split", "image", "text"], extrasaction="ignore")
                table.writeheader()
                table.writerows(map(json.loads, drawn.read_bytes().splitlines()))
            drawn.unlink()
    return folder / "reports.csv"


def ct_studies(folder: str | Path, studies: int = 120) -> Path:
    """Draw abdominal "CT" volumes, and return their CSV table of `id, volume, mask, split, text, lesions`."""
    if not _holds(folder := Path(folder).expanduser(), "ct_studies", studies):
        with _filling(folder, "ct_studies", studies) as scratch:
            write_phantoms(scratch, studies)
    return folder / "studies.csv"


def tiny_model(folder: str | Path) -> Path:
    """Save a LLaVA with random weights that fits `chest_xrays`, with its processor, and return its folder."""
    from dloss_hf.models.prompts import REPORT_PROMPT
    from dloss_hf.models.tiny import save_tiny_model

    if not _holds(folder := Path(folder).expanduser(), "tiny_model", 1):
        with _filling(folder, "tiny_model", 1) as scratch:
            save_tiny_model(scratch, [*SENTENCES, REPORT_PROMPT], image_size=IMAGE_SIZE, seed=0)
    return folder


def _holds(folder: Path, sample: str, size: int) -> bool:
    """Whether an earlier call left this very sample, as when a notebook is run again."""
    if not isinstance(size, int) or size < 1:
        raise DlossError(f"studies must be a whole number, 1 or more, not {size!r}.")
    marker = folder / _MARKER
    if marker.is_file() and read_versioned(marker, "sample", 1) == {"sample": sample, "size": size}:
        return True
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise DlossError(f"{folder} holds something other than this sample. Name a new or empty folder.")
    return False


@contextmanager
def _filling(folder: Path, sample: str, size: int) -> Iterator[Path]:
    """A scratch folder whose content moves into `folder` if the block succeeds."""
    folder.mkdir(parents=True, exist_ok=True)
    with TemporaryDirectory(dir=folder, prefix=".partial-") as scratch:
        yield Path(scratch)
        for path in list(Path(scratch).iterdir()):
            path.rename(folder / path.name)
    write_versioned(folder / _MARKER, "sample", 1, {"sample": sample, "size": size})
