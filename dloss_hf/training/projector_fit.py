"""Before step 1: fits a classifier to the image tokens, and writes it into the projector's last layer.

From a few thousand reports, gradient descent teaches a stock model far less than a linear classifier takes
from the same images.
"""

from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from typing import Any

import numpy as np
import torch
from accelerate.utils import broadcast_object_list, gather_object, send_to_device
from torch import Tensor, nn
from torch.utils.data import DataLoader, IterableDataset, Subset

from dloss_hf.files.errors import require
from dloss_hf.files.progress import progress_if_slow
from dloss_hf.heads.alignment import NOT_FINITE
from dloss_hf.heads.image_tokens import ShownScores, at_decoder_input, image_positions, mean_token
from dloss_hf.heads.model_parts import VisionParts, text_decoder
from dloss_hf.heads.probe import undisturbed
from dloss_hf.loss.classifier import word_embeddings
from dloss_hf.loss.target_batch import TARGETS_KEY, concept_token_ids
from dloss_hf.loss.token_classifier import ImageRows, TokenClassifier, fit_token_classifier
from dloss_hf.training.clause_gate import ClauseGate
from dloss_hf.training.setups import Setup
from dloss_hf.training.shortcuts import Shortcuts, why_not_whole
from dloss_hf.training.survey import random_state_kept

FEWEST_ROWS, MOST_ROWS = 100, 20_000
_LARGEST_ERROR = 0.1  # standard deviations of a score, which leaves room for half precision


class _CannotFit(Exception):
    """The model is as it was. The message says why, and what to change."""


class _Seen(Exception):
    """Ends a forward pass at the decoder's input, which it carries."""


def hold_still(model: nn.Module) -> None:
    """After a backward pass. Unlike freezing, this leaves DDP and the optimiser's groups as they are."""
    for projector in VisionParts(model).projectors:
        projector.zero_grad()


def fit_projector(
    setup: Setup,
    gate: ClauseGate | None,
    dataset: Any,
    collator: Callable[[Any], Any],
    shortcuts: Shortcuts,
    is_wanted: bool | None,
) -> None:
    """`is_wanted` is the trainer's `fit_projector`. The `gate` is told what the classifier reads."""
    if is_wanted is False or (gate and not gate.is_new):
        return
    try:
        if gate and setup.config.clause_waits and VisionParts(setup.model).projectors:
            fitted = _ProjectorFit(setup, dataset, collator, shortcuts).run(takes_any_size=bool(is_wanted))
            gate.adopt_fitted(fitted.verdict, fitted.calibration)
            setup.say(
                "The projector now shows its classifier's scores, and is held still. In training they are "
                "corrected by each report, so the training loss is lower than an honest one: see eval_loss."
            )
        elif is_wanted:
            raise _CannotFit("that takes a stock vision-language model, and the clause and grounding terms")
    except _CannotFit as cause:
        require(not is_wanted, f"The projector cannot be fitted, so leave out fit_projector. Cause: {cause}.")
        setup.say(f"The projector is not fitted, so a stock model may learn to read little. Cause: {cause}.")
    finally:
        shortcuts.check_again()  # The cache was checked only as far as the decoder's input.


