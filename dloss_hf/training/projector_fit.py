"""Before step 1: fits a classifier to the image tokens, and writes it into the projector's last layer.

From a few thousand reports, gradient descent teaches a stock model far less than a linear classifier takes
from the same images.
"""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from accelerate.utils import broadcast, broadcast_object_list, gather_object, send_to_device
from peft.utils import ModulesToSaveWrapper
from torch import Tensor, nn
from torch.utils.data import DataLoader, IterableDataset, Subset

from dloss_hf.files.errors import require
from dloss_hf.files.progress import progress_if_slow
from dloss_hf.heads.alignment import NOT_FINITE
from dloss_hf.heads.image_tokens import ImageTokens, ShownScores, mean_token
from dloss_hf.heads.model_parts import VisionParts, text_decoder
from dloss_hf.heads.probe import undisturbed
from dloss_hf.loss.calibration import Calibration
from dloss_hf.loss.classifier import word_embeddings
from dloss_hf.loss.readability import Readability
from dloss_hf.loss.target_batch import TARGETS_KEY, concept_token_ids
from dloss_hf.loss.token_classifier import ImageRows, TokenClassifier, fit_token_classifier
from dloss_hf.training.adapters import adapter_names, copy_into_adapter
from dloss_hf.training.clause_gate import ClauseGate
from dloss_hf.training.setups import Setup
from dloss_hf.training.shortcuts import Shortcuts, why_not_whole
from dloss_hf.training.showing import Showing
from dloss_hf.training.survey import random_state_kept

FEWEST_ROWS, MOST_ROWS = 100, 20_000
_ROWS_AT_ONCE, _SAMPLED_WEIGHTS, _SAMPLED_TOKENS = 8, 64, 64
_LARGEST_ERROR = 0.1  # standard deviations of a score, which leaves room for half precision
_ANYWAY = "To fit it anyway, pass fit_projector=True"


@dataclass(frozen=True)
class TrainingRows:
    dataset: Any
    collator: Callable[[Any], Any]
    prepare: Callable[[dict[str, Any]], dict[str, Any]]  # the trainer's last step before the model
    has_own_loader: bool


class _CannotFit(Exception):
    """The model is as it was. The message says why, and what to change."""


class _Seen(Exception):
    """Ends a forward pass at the decoder's input, which it carries."""


def fit_projector(
    setup: Setup, gate: ClauseGate | None, rows: TrainingRows, shortcuts: Shortcuts, is_wanted: bool | None
) -> None:
    """`is_wanted` is the trainer's `fit_projector`. The `gate` is told what the classifier reads."""
    applies = is_wanted is not False and setup.config.clause_waits and VisionParts(setup.model).projectors
    require(
        applies or not is_wanted,
        "fit_projector takes the default loss, and a stock vision-language model or a report model whose "
        "projector is linear.",
    )
    if gate is None:
        return
    if gate.fitted and (not applies or _why_not_this_model(setup, bool(is_wanted))):
        setup.say("With these settings the projector's classifier is given up, and the projector trains.")
        gate.drop_fit()
    if applies and gate.is_new:
        try:
            _fit(setup, gate, rows, shortcuts, bool(is_wanted))
        except _CannotFit as cause:
            fix = "The projector cannot be fitted, so leave out fit_projector."
            require(not is_wanted, f"{fix} Cause: {cause}.")
            setup.say(f"The projector is not fitted to the findings before step 1. Cause: {cause}.")
    if not gate.fitted:
        return
    gate.showing = Showing(setup.model, gate.fitted, setup.concepts.concepts(), gate.is_judged)
    if VisionParts(setup.model).is_tower_trained():
        setup.say("The vision tower is held still, as the scores rest on it. fit_projector=False trains it.")


def _fit(setup: Setup, gate: ClauseGate, rows: TrainingRows, shortcuts: Shortcuts, is_wanted: bool) -> None:
    if reason := _why_not_these_rows(rows, is_wanted) or _why_not_this_model(setup, is_wanted):
        raise _CannotFit(reason)
    undo = make_projector_writable(setup.model)
    try:
        shortcuts.check_again()
        gate.adopt_fitted(*_ProjectorFit(setup, rows, shortcuts).run())
    except BaseException:
        if undo:
            undo()
        raise
    finally:
        shortcuts.check_again()  # The cache was checked only as far as the decoder's input.
    setup.say(
        "The projector now shows its classifier's scores, and is held still. In training, each report "
        "corrects them, and the relay term is added. Choose among checkpoints by their reports, not "
        "by a loss.",
        *["The adapter now holds the projector too, as with modules_to_save."] * bool(undo),
    )


def make_projector_writable(model: nn.Module) -> Callable[[], None] | None:
    """An adapter that has no copy of the projector gets one. Returns a way to undo that."""
    projectors = VisionParts(model).projectors
    own = [weight for part in projectors for name, weight in part.named_parameters() if "lora_" not in name]
    is_frozen = all(type(weight) is nn.Parameter and not weight.requires_grad for weight in own)  # not 4-bit
    is_copied = any(isinstance(one, ModulesToSaveWrapper) for part in projectors for one in part.modules())
    if len(adapter_names(model)) == 1 and is_frozen and not is_copied:
        return copy_into_adapter(model, projectors)
    return None


