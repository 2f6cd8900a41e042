"""LoRA on the decoder, with the projector trained whole and the vision tower frozen."""

import re
from collections.abc import Iterator, Sequence
from typing import Any

from peft import LoraConfig, get_peft_model
from torch import nn
from transformers.pytorch_utils import Conv1D

from dloss_hf.files.errors import DlossError, did_you_mean


def add_lora(
    model: Any,
    *,
    rank: int,
    alpha: float,
    dropout: float,
    targets: Sequence[str] | None = None,
    projector: Sequence[str] | None = None,
) -> Any:
    """The model as a `PeftModel` whose adapter file holds LoRA and the projector.

    `targets` are the last names of the decoder's linear layers (default: all of them).
    `projector` are full module names (default: those that `projector_modules` finds).
    """
    config = LoraConfig(
        r=rank,
        lora_alpha=alpha,
        lora_dropout=dropout,
        target_modules=_decoder_pattern(model, targets),
        modules_to_save=_checked_modules(model, projector) if projector else projector_modules(model),
    )
    return trainable_in_float32(get_peft_model(model, config))


def trainable_in_float32(model: Any) -> Any:
    """Small updates round to nothing in half precision."""
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.data = parameter.data.float()
    return model


def projector_modules(model: Any) -> list[str]:
    """Names of the modules that carry the vision tower's output to the decoder."""
    tower = _vision_tower(model)
    known = [_decoder(model), model.get_input_embeddings(), model.get_output_embeddings(), tower]
    found = list(_modules_beside(model, [module for module in known if module is not None]))
    if not found and tower is not None:
        # Qwen-VL keeps it inside the tower: the parts after the blocks that end at the decoder's width.
        children = list(tower.children())
        blocks = next(
            (i for i, child in enumerate(children) if isinstance(child, nn.ModuleList)), len(children)
        )
        width = model.get_input_embeddings().weight.shape[1]
        for child in children[blocks + 1 :]:
            if any(isinstance(part, nn.Linear) and part.out_features == width for part in child.modules()):
                found.append(child)
    if not found:
        raise DlossError(
            f"No projector was found in {type(model).__name__}. Name its modules with --projector-modules."
        )
    # PEFT wraps a module by calling it, which a list cannot be.
    found = [part for module in found for part in (module if isinstance(module, nn.ModuleList) else [module])]
    return [_name_of(module, model) for module in found]


def _vision_tower(model: Any) -> nn.Module | None:
    """The tower under one of its usual names, or else the module built from `vision_config`."""
    # Transformers 4 has no such method.
    tower = model.get_encoder(modality="image") if hasattr(model, "get_encoder") else model
    return _built_from("vision_config", model) if tower is model else tower


def _built_from(config_name: str, model: Any) -> Any:
    kind = type(getattr(model.config, config_name, None))
    built = (part for part in model.modules() if hasattr(part, "config") and type(part.config) is kind)
    return next(built, None)


def _decoder(model: Any) -> nn.Module:
    tower = _vision_tower(model)
    for decoder in (model.get_decoder(), _built_from("text_config", model)):
        if decoder not in (None, model) and tower not in decoder.modules():
            return decoder
    raise DlossError(
        f"The decoder of {type(model).__name__} cannot be told from its vision tower. Train all of it "
        "with --lora-r 0, or use DiagnosticTrainer in a script with your own LoraConfig."
    )


def _modules_beside(parent: nn.Module, known: list[nn.Module]) -> Iterator[nn.Module]:
    """The largest modules with weights that neither are nor hold a known one."""
    for child in parent.children():
        if child in known:
            continue
        if any(module in known for module in child.modules()):
            yield from _modules_beside(child, known)
        elif next(child.parameters(), None) is not None:
            yield child


def _decoder_pattern(model: Any, targets: Sequence[str] | None) -> str:
    """A pattern over full names, since a bare `q_proj` would adapt the vision tower too."""
    decoder = _decoder(model)
    names = "|".join(map(re.escape, layers_to_adapt(decoder, model.get_output_embeddings(), targets)))
    return rf"{re.escape(_name_of(decoder, model))}\.(.*\.)?({names})"


def layers_to_adapt(decoder: nn.Module, head: nn.Module | None, targets: Sequence[str] | None) -> list[str]:
    """The short names in `targets`, checked, or those of every linear layer but the head."""
    layers = {
        name.rpartition(".")[2]
        for name, module in decoder.named_modules()
        if isinstance(module, nn.Linear | Conv1D) and module is not head
    }
    for target in targets or ():
        if target not in layers:
            raise DlossError(
                f"lora_targets: the decoder has no linear layer {target!r}. "
                f"It has {', '.join(sorted(layers))}."
            )
    return sorted(targets or layers)


def _checked_modules(model: nn.Module, names: Sequence[str]) -> list[str]:
    valid = [name for name, _ in model.named_modules() if name]
    for name in names:
        if name not in valid:
            raise DlossError(
                f"projector_modules: the model has no module {name!r}.{did_you_mean(name, valid)}"
            )
    return list(names)


def _name_of(module: nn.Module, model: nn.Module) -> str:
    return next(name for name, candidate in model.named_modules() if candidate is module)