class _ProjectorFit:
    """Every process must run it. They share the images between them, and all write the same weights."""

    def __init__(
        self, setup: Setup, dataset: Any, collator: Callable[[Any], Any], shortcuts: Shortcuts
    ) -> None:
        self._setup, self._dataset, self._collator, self._shortcuts = setup, dataset, collator, shortcuts
        self._parts, self._decoder = VisionParts(setup.model), text_decoder(setup.model)

    def run(self, takes_any_size: bool) -> TokenClassifier:
        setup = self._setup
        if reason := self._why_not_this_model() or _why_not_these_rows(self._dataset, takes_any_size):
            raise _CannotFit(reason)
        with random_state_kept(), undisturbed(setup.model, setup.args.device):
            order = np.random.default_rng(0).permutation(len(self._dataset))[:MOST_ROWS].tolist()
            self._tokens(next(self._batches(order[:1])))  # All processes refuse a model at the same point.
            setup.say(f"Fitting the projector: one pass of the vision tower over {len(order):,} rows.")
            indices, rows, words = self._look(order)
            concepts = setup.concepts.concepts()
            fitted = fit_token_classifier(rows, concepts, words) if setup.args.process_index == 0 else None
            if (fitted := broadcast_object_list([fitted])[0]) is None:
                raise _CannotFit("a linear classifier reads no finding in images left out of its fit")
            self._write(fitted, indices[0])
        return fitted

    def _why_not_this_model(self) -> str:
        if reason := why_not_whole(self._setup) or self._parts.why_tower_changes():
            return reason
        if not self._last_layers():
            return f"its weights are frozen. Train them too: {self._parts.how_to_train_projector()}"
        is_trained = any(weight.requires_grad for weight in self._decoder.parameters())
        return "" if is_trained else "the decoder is frozen, so it could not learn to read the scores"

    def _last_layers(self) -> list[tuple[Tensor, Tensor | None]]:
        """Each trained weight [inputs, width] that may end the projector, and its bias. The last first."""
        width, layers = self._decoder.get_input_embeddings().weight.shape[1], []
        for projector in self._parts.projectors:
            for name, weight in projector.named_parameters():
                if weight.requires_grad and weight.ndim == 2 and "lora_" not in name:
                    owner = projector.get_submodule(name.rpartition(".")[0])
                    layers.append((weight.T, owner.bias) if isinstance(owner, nn.Linear) else (weight, None))
        return [layer for layer in reversed(layers) if layer[0].shape[1] == width]

    def _batches(self, indices: list[int]) -> Iterator[dict[str, Any]]:
        args = self._setup.args
        workers = args.dataloader_num_workers if len(indices) > 1 else 0
        rows, size = Subset(self._dataset, indices), args.per_device_train_batch_size
        loader = DataLoader(rows, size, collate_fn=self._collator, num_workers=workers)
        for batch in progress_if_slow(loader, "Reading the images"):
            yield send_to_device(dict(batch), args.device)

    def _tokens(self, batch: Mapping[str, Any]) -> tuple[Tensor, Tensor]:
        """The decoder's input [B, T, width], and the image tokens before each row's first report, [B, T]."""
        model, targets = self._setup.model, batch[TARGETS_KEY]
        inputs = {name: value for name, value in batch.items() if name not in (TARGETS_KEY, "sample_weight")}
        is_image = image_positions(model, inputs, targets["grounding_column"][:, 0])

        def stop(embeddings: Tensor, _: Tensor) -> Tensor:
            raise _Seen(embeddings)

        def embeddings() -> Tensor:
            try:
                with at_decoder_input(model, is_image, stop), suppress(TypeError):
                    model(**inputs)
            except _Seen as seen:
                return seen.args[0]
            raise _CannotFit("no image tokens were found in the decoder's input")

        with (
            self._setup.accelerator.autocast(),
            self._shortcuts.cached_images(self._setup, inputs, embeddings, is_trained=True),
        ):
            found = embeddings()
        assert is_image is not None
        return found.float(), is_image.to(found.device)

    def _look(self, order: list[int]) -> tuple[list[int], ImageRows, Tensor]:
        """The rows that are fitted, what they hold, and each concept's word embedding [C, width]."""
        args, embed = self._setup.args, self._decoder.get_input_embeddings()
        own, seen = order[args.process_index :: args.world_size], []
        scatter, uses = (
            torch.zeros((), device=args.device),
            torch.zeros(len(embed.weight), device=args.device),
        )
        is_packed = False
        for batch in self._batches(own):
            (tokens, is_image), targets, labels = self._tokens(batch), batch[TARGETS_KEY], batch["labels"]
            is_packed |= len(labels) < min(args.per_device_train_batch_size, len(own) - len(seen))
            means = mean_token(tokens, is_image)
            deviations = (tokens - means[:, None]) * is_image.sum(dim=1).clamp(min=1).rsqrt()[:, None, None]
            scatter = scatter + (deviations[is_image].T @ deviations[is_image]).to(args.device)
            uses += labels[labels >= 0].bincount(minlength=len(uses))
            columns = is_image.any(dim=1), means, targets["stated"][:, 0], targets["study_keys"][:, 0]
            seen += zip(*(column.cpu().numpy() for column in columns), strict=True)
        if any(gather_object([is_packed])):
            raise _CannotFit("several rows are packed into one sequence. Turn packing off")
        found = {index: row for index, (has_image, *row) in gather_object([*zip(own, seen)]) if has_image}  # noqa: B905
        indices = _without_copies({index: keys.tolist() for index, (*_, keys) in found.items()})
        if len(indices) < FEWEST_ROWS:
            raise _CannotFit(f"fewer than {FEWEST_ROWS} different images come with a prompt and a report")
        means, stated, _ = map(torch.from_numpy, map(np.stack, zip(*map(found.get, indices), strict=True)))
        require(means.isfinite().all(), NOT_FINITE)
        scatter, uses = (self._setup.accelerator.reduce(sums, "sum").cpu() for sums in (scatter, uses))
        rows = ImageRows(means.double(), scatter.double() / len(found), stated)
        return indices, rows, word_embeddings(embed, concept_token_ids(targets), uses)

    def _write(self, fitted: TokenClassifier, first_row: int) -> None:
        """Into the layer after which the decoder is seen to get that row's scores."""
        batch, shown = next(self._batches([first_row])), ShownScores(fitted.calibration)
        before = mean_token(*self._tokens(batch)).cpu().double()  # Augmentation may have changed the image.
        expected = (before + before @ fitted.taken @ fitted.given).float()[:, None]
        expected = shown.read(expected, torch.ones(1, 1, dtype=torch.bool))
        for layer in self._last_layers():
            originals = [(values, values.clone()) for values in layer if values is not None]
            for values, _ in originals:
                exact = values.cpu().double()
                values.copy_(exact + exact @ fitted.taken @ fitted.given)
            torch.clear_autocast_cache()
            error = (shown.read(*self._tokens(batch)).cpu() - expected).abs().mean()
            if all(gather_object([bool(error < _LARGEST_ERROR)])):
                return
            for values, original in originals:
                values.copy_(original)
        raise _CannotFit("it does not end in a linear layer that is trained")


def _why_not_these_rows(dataset: Any, takes_any_size: bool) -> str:
    if isinstance(dataset, IterableDataset) or not hasattr(dataset, "__len__"):
        return "the rows are streamed. Give a data set that has a length"
    if len(dataset) > MOST_ROWS and not takes_any_size:
        return f"above {MOST_ROWS:,} rows training may do better. To fit it anyway, pass fit_projector=True"
    return f"that takes at least {FEWEST_ROWS} rows" * (len(dataset) < FEWEST_ROWS)


def _without_copies(keys: Mapping[int, list[int]]) -> list[int]:
    """The first row of each image and of each long report. A copy would give a left-out row away."""
    seen: set[int] = set()
    first = []
    for index in sorted(keys):
        if seen.isdisjoint(keys[index]):
            first.append(index)
        seen.update(keys[index])
    return first
