"""The files of a checkpoint: what Diagnostic Loss adds to them, and which folders are whole."""

import json
import re
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file, save_file
from torch import Tensor, nn

from dloss_hf.concepts.vocabulary import ConceptVocabulary
from dloss_hf.files.atomic import atomic_path
from dloss_hf.files.versioned import read_versioned, write_versioned
from dloss_hf.targets.token_text import require_tokenizer, tokenizer_fingerprint

ADAPTER_FILE = "adapter_model.safetensors"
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


def adapter_names(model: nn.Module) -> list[str]:
    """The adapters that `save_pretrained` writes in place of the model's weights."""
    saves_adapters = hasattr(model, "get_base_model") or getattr(model, "_hf_peft_config_loaded", False)
    return list(getattr(model, "peft_config", {})) if saves_adapters else []


def adapter_folder(name: str) -> Path:
    return Path("" if name == "default" else name)


def unfrozen_by_hand(model: nn.Module) -> dict[str, nn.Parameter]:
    """The trainable weights of an adapted model that belong to no adapter, which PEFT would not save."""
    adapters = set(adapter_names(model))
    if not adapters:
        return {}
    trainable = {name: weight for name, weight in model.named_parameters() if weight.requires_grad}
    return {name: weight for name, weight in trainable.items() if not adapters & set(name.split("."))}


def add_to_adapter(folder: Path, model: nn.Module, state_dict: Mapping[str, Tensor] | None) -> None:
    """PEFT loads any weight that an adapter's file names, so the checkpoint needs nothing of ours to open."""
    if not (unfrozen := unfrozen_by_hand(model)):
        return
    prefix = "" if hasattr(model, "get_base_model") else "base_model.model."
    weights = {prefix + name: (state_dict or unfrozen)[name].detach().cpu().clone() for name in unfrozen}
    for place in dict.fromkeys([Path(), *map(adapter_folder, adapter_names(model))]):
        if (path := folder / place / ADAPTER_FILE).is_file():
            with atomic_path(path) as scratch:
                merged = {
                    name: tensor.contiguous() for name, tensor in {**load_file(path), **weights}.items()
                }
                save_file(merged, scratch, metadata={"format": "pt"})


def checkpoint_folders(output_dir: Path) -> list[Path]:
    """Newest first."""
    found = [path for path in output_dir.glob("checkpoint-*") if re.fullmatch(r"checkpoint-\d+", path.name)]
    return sorted(found, key=lambda path: int(path.name.split("-")[1]), reverse=True)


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
