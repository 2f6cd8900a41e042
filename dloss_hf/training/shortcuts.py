"""When a step takes its images from the cache and leaves its padding out, and what the user is told."""

import functools
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from itertools import islice
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from dloss_hf.heads.cache_folder import CacheFolder
from dloss_hf.heads.image_cache import ImageCache
from dloss_hf.heads.model_head import ModelHead
from dloss_hf.heads.model_parts import VisionParts, text_decoder, vision_tower
from dloss_hf.heads.probe import agree, undisturbed
from dloss_hf.heads.unpadding import needed_positions, positionwise_modules, without_padding
from dloss_hf.targets.batch_images import image_digests, image_entries
from dloss_hf.training.setups import Setup
from dloss_hf.training.survey import random_state_kept, sample_rows

# With less padding, gathering the other positions costs about what it saves.
_LEAST_PADDING = 0.05
_ROWS_READ_TWICE, _MISSES_THAT_SHOW_AUGMENTATION = 8, 64
_AUGMENTED = (
    "The same training row gives different pixels each time, as under random augmentation, so the image "
    "cache stores no more training images. Leave the augmentation out to use it."
)


class Shortcuts:
    """Each is compared with the plain way on its first batch, and is given up if they differ."""

    def __init__(self, setup: Setup, cache_folder: str | Path | None, cache_gb: float) -> None:
        self._say = functools.cache(setup.say)  # Each line is said once.
        self.folder = None if cache_folder is None else CacheFolder(cache_folder, cache_gb, self._say)
        self._rows = self._rows_seen = self._rows_without_hit = 0
        self._is_augmented = False
        self._forget(None)

    def _forget(self, model: Any) -> None:
        self._model = model
        self._unpadded: list[torch.nn.Module] | None = None  # None until it has been checked
        self._cache = ImageCache(model, self.folder, is_training=True) if self.folder and model else None

    def check_again(self) -> None:
        self._forget(self._model)

    def image_cache(self, setup: Setup) -> ImageCache | None:
        if self._model is not setup.model:
            self._forget(setup.model)
        if self._cache and (reason := why_not_whole(setup)):
            self._say(f"The image cache is not used, because {reason}.")
            return None
        return self._cache

    def begin(self, setup: Setup, dataset: Any, collator: Callable[[Any], Any]) -> None:
        self._forget(setup.model)
        self._rows = len(dataset) if hasattr(dataset, "__len__") else 0
        self._rows_seen = self._rows_without_hit = 0
        self._is_augmented = bool(self.folder) and _is_augmented(dataset, collator)
        if self._is_augmented:
            self._say(_AUGMENTED)
        elif not (self.folder or why_not_whole(setup) or VisionParts(setup.model).why_not_constant(True)):
            self._say("The vision tower is frozen. With image_cache=FOLDER it would run once for each image.")

    @contextmanager
    def cached_images(
        self, setup: Setup, inputs: Mapping[str, Any], run: Callable[[], Tensor], is_trained: bool
    ) -> Iterator[None]:
        """`run` gives the batch's result, with no side effect."""
        cache = self.image_cache(setup)
        if not (cache and image_entries(inputs)):
            yield
            return
        hits, stores = cache.hits, not (is_trained and self._is_augmented)
        with cache.serving(run, stores=stores) as is_used:
            yield
        if not (is_used and is_trained and stores):
            return
        rows = len(inputs["labels"])
        if not self._rows_seen:
            each = cache.batch_bytes / rows
            need = f", {each * self._rows / 1e9:.1f} GB for all {self._rows:,}" * bool(self._rows)
            self._say(
                f"The image cache takes about {each / 1e6:.1f} MB a row{need}. It stops growing at "
                f"image_cache_gb={cache.folder.limit_gb:g}."
            )
        should_hit = 0 < self._rows <= self._rows_seen and cache.folder.takes_more
        self._rows_without_hit = self._rows_without_hit + rows if should_hit and cache.hits == hits else 0
        self._rows_seen += rows * setup.args.world_size
        if self._rows_without_hit >= _MISSES_THAT_SHOW_AUGMENTATION:
            self._is_augmented = True
            self._say(_AUGMENTED)

    def unpadded(
        self,
        setup: Setup,
        head: ModelHead,
        inputs: Mapping[str, Any],
        run: Callable[[], Tensor],
        why_not: str,
    ) -> AbstractContextManager[None]:
        """Must last until the backward pass has ended, which may run layers again."""
        needed = needed_positions(inputs)
        if needed is None or self._unpadded == [] or not (head.plan.shifted and head.plan.keeps_labels):
            return nullcontext()
        index = needed.flatten().nonzero()[:, 0]
        is_padded = len(index) < (1 - _LEAST_PADDING) * needed.numel()
        if why_not := why_not or "the model is compiled" * _is_compiled(setup):
            if is_padded:
                self._say(f"Padding is computed like other positions, because {why_not}.")
            return nullcontext()
        # With sharded weights every process must make every pass, so all check their first batch.
        if self._unpadded is None and (is_padded or setup.is_sharded):
            self._unpadded = []
            tower, decoder = vision_tower(head.model), text_decoder(head.model)
            seeing = set(tower.modules()) if tower else set()
            modules = [m for m in positionwise_modules(decoder) if m not in seeing] if decoder else []
            with undisturbed(head.model, index.device), suppress(RuntimeError, TypeError, AttributeError):
                expected = run()
                with without_padding(modules, needed, index):
                    if agree(run(), expected, head.model) and is_padded:
                        self._unpadded = modules
            if is_padded and not self._unpadded:
                self._say("Padding is computed like other positions, because this model's results need it.")
        return (
            without_padding(self._unpadded, needed, index) if self._unpadded and is_padded else nullcontext()
        )


def image_cache_of(trainer: Any) -> ImageCache | None:
    """For writing reports in the middle of a run."""
    helpers = getattr(trainer, "_dloss", None)
    return helpers and helpers.step.shortcuts.image_cache(Setup.of(trainer))


def _is_compiled(setup: Setup) -> bool:
    by_accelerate = setup.accelerator.state.dynamo_plugin.backend != "NO"  # as by its launcher's flag
    return bool(by_accelerate or setup.args.torch_compile or hasattr(setup.model, "_orig_mod"))


def why_not_whole(setup: Setup) -> str:
    """Why a process cannot look into the model's vision path. Empty if it can."""
    if setup.is_sharded:
        return "FSDP and DeepSpeed may shard the vision tower's weights. It works under DDP"
    return "the model is compiled. Leave out torch_compile" * _is_compiled(setup)


def _is_augmented(dataset: Any, collator: Callable[[Any], Any]) -> bool:
    """Whether the same rows give other pixels when they are read again."""
    with random_state_kept():
        first, again = (
            [
                image_digests(collator([row]), [0])
                for row in islice(sample_rows(dataset) or (), _ROWS_READ_TWICE)
            ]
            for _ in range(2)
        )
    return first != again
