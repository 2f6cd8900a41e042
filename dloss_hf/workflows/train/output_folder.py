"""Where a run writes and what it goes on from. An earlier run stays until a new one has finished."""

import re
from dataclasses import dataclass
from pathlib import Path

from transformers import TrainerState, TrainingArguments

from dloss_hf.files.atomic import atomic_text
from dloss_hf.files.errors import DlossError, require
from dloss_hf.files.outputs import check_is_no_input
from dloss_hf.training.checkpoints import STATE_FILE, last_whole_checkpoint, what_is_damaged
from dloss_hf.workflows.replacing import REPLACEMENT, finish_moving, move_in, remove
from dloss_hf.workflows.train.config import RunConfig

SAVING = ".dloss-saving"
_WEIGHTS = r"(adapter_)?model(-\d+-of-\d+)?\.safetensors(\.index\.json)?"
_RUN_FILES = re.compile(
    rf"{_WEIGHTS}|checkpoint-\d+|training_args\.bin|chat_template\.\w+|additional_chat_templates"
    r"|(dloss_\w+|concept_vocabulary|trainer_state|tokenizer|added_tokens|special_tokens_map|vocab)\.json"
    r"|((adapter|generation|tokenizer|(video_)?(pre)?processor)_)?config\.json"
    r"|(tokenizer|spiece|sentencepiece\.bpe)\.model|(vocab|merges)\.txt"
)


@dataclass(frozen=True)
class StartingPoint:
    folder: Path  # where Trainer writes: the output folder, or REPLACEMENT inside it
    earlier: Path | None = None  # the checkpoint, or the finished run, whose weights the run takes
    has_steps_left: bool = True

    @property
    def is_finished(self) -> bool:
        return self.earlier == self.folder


def starting_point(config: RunConfig, arguments: TrainingArguments) -> StartingPoint:
    """`--resume-from-checkpoint last` starts afresh if there is nothing to resume, as a batch job needs."""
    out, wanted = config.output_dir, arguments.resume_from_checkpoint or "no"
    resumes = wanted.casefold() not in ("no", "false")
    require(
        not (resumes and config.data.overwrite), "Give --resume-from-checkpoint or --overwrite, not both."
    )
    models = [config.model.model, config.features.decoder, config.embedding.encoder]
    check_is_no_input(out, [*models, config.features.features, *(config.data.data or ())])
    require(not out.is_file(), f"{out} is a file. --output-dir takes a folder.")
    for place in (out, out / REPLACEMENT):  # what a kill may have left
        finish_moving(place)
        remove(place / SAVING)
    if config.data.overwrite:
        return StartingPoint(out / REPLACEMENT if run_files(out) else out)
    folder, checkpoint = out, None
    if wanted.casefold() in ("last", "true"):
        folder = out / REPLACEMENT if last_whole_checkpoint(out / REPLACEMENT, False) else out
        checkpoint = last_whole_checkpoint(folder, not arguments.save_only_model)
    elif resumes:
        checkpoint = Path(wanted)
        if damage := what_is_damaged(checkpoint, needs_optimizer=False):
            raise DlossError(f"{wanted} is not a checkpoint: {damage}. Give a checkpoint-N folder, or last.")
        resumes = checkpoint.resolve().parent == out.resolve()
    has_weights = any(re.fullmatch(_WEIGHTS, path.name) for path in folder.glob("*"))
    is_saved = resumes and has_weights and not what_is_damaged(folder, needs_optimizer=False)
    if is_saved and _step(folder) >= _step(checkpoint) and not _has_steps_left(folder, arguments):
        return StartingPoint(folder, folder, has_steps_left=False)
    if (has_weights or last_whole_checkpoint(folder, False)) and not (resumes and checkpoint):
        going_on = "" if resumes and not checkpoint else "continue it with --resume-from-checkpoint last, "
        raise DlossError(
            f"{out} already holds a run{'' if going_on else ', with no checkpoint to go on from'}. "
            f"Choose another --output-dir, {going_on}or replace it with --overwrite."
        )
    return StartingPoint(folder, checkpoint, not checkpoint or _has_steps_left(checkpoint, arguments))


def run_files(folder: Path) -> list[Path]:
    card = folder / "README.md"
    is_card = card.is_file() and card.read_bytes().startswith(b"---")
    return [path for path in folder.glob("*") if _RUN_FILES.fullmatch(path.name)] + [card] * is_card


def replace_run(out: Path) -> None:
    """The finished replacement takes the place of the earlier run."""
    for path in (out / REPLACEMENT).rglob(STATE_FILE):
        state = path.read_text(encoding="utf-8")
        with atomic_text(path) as stream:
            stream.write(re.sub(rf"{REPLACEMENT}[/\\]+(?=checkpoint-)", "", state))  # the best one's path
    move_in(out / REPLACEMENT, run_files(out))


def _step(folder: Path | None) -> int:
    return TrainerState.load_from_json(folder / STATE_FILE).global_step if folder else 0


def _has_steps_left(folder: Path, arguments: TrainingArguments) -> bool:
    """Trainer itself would take one more step from the last checkpoint of a run."""
    state = TrainerState.load_from_json(folder / STATE_FILE)
    control = state.stateful_callbacks.get("TrainerControl", {}).get("args", {})
    has_ended = control.get("should_training_stop") or any(
        "train_loss" in log for log in state.log_history[-1:]
    )
    if has_ended and state.global_step < state.max_steps:
        return False  # It stopped early.
    if arguments.max_steps > 0:
        return state.global_step < arguments.max_steps
    return state.epoch < arguments.num_train_epochs - 1e-9
