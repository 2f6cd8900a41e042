"""Loading the two kinds of checkpoint that Trainer writes but cannot read back."""

import re
from pathlib import Path
from typing import Any

import torch
from peft import load_peft_weights, set_peft_model_state_dict
from safetensors import safe_open
from transformers import PreTrainedModel, modeling_utils

from dloss_hf.files.errors import DlossError
from dloss_hf.training.adapters import ADAPTER_FILE, PEFT_PREFIX
from dloss_hf.training.setups import Setup

_WEIGHT_FILES = "model*.safetensors"


def restore_weights(setup: Setup, folder: Path) -> bool:
    """Whether the checkpoint was of either kind, and has been loaded into the model."""
    if setup.is_sharded or not isinstance(model := setup.bare_model, PreTrainedModel):
        return False
    if getattr(model, "_hf_peft_config_loaded", False) and (folder / ADAPTER_FILE).is_file():
        _restore_added_adapter(model, folder)
        return True
    stored, current = _stored_names(folder), model.state_dict()
    if stored <= current.keys():
        return False
    # Models such as LLaVA are saved under older names, which Trainer skips with only a line in the log.
    if not _copy_in_place(model, folder, stored, current):
        _load_through_a_copy(model, folder)
    return True


def _restore_added_adapter(model: Any, folder: Path) -> None:
    """An adapter from `model.add_adapter`, which Trainer does not take for one."""
    stored = load_peft_weights(str(folder), device="cpu")
    weights = {_current_name(model, name): tensor for name, tensor in stored.items()}
    if unknown := set_peft_model_state_dict(model, weights, model.active_adapters()[0]).unexpected_keys:
        raise DlossError(
            f"{folder.name} holds {unknown[0]}, which this model lacks. Build the model and its adapter as "
            "they were when it was saved."
        )


def _current_name(model: Any, stored: str) -> str:
    name = stored.removeprefix(PEFT_PREFIX)
    # Transformers 4 saves even an adapter under the model's older names.
    for pattern, replacement in getattr(model, "_checkpoint_conversion_mapping", {}).items():
        name = re.sub(pattern, replacement, name)
    return name


def _copy_in_place(model: Any, folder: Path, stored: set[str], current: dict[str, torch.Tensor]) -> bool:
    """Possible if saving only renamed the weights. It builds no model, so it fits an altered one too."""
    revert = getattr(modeling_utils, "revert_weight_conversion", None)
    as_saved = revert(model, current) if revert else current
    storages = {tensor.untyped_storage().data_ptr() for tensor in current.values()}
    places: dict[str, Any] = {
        name: as_saved.get(name if revert else _current_name(model, name)) for name in stored
    }
    if any(place is None or place.untyped_storage().data_ptr() not in storages for place in places.values()):
        return False
    for path in folder.glob(_WEIGHT_FILES):
        with safe_open(path, "pt") as weights:
            for name in weights.keys():  # noqa: SIM118
                places[name].copy_(weights.get_tensor(name))
    return True


def _load_through_a_copy(model: Any, folder: Path) -> None:
    floats = [weight.dtype for weight in model.parameters() if weight.is_floating_point()]
    widest = max(floats, key=lambda dtype: torch.finfo(dtype).bits)
    with torch.random.fork_rng([]):
        stored = type(model).from_pretrained(folder, dtype=widest)
    model.load_state_dict(stored.state_dict())


def _stored_names(folder: Path) -> set[str]:
    names: set[str] = set()
    for path in folder.glob(_WEIGHT_FILES):
        with safe_open(path, "pt") as weights:
            names.update(weights.keys())
    return names
