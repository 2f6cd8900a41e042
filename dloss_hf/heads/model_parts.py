"""Finding a model's vision tower, projector and decoder, whatever wraps it and whatever they are called."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from dloss_hf.heads.output_layer import pretrained_models


def vision_tower(model: nn.Module) -> Any:
    """The module that was built from a `vision_config`, or else a model that takes nothing but images."""
    inner = pretrained_models(model)
    kinds = tuple(type(m.config.vision_config) for m in inner if getattr(m.config, "vision_config", None))
    built = (part for part in model.modules() if type(vars(part).get("config")) in kinds)
    alone = (m for m in inner if m.main_input_name == "pixel_values" and m.get_output_embeddings() is None)
    return next(built if kinds else alone, None)


def _language_model(model: nn.Module) -> Any:
    return next((m for m in pretrained_models(model) if m.get_output_embeddings() is not None), None)


def text_decoder(model: nn.Module) -> Any:
    """The innermost model that holds the token embeddings, or None."""
    if (outer := _language_model(model)) is None:
        return None
    embeddings = outer.get_input_embeddings()
    return [inner for inner in pretrained_models(outer) if embeddings in inner.modules()][-1]


def projectors(model: nn.Module) -> list[nn.Module]:
    """The modules that carry the vision tower's output to the decoder."""
    if (outer := _language_model(model)) is None:
        return []
    tower = vision_tower(model)
    found = list(_modules_beside(model, [text_decoder(model), outer.get_output_embeddings(), tower]))
    if not found and tower is not None:
        # Qwen-VL keeps them inside the tower: the parts after the blocks that end at the decoder's width.
        children = list(tower.children())
        blocks = next((i for i, c in enumerate(children) if isinstance(c, nn.ModuleList)), len(children))
        width = outer.config.get_text_config().hidden_size
        for child in children[blocks + 1 :]:
            if any(isinstance(part, nn.Linear) and part.out_features == width for part in child.modules()):
                found.append(child)
    return [part for module in found for part in (module if isinstance(module, nn.ModuleList) else [module])]


def _modules_beside(parent: nn.Module, known: list[Any]) -> Iterator[nn.Module]:
    """The largest modules with weights that neither are nor hold a known one."""
    for child in parent.children():
        if child in known:
            continue
        if any(module in known for module in child.modules()):
            yield from _modules_beside(child, known)
        elif next(child.parameters(), None) is not None:
            yield child


@dataclass(frozen=True)
class Cut:
    """Where a model's frozen part may end: at the inputs or the outputs of `modules`."""

    name: str
    modules: list[nn.Module]
    is_before: bool

    def hook(self, module: nn.Module, function: Callable[..., Any]) -> Any:
        """`function` gets the value there as its last argument, until the returned context ends."""
        return (module.register_forward_pre_hook if self.is_before else module.register_forward_hook)(
            function
        )


class VisionParts:
    """A model's way from pixels to its decoder, and whether it always gives an image the same result."""

    def __init__(self, model: nn.Module) -> None:
        self.model, self.tower = model, vision_tower(model)
        inside = list(self.tower.modules()) if self.tower else []
        # Only in these two places is a projector known to see nothing but the image.
        owners = (m for m in pretrained_models(model) if hasattr(m, "get_image_features"))
        beside = [child for owner in owners if self.tower in owner.children() for child in owner.children()]
        # A report model has no tower. Its deeper projectors are left to train.
        beside += [m.projector for m in pretrained_models(model) if getattr(m, "has_linear_projector", False)]
        self.projectors = [module for module in projectors(model) if module in inside or module in beside]
        self._of_projectors = [part for module in self.projectors for part in module.modules()]
        theirs = set(self._of_projectors)
        self._of_tower = [part for part in inside if part not in theirs]
        self.blocks = list(next((part for part in self._of_tower if isinstance(part, nn.ModuleList)), ()))
        # Those inside a tower each take a block's output. Others may feed one another.
        self._is_chain = len(self.projectors) > 1 and self.projectors[0] not in inside

    def why_not_constant(self, is_training: bool) -> str:
        if not self.blocks:
            return "no vision tower with a list of blocks was found in this model"
        if _has_adapter(self._of_tower):
            return (
                "the vision tower has LoRA on it, as 'all-linear' or a bare 'q_proj' gives it. Name only the "
                "decoder's layers, as in target_modules=r'.*(language|text)_model.*_proj'"
            )
        if is_training and self.is_tower_trained():
            return "the vision tower is not frozen. Freeze it with requires_grad_(False)"
        is_random = _is_random(self._of_tower)
        return "the vision tower has active dropout or batch normalisation. Set its dropout to 0" * is_random

    def is_tower_trained(self) -> bool:
        return _is_trained(self._of_tower)

    def is_tower_trained_whole(self) -> bool:
        return self.is_tower_trained() and not _has_adapter(self._of_tower)

    def trained_weights(self) -> list[Tensor]:
        """The tower's and the projector's."""
        parts = self._of_tower + self._of_projectors
        return [weight for part in parts for weight in part.parameters(False) if weight.requires_grad]

    def how_to_train_projector(self) -> str:
        names = [name for name, part in self.model.named_modules() if part in self.projectors]
        return f"with LoRA, add modules_to_save={[name.removeprefix('base_model.model.') for name in names]}"

    def cuts(self, with_projector: bool) -> list[Cut]:
        """The latest first."""
        after = [Cut("after the projector", self.projectors, False)] * with_projector
        before = [Cut("before the projector", self.projectors, True)] * (not self._is_chain)
        return (after + before) * bool(self.projectors) + [
            Cut("after the last block", self.blocks[-1:], False)
        ]

    def has_constant_projector(self) -> bool:
        tests = (_has_adapter, _is_trained, _is_random)
        return bool(self.projectors) and not any(test(self._of_projectors) for test in tests)

    def frozen_weights(self, with_projector: bool) -> list[Tensor]:
        parts = self._of_tower + self._of_projectors * with_projector
        return [tensor for part in parts for tensor in (*part.parameters(False), *part.buffers(False))]

    def settings(self) -> list[tuple[str, Any]]:
        """What decides the tower's output, besides its weights."""
        outer = [item for m in pretrained_models(self.model) for item in vars(m.config).items()]
        chosen = {name: value for name, value in outer if name.startswith("vision_feature")}
        own = {name: value for name, value in self.tower.config.to_dict().items() if name[0] != "_"}
        return sorted({**own, **chosen, "dtype": None}.items())


def _has_adapter(modules: list[nn.Module]) -> bool:
    return any(hasattr(module, "active_adapters") and not hasattr(module, "config") for module in modules)


def _is_trained(modules: list[nn.Module]) -> bool:
    return any(weight.requires_grad for module in modules for weight in module.parameters(False))


def _is_random(modules: list[nn.Module]) -> bool:
    return any(
        isinstance(module, nn.modules.batchnorm._BatchNorm)
        or (isinstance(module, nn.Dropout) and module.p > 0)
        or any("drop" in name and isinstance(rate, float) and rate > 0 for name, rate in vars(module).items())
        for module in modules
        if module.training
    )
