"""An adapter's files, and the trained weights that PEFT would leave out of them."""

import copy
import json
from collections import Counter
from collections.abc import Callable, Collection, Mapping
from pathlib import Path
from weakref import WeakKeyDictionary

from peft.tuners.tuners_utils import BaseTunerLayer
from peft.utils import ModulesToSaveWrapper
from safetensors.torch import load_file, save_file
from torch import Tensor, nn

from dloss_hf.files.atomic import atomic_path, atomic_text
from dloss_hf.files.errors import DlossError

ADAPTER_FILE = "adapter_model.safetensors"
ADAPTER_CONFIG_FILE = "adapter_config.json"
PEFT_PREFIX = "base_model.model."
_TRAINED_WEIGHTS = "dloss_trained_weights"
# A weight that one stage trained and the next froze still differs from the base model's.
_EVER_UNFROZEN: WeakKeyDictionary[nn.Module, set[str]] = WeakKeyDictionary()


def adapter_names(model: nn.Module) -> list[str]:
    """The adapters that `save_pretrained` writes in place of the model's weights."""
    saves_adapters = hasattr(model, "get_base_model") or getattr(model, "_hf_peft_config_loaded", False)
    return list(getattr(model, "peft_config", {})) if saves_adapters else []


def adapter_folders(model: nn.Module) -> list[Path]:
    """Where in a checkpoint the adapters' files may lie. Empty for a model without any."""
    names = adapter_names(model)
    return [Path(), *(Path(name) for name in names if name != "default")] if names else []


def unfrozen_by_hand(model: nn.Module) -> dict[str, nn.Parameter]:
    """The trained weights of an adapted model that belong to no adapter, which PEFT would not save."""
    adapters = set(adapter_names(model))
    if not adapters:
        return {}
    own = {name: weight for name, weight in model.named_parameters() if not adapters & set(name.split("."))}
    trained = _EVER_UNFROZEN.setdefault(model, set())
    trained.update(name for name, weight in own.items() if weight.requires_grad)
    for config in getattr(model, "peft_config", {}).values():
        listed = (config.auto_mapping or {}).get(_TRAINED_WEIGHTS, ())
        trained.update(name for name in own if name.removeprefix(PEFT_PREFIX) in listed)
    return {name: weight for name, weight in own.items() if name in trained}


def copy_into_adapter(model: nn.Module, modules: Collection[nn.Module]) -> Callable[[], None]:
    """Does what `modules_to_save` would have done, so the base stays as it is. Returns a way to undo it.

    LoRA within those modules, as "all-linear" gives them, is merged into the copy.
    """
    ((adapter, config),) = getattr(model, "peft_config", {}).items()
    listed, named = config.modules_to_save, {n: part for n, part in model.named_modules() if part in modules}
    config.modules_to_save = [*(listed or ()), *(name.removeprefix(PEFT_PREFIX) for name in named)]

    def put(name: str, module: nn.Module) -> None:
        parent, _, child = name.rpartition(".")
        setattr(model.get_submodule(parent), child, module)

    def undo() -> None:
        config.modules_to_save = listed
        for name, module in named.items():
            put(name, module)

    for name, module in named.items():
        wrapper = ModulesToSaveWrapper(_without_lora(module, merges=False), adapter)
        wrapper.modules_to_save[adapter] = _without_lora(module, merges=True)
        put(name, wrapper.train(module.training))
        wrapper.set_adapter(adapter)
    return undo


def _without_lora(module: nn.Module, merges: bool) -> nn.Module:
    """A copy."""
    holder = nn.Sequential(copy.deepcopy(module))
    for parent in list(holder.modules()):
        for name, layer in parent.named_children():
            if isinstance(layer, BaseTunerLayer):
                if merges:
                    layer.merge()
                setattr(parent, name, layer.get_base_layer())
    return holder[0]


def check_saveable(model: nn.Module, uses_fsdp: bool) -> None:
    unfrozen = unfrozen_by_hand(model)  # Always asked, since it also remembers them.
    if unfrozen and uses_fsdp:
        raise DlossError(
            f"{next(iter(unfrozen))} is trainable but belongs to no adapter, and FSDP's checkpoints "
            "would omit it. Name its module in LoraConfig(modules_to_save=[...])."
        )


def add_to_adapter(folder: Path, model: nn.Module, state_dict: Mapping[str, Tensor] | None) -> None:
    """PEFT loads any weight that an adapter's file names, so the checkpoint needs nothing of ours to open."""
    if not (unfrozen := unfrozen_by_hand(model)):
        return
    layers = _whole_layers(model, unfrozen)
    names = {*unfrozen, *(f"{layer}.{name}" for layer in layers for name in layers[layer].state_dict())}
    values = {**model.state_dict(), **(state_dict or {})}
    weights = {
        PEFT_PREFIX + name.removeprefix(PEFT_PREFIX): values[name].detach().cpu().clone() for name in names
    }
    for place in adapter_folders(model):
        if not (path := folder / place / ADAPTER_FILE).is_file():
            continue
        with atomic_path(path) as scratch:
            merged = {name: tensor.contiguous() for name, tensor in {**load_file(path), **weights}.items()}
            save_file(merged, scratch, metadata={"format": "pt"})
        loose = [name for name in unfrozen if name.rpartition(".")[0] not in layers]
        _list_as_saved(path.with_name(ADAPTER_CONFIG_FILE), layers, loose)


def _whole_layers(model: nn.Module, weights: Collection[str]) -> dict[str, nn.Module]:
    """The owners of `weights` that `modules_to_save` can name without untying or unwrapping anything."""
    uses = Counter(id(weight) for _, weight in model.named_parameters(remove_duplicate=False))
    modules = [name for name, _ in model.named_modules()]
    owners = {owner: model.get_submodule(owner) for owner in (name.rpartition(".")[0] for name in weights)}
    return {
        name: layer
        for name, layer in owners.items()
        if not any(True for _ in layer.children())
        and not {"base_layer", "original_module"} & set(name.split("."))
        and all(uses[id(weight)] == 1 for weight in layer.parameters())
        # PEFT matches a name by its end.
        and sum(other.endswith(name.removeprefix(PEFT_PREFIX)) for other in modules) == 1
    }


def _list_as_saved(path: Path, layers: Collection[str], weights: Collection[str]) -> None:
    """So that a later stage, which loads this adapter and saves it again, keeps those layers and weights."""
    config = json.loads(path.read_bytes())
    if layers and "modules_to_save" in config:
        names = [name.removeprefix(PEFT_PREFIX) for name in layers]
        config["modules_to_save"] = [*(config["modules_to_save"] or ()), *names]
    if weights:
        # PEFT drops keys that it does not know, except within this one.
        names = [name.removeprefix(PEFT_PREFIX) for name in weights]
        config["auto_mapping"] = {**(config.get("auto_mapping") or {}), _TRAINED_WEIGHTS: names}
    with atomic_text(path) as stream:
        json.dump(config, stream, indent=2)
