"""What is saved beside Trainer's files, which checkpoints are whole, and what a resume checks."""

import json
import re
import warnings
import zipfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open

from dloss_hf.files.errors import DlossError
from dloss_hf.files.versioned import read_versioned, write_versioned
from dloss_hf.loss.config import CONFIG_FILE, DiagnosticLossConfig
from dloss_hf.targets.token_text import require_tokenizer, tokenizer_fingerprint
from dloss_hf.training.setups import Setup

STATE_FILE = "trainer_state.json"
FINGERPRINTS_FILE = "dloss_fingerprints.json"
_KIND, _VERSION = "fingerprints", 1


@contextmanager
def without_hub_tokens(args: Any) -> Iterator[None]:
    """Trainer pickles its arguments into the checkpoint, token and all."""
    tokens = {
        name: value for name in ("hub_token", "push_to_hub_token") if (value := getattr(args, name, None))
    }
    vars(args).update(dict.fromkeys(tokens))
    try:
        yield
    finally:
        vars(args).update(tokens)


def save_settings(setup: Setup, folder: Path, processing: Any) -> None:
    setup.config.save_pretrained(folder)
    setup.concepts.save_pretrained(folder)
    write_versioned(folder / FINGERPRINTS_FILE, _KIND, _VERSION, _fingerprints(setup, processing))


def _fingerprints(setup: Setup, processing: Any) -> dict[str, str]:
    tokenizer = tokenizer_fingerprint(require_tokenizer(processing))
    return {"vocabulary": setup.concepts.fingerprint(), "tokenizer": tokenizer}


def checkpoint_to_resume(setup: Setup, wanted: str | Path | bool) -> Path:
    """`wanted` is a folder, or True for the last whole one."""
    args = setup.args
    if wanted is True:
        if last := last_whole_checkpoint(Path(args.output_dir), not args.save_only_model, setup.say):
            return last
        raise DlossError(
            f"{args.output_dir} holds no whole checkpoint. Start without resume_from_checkpoint."
        )
    if not (folder := Path(str(wanted))).is_dir():
        raise DlossError(f"The checkpoint {folder} does not exist.")
    if damage := what_is_damaged(folder, needs_optimizer=False):
        raise DlossError(
            f"{folder} is not a whole checkpoint: {damage}. Pass resume_from_checkpoint=True to take the "
            "last whole one."
        )
    return folder


def last_whole_checkpoint(
    output_dir: Path, needs_optimizer: bool, say: Callable[[str], None] = lambda line: None
) -> Path | None:
    found = [path for path in output_dir.glob("checkpoint-*") if re.fullmatch(r"checkpoint-\d+", path.name)]
    for folder in sorted(found, key=lambda path: int(path.name.split("-")[1]), reverse=True):
        if not (damage := what_is_damaged(folder, needs_optimizer)):
            return folder
        say(f"{folder.name} is skipped: {damage}.")
    return None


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


def config_on_resuming(setup: Setup, folder: Path, processing: Any, is_given: bool) -> DiagnosticLossConfig:
    """Compares a checkpoint with this run. Its loss settings are kept unless a config `is_given`."""
    if not (folder / CONFIG_FILE).is_file():
        _warn(f"{folder.name} was trained without Diagnostic Loss, which applies from here on.")
        return setup.config
    then, now = read_versioned(folder / FINGERPRINTS_FILE, _KIND, _VERSION), _fingerprints(setup, processing)
    if then["tokenizer"] != now["tokenizer"]:
        raise DlossError(
            f"{folder.name} was trained with another tokenizer, so its weights do not fit these ids. "
            "Load the tokenizer from the checkpoint, or start without resume_from_checkpoint."
        )
    if then["vocabulary"] != now["vocabulary"]:
        _warn(
            f"{folder.name} was trained with another vocabulary, and {setup.concepts.name!r} applies "
            f"from here on. To keep the old one, pass concepts={str(folder)!r}."
        )
    saved, settings = type(setup.config).from_pretrained(folder), setup.config.to_dict()
    if changes := [
        f"{k} was {v!r}, not {settings[k]!r}" for k, v in saved.to_dict().items() if v != settings[k]
    ]:
        outcome = (
            "Yours apply from here on."
            if is_given
            else "No diagnostic_config was given, so its own are kept."
        )
        _warn(f"{folder.name} was trained with other loss settings: {'; '.join(changes)}. {outcome}")
    return setup.config if is_given else saved


def _warn(message: str) -> None:
    warnings.warn(message, stacklevel=4)
