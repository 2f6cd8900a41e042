"""The files of a checkpoint: what Diagnostic Loss adds to them, and which folders are whole."""

import json
import re
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open

from dloss_hf.concepts.vocabulary import ConceptVocabulary
from dloss_hf.files.versioned import read_versioned, write_versioned
from dloss_hf.targets.token_text import require_tokenizer, tokenizer_fingerprint

STATE_FILE = "trainer_state.json"
FINGERPRINTS_FILE = "dloss_fingerprints.json"
_KIND, _VERSION = "fingerprints", 1


def fingerprints(vocabulary: ConceptVocabulary, processing: Any) -> dict[str, str]:
    return {
        "vocabulary": vocabulary.fingerprint(),
        "tokenizer": tokenizer_fingerprint(require_tokenizer(processing)),
    }


def save_fingerprints(folder: Path, values: Mapping[str, str]) -> None:
    write_versioned(folder / FINGERPRINTS_FILE, _KIND, _VERSION, values)


def read_fingerprints(folder: Path) -> dict[str, str]:
    return read_versioned(folder / FINGERPRINTS_FILE, _KIND, _VERSION)


def checkpoint_folders(output_dir: Path) -> list[Path]:
    """Newest first."""
    found = [path for path in output_dir.glob("checkpoint-*") if re.fullmatch(r"checkpoint-\d+", path.name)]
    return sorted(found, key=lambda path: int(path.name.split("-")[1]), reverse=True)


def last_whole_checkpoint(output_dir: Path, needs_optimizer: bool) -> Path | None:
    return next(
        (path for path in checkpoint_folders(output_dir) if not what_is_damaged(path, needs_optimizer)), None
    )


def what_is_damaged(folder: Path, needs_optimizer: bool) -> str | None:
    """None for a whole checkpoint. Trainer writes its state file last."""
    try:
        json.loads((folder / STATE_FILE).read_bytes())
    except (OSError, ValueError):
        return f"{STATE_FILE} is missing or cut short"
    if needs_optimizer and not any(folder.glob("optimizer*")) and not any(folder.glob("global_step*")):
        return "the optimizer's state is missing"
    for path in (*folder.glob("*.pt"), *folder.glob("*.pth")):
        if not zipfile.is_zipfile(path):
            return f"{path.name} is cut short"
    for path in folder.glob("*.safetensors"):
        try:
            with safe_open(path, "pt"):
                pass
        except SafetensorError:
            return f"{path.name} is cut short"
    return None
