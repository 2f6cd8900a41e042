"""Finding damaged images before a run starts. Each is decoded once, and remembered until it changes."""

import os
from collections import Counter
from collections.abc import Sequence
from multiprocessing.pool import ThreadPool
from pathlib import Path

import huggingface_hub.constants
from filelock import FileLock

from dloss_hf._version import __version__
from dloss_hf.data.examples import Example, short_hash
from dloss_hf.data.scan_cells import scratch_folder
from dloss_hf.files.errors import DlossError, require
from dloss_hf.files.progress import progress_if_slow
from dloss_hf.files.table_cells import shown_cell
from dloss_hf.imaging.images import load_image

_FAILURES_SHOWN = 10
_MOST_THREADS = 32


def with_readable_images(
    examples: Sequence[Example], skipped: Counter[str], *, skip_bad_scans: bool
) -> list[Example]:
    first_row = {path: example["where"] for example in reversed(examples) for path in example["images"]}
    faults = _faults(sorted(first_row))
    listed = listed_failures([f"{first_row[path]}: {fault}" for path, fault in faults.items()])
    kept = [example for example in examples if faults.keys().isdisjoint(example["images"])]
    require(
        kept,
        f"{listed} Paths are relative to the table, and --image-column names their column. "
        "Volumes need --encoder.",
    )
    require(skip_bad_scans or not faults, f"{listed} --skip-bad-scans goes on without such rows.")
    skipped["with an image that cannot be read"] += len(examples) - len(kept)
    return kept


def listed_failures(messages: Sequence[str]) -> str:
    if len(messages) == 1:
        return messages[0]
    more = [f"... and {len(messages) - _FAILURES_SHOWN:,} more."] if len(messages) > _FAILURES_SHOWN else []
    return "\n  ".join([f"{len(messages):,} scans cannot be used:", *messages[:_FAILURES_SHOWN], *more])


def _faults(paths: Sequence[str]) -> dict[str, str]:
    notes = Path(huggingface_hub.constants.HF_HOME, "dloss_hf", "checked_images", __version__)
    try:
        notes.parent.mkdir(parents=True, exist_ok=True)
        notes.touch()
    except OSError:  # A cluster's cache may be read-only.
        notes = scratch_folder() / "checked_images"
    # The processes of one run take turns, so the later ones find the work done.
    with FileLock(notes.with_name(f"{short_hash(paths)}.lock")), notes.open("a+") as stream:
        stream.seek(0)
        sound = set(stream.read().split())

        def check(path: str) -> tuple[str, str]:
            """The note to keep of a sound file that has none yet, and the fault of a bad one."""
            if not os.path.exists(path):
                return "", f"{shown_cell(Path(path))} does not exist."
            stat = os.stat(path)
            if (note := short_hash(path, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns)) in sound:
                return "", ""
            try:
                load_image(path, is_only_checked=True)
            except DlossError as error:
                return "", str(error)
            return f"\n{note}", ""

        faults: dict[str, str] = {}
        with ThreadPool(min(os.cpu_count() or 1, _MOST_THREADS)) as pool:  # Pillow decodes without the GIL.
            results = pool.imap(check, paths, chunksize=8)
            for path, (note, fault) in zip(progress_if_slow(paths, "Checking images"), results, strict=True):
                stream.write(note)
                faults |= {path: fault} if fault else {}
    return faults