def _why_not_this_model(setup: Setup, is_wanted: bool) -> str:
    if VisionParts(setup.model).is_tower_trained_whole() and not is_wanted:
        return f"the vision tower is trained whole, and a fit would hold it still. {_ANYWAY}"
    is_frozen = not any(weight.requires_grad for weight in text_decoder(setup.model).parameters())
    return why_not_whole(setup) or "the decoder is frozen, so it cannot learn to read the scores" * is_frozen


def _why_not_these_rows(rows: TrainingRows, is_wanted: bool) -> str:
    if rows.has_own_loader and not is_wanted:
        return f"your get_train_dataloader may hold out rows that the fit would read. {_ANYWAY}"
    if isinstance(rows.dataset, IterableDataset) or not hasattr(rows.dataset, "__len__"):
        return "the rows are streamed. Give a train_dataset that has a length"
    if len(rows.dataset) > MOST_ROWS and not is_wanted:
        return f"above {MOST_ROWS:,} rows, training it may do better. {_ANYWAY}"
    return f"that takes at least {FEWEST_ROWS} rows" * (len(rows.dataset) < FEWEST_ROWS)


class _ProjectorFit:
    """Every process must run it. They share the images between them, and all write the same weights."""

    def __init__(self, setup: Setup, rows: TrainingRows, shortcuts: Shortcuts) -> None:
        self._setup, self._rows, self._shortcuts = setup, rows, shortcuts
        self._tokens = ImageTokens(setup.model)
        self._embed = self._tokens.decoder.get_input_embeddings()
        self._batch_size = min(setup.args.per_device_train_batch_size, _ROWS_AT_ONCE)

    def run(self) -> tuple[Readability, Calibration]:
        setup = self._setup
        if not self._last_layers():
            advice = VisionParts(setup.model).how_to_train_projector()
            raise _CannotFit(f"it is frozen or quantised. Train it whole: {advice}")
        with random_state_kept(), undisturbed(setup.model, setup.args.device):
            order = np.random.default_rng(0).permutation(len(self._rows.dataset))[:MOST_ROWS].tolist()
            state_size = self._try(order[: self._batch_size])
            for weight in VisionParts(setup.model).trained_weights():  # DDP makes them agree only later.
                weight.copy_(broadcast(weight.to(setup.args.device)))
            setup.say(f"Fitting the projector: one pass over the images of {len(order):,} rows.")
            indices, rows, words = self._look(order)
            concepts, is_first = setup.concepts.concepts(), setup.args.process_index == 0
            fitted = fit_token_classifier(rows, concepts, words, state_size) if is_first else None
            if (fitted := broadcast_object_list([fitted])[0]) is None:
                raise _CannotFit("a linear classifier reads no finding in images left out of its fit")
            if len(fitted.calibration.read) >= words.shape[1]:
                raise _CannotFit("the classifier reads as many findings as the decoder has dimensions")
            sample = self._write(fitted, indices[:_ROWS_AT_ONCE])
        return fitted.verdict, replace(fitted.calibration, projector_sample=sample)

    def _last_layers(self) -> list[tuple[Tensor, list[Tensor]]]:
        """Each trained weight that may end the projector, the last first, and its views as [..., width]."""
        layers: list[tuple[Tensor, list[Tensor]]] = []
        for projector in self._tokens.projectors:
            for name, weight in projector.named_parameters():
                if weight.requires_grad and weight.ndim == 2 and "lora_" not in name:
                    owner = projector.get_submodule(name.rpartition(".")[0])
                    views = [weight.T, owner.bias] if isinstance(owner, nn.Linear) else [weight]
                    layers.append((weight, [view for view in views if view is not None]))
        return [layer for layer in reversed(layers) if layer[1][0].shape[1] == self._embed.weight.shape[1]]

    def _batches(self, indices: list[int]) -> Iterator[dict[str, Any]]:
        workers = self._setup.args.dataloader_num_workers * (len(indices) > _ROWS_AT_ONCE)
        rows = Subset(self._rows.dataset, indices)
        loader = DataLoader(rows, self._batch_size, collate_fn=self._rows.collator, num_workers=workers)
        for batch in map(dict, progress_if_slow(loader, "Reading the images")):
            targets = send_to_device(batch.pop(TARGETS_KEY), self._setup.args.device)
            yield {**self._rows.prepare(batch), TARGETS_KEY: targets}

    def _try(self, indices: list[int]) -> float:
        """On the same rows in every process, so that all give up together. Returns their `state_size`."""
        (batch,) = self._batches(indices)
        if len(batch["labels"]) < len(indices):
            raise _CannotFit("several rows are packed into one sequence. Turn packing off")
        is_image = self._tokens.positions(batch)
        if is_image is None or is_image.shape != batch["labels"].shape or not self._tokens.layers:
            raise _CannotFit("that takes a causal decoder, and a config that names the image token")
        try:
            self._decoder_input(batch)
            with self._setup.accelerator.autocast():
                return self._tokens.state_size(batch["labels"][batch["labels"] >= 0][:_SAMPLED_TOKENS])
        except torch.cuda.OutOfMemoryError:
            raise
        except (TypeError, ValueError, RuntimeError) as error:
            raise _CannotFit(f"the model does not take the collator's batch as it is ({error})") from error

    def _decoder_input(self, batch: Mapping[str, Any]) -> tuple[Tensor, Tensor]:
        """[B, T, width], and as [B, T] the image tokens before each row's first report."""
        inputs = {name: value for name, value in batch.items() if name not in (TARGETS_KEY, "sample_weight")}
        is_image = self._tokens.positions(inputs, batch[TARGETS_KEY]["grounding_column"][:, 0])
        assert is_image is not None
        if not is_image.any():
            return is_image.new_zeros(*is_image.shape, self._embed.weight.shape[1]).float(), is_image

        def stop(embeddings: Tensor, _: Tensor) -> Tensor:
            raise _Seen(embeddings)

        def embeddings() -> Tensor:
            try:
                with self._tokens.changed(is_image, stop):
                    self._setup.model(**inputs)
            except _Seen as seen:
                return seen.args[0]
            raise _CannotFit("the decoder is not given the image tokens in their placeholders' positions")

        cached = self._shortcuts.cached_images(self._setup, inputs, embeddings, is_trained=True)
        with self._setup.accelerator.autocast(), cached:
            return embeddings().to(is_image.device, torch.float32), is_image

    def _look(self, order: list[int]) -> tuple[list[int], ImageRows, Tensor]:
        """The rows that can be fitted, what they hold, and each concept's word embedding [C, width]."""
        args, (size, width) = self._setup.args, self._embed.weight.shape
        own = order[args.process_index :: args.world_size]
        seen: list[tuple[np.ndarray, ...]] = []
        scatter, uses = torch.zeros(width, width, device=args.device), torch.zeros(size, device=args.device)
        for batch in self._batches(own):
            (tokens, is_image), targets = self._decoder_input(batch), batch[TARGETS_KEY]
            is_image &= targets["weight"].any(dim=1, keepdim=True)
            means = mean_token(tokens, is_image)
            deviations = ((tokens - means[:, None]) * is_image.sum(dim=1).rsqrt()[:, None, None])[is_image]
            scatter += deviations.T @ deviations
            uses += batch["labels"][batch["labels"] >= 0].bincount(minlength=size)
            columns = is_image.any(dim=1), means, targets["stated"][:, 0], targets["study_keys"][:, 0]
            seen += zip(*(column.cpu().numpy() for column in columns), strict=True)
        numbered = gather_object(list(zip(own, seen, strict=True)))
        found = dict(sorted((index, row) for index, (has_image, *row) in numbered if has_image))
        if len(images := _by_image(list(found.values()))) < FEWEST_ROWS:
            raise _CannotFit(f"fewer than {FEWEST_ROWS} different images come with a prompt and a report")
        means, stated = (torch.from_numpy(np.stack(column)) for column in zip(*images, strict=True))
        require(means.isfinite().all(), NOT_FINITE)
        scatter, uses = (self._setup.accelerator.reduce(sums, "sum").cpu() for sums in (scatter, uses))
        rows = ImageRows(means.double(), scatter.double() / len(found), stated)
        return list(found), rows, word_embeddings(self._embed, concept_token_ids(targets), uses)

    def _write(self, fitted: TokenClassifier, indices: list[int]) -> list[float]:
        """Into the layer after which those rows are seen to show their scores. Returns a sample of it."""
        batches, shown = list(self._batches(indices)), ShownScores(fitted.calibration)

        def means() -> Tensor:
            torch.clear_autocast_cache()
            return torch.cat([mean_token(*self._decoder_input(batch)) for batch in batches]).cpu()

        expected = fitted.applied_to(means())
        for weight, views in self._last_layers():
            originals = [view.clone() for view in views]
            for view in views:
                view.copy_(fitted.applied_to(view))
            error = shown.of_means(means() - expected.float()).abs().mean()
            if all(gather_object([bool(error < _LARGEST_ERROR)])):
                return weight.flatten()[:_SAMPLED_WEIGHTS].tolist()
            for view, original in zip(views, originals, strict=True):
                view.copy_(original)
        raise _CannotFit("it does not end in a linear layer that is trained, or is held in too few bits")


def _by_image(rows: list[list[np.ndarray]]) -> list[tuple[np.ndarray, np.ndarray]]:
    """From each row's mean token, findings and keys, to each image's mean token and findings.

    A copy of an image or of a long report would give a left-out row away, so only the first is kept.
    """
    seen: set[int] = set()
    images: dict[bytes, tuple[np.ndarray, np.ndarray]] = {}
    for mean, stated, keys in rows:
        if seen.isdisjoint(keys.tolist()):  # Rows for different organs of one image have different keys.
            _, known = images.get(image := mean.astype(np.float16).tobytes(), (mean, stated))
            images[image] = mean, np.maximum(known, stated)
        seen.update(keys.tolist())
    return list(images.values())
