"""The folder that a run writes to: never one of its inputs, and never an earlier run unless asked."""

import re
import shutil
from pathlib import Path

from dloss_hf.files.errors import DlossError, require
from dloss_hf.files.outputs import check_is_no_input
from dloss_hf.workflows.train.config import RunConfig

_RUN_FILES = re.compile(
    r"checkpoint-\d+|dloss_run\.json|trainer_state\.json|adapter_config\.json"
    r"|(adapter_)?model(-\d+-of-\d+)?\.safetensors(\.index\.json)?"
)


def checkpoint_to_resume(config: RunConfig) -> str | bool:
    """Checks the folder, and returns `Trainer.train`'s argument. "last" starts afresh if need be."""
    folder, wanted = config.output_dir, config.settings.get("resume_from_checkpoint") or "no"
    resumes = wanted.casefold() not in ("no", "false")
    require(
        not (resumes and config.data.overwrite), "Give --resume-from-checkpoint or --overwrite, not both."
    )
    models = [config.model.model, config.features.decoder, config.embedding.encoder]
    check_is_no_input(folder, [*models, config.features.features, *(config.data.data or ())])
    require(not folder.is_file(), f"{folder} is a file. --output-dir takes a folder.")
    require(
        resumes or config.data.overwrite or not _run_files(folder),
        f"{folder} already holds a run. Choose another --output-dir, continue it with "
        "--resume-from-checkpoint last, or replace it with --overwrite.",
    )
    if not resumes or wanted.casefold() in ("last", "true"):
        return resumes and any(folder.glob("checkpoint-*/trainer_state.json"))
    if not Path(wanted, "trainer_state.json").is_file():
        raise DlossError(f"{wanted} is not a checkpoint. Give a checkpoint-N folder, or the word last.")
    return wanted


def remove_run(folder: Path) -> None:
    """Removes an earlier run's weights and checkpoints, and nothing else."""
    for path in _run_files(folder):
        shutil.rmtree(path) if path.is_dir() else path.unlink()


def _run_files(folder: Path) -> list[Path]:
    return [path for path in folder.glob("*") if _RUN_FILES.fullmatch(path.name)]
