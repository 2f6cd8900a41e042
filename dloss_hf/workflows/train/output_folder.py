"""The folder that a run writes to: never one of its inputs, and never an earlier run unless asked."""

import re
import shutil
from pathlib import Path

from dloss_hf.files.errors import DlossError

_RUN_FILES = re.compile(
    r"checkpoint-\d+|dloss_run\.json|trainer_state\.json|adapter_config\.json"
    r"|(adapter_)?model(-\d+-of-\d+)?\.safetensors(\.index\.json)?"
)


def check_output_folder(folder: Path, *, may_hold_a_run: bool) -> None:
    if folder.exists() and not folder.is_dir():
        raise DlossError(f"{folder} is a file. --output-dir takes a folder.")
    if _run_files(folder) and not may_hold_a_run:
        raise DlossError(
            f"{folder} already holds a run. Choose another --output-dir, continue it with "
            "--resume-from-checkpoint last, or replace it with --overwrite."
        )


def remove_run(folder: Path) -> None:
    """Removes an earlier run's weights and checkpoints, and nothing else."""
    for path in _run_files(folder):
        shutil.rmtree(path) if path.is_dir() else path.unlink()


def checkpoint_to_resume(folder: Path, wanted: str | None) -> str | bool:
    """`Trainer.train`'s argument. "last" starts afresh if there is no checkpoint, as a batch job needs."""
    if not wanted or wanted.casefold() in ("false", "no"):
        return False
    if wanted.casefold() in ("last", "true"):
        return any(folder.glob("checkpoint-*/trainer_state.json"))
    if not Path(wanted, "trainer_state.json").is_file():
        raise DlossError(f"{wanted} is not a checkpoint. Give a checkpoint-N folder, or the word last.")
    return wanted


def _run_files(folder: Path) -> list[Path]:
    return [path for path in folder.glob("*") if _RUN_FILES.fullmatch(path.name)]
