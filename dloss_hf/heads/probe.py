"""Learning from the first batch how a model aligns its logits, and whether the fused head equals them."""

import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy
from torch.overrides import TorchFunctionMode

from dloss_hf.files.errors import DlossError, require
from dloss_hf.heads.alignment import NOT_FINITE, aligned_logits, next_token_labels
from dloss_hf.heads.dense import dense_scores
from dloss_hf.heads.fused import LogitTransform, fused_scores
from dloss_hf.heads.interception import Interceptor, LossCall, output_field, require_first_is_returned
from dloss_hf.heads.output_layer import (
    NotFusable,
    own_wrappers,
    plain_projection,
    possible_transforms,
    pretrained_models,
)
from dloss_hf.loss.objective import cross_entropy_sum
from dloss_hf.loss.scores import ScoredPositions, find_scored_positions, predicted_labels
from dloss_hf.loss.target_batch import IGNORE_INDEX, TargetBatch

_SAMPLED_POSITIONS = 8
_INLINE_LOSS = "the model computes its loss from the logits by itself"


@dataclass(frozen=True)
class Fusion:
    layer: nn.Linear
    transform: LogitTransform
    withholds_labels: bool  # the model's cross-entropy is inline, and would fail without logits


@dataclass(frozen=True)
class HeadPlan:
    shifted: bool  # nothing predicts the first label
    replaces_loss: bool = False  # the model's loss function is plain cross-entropy, so ours can stand in
    keeps_labels: bool = False  # logits as long as the labels are known to be aligned with them
    fusion: Fusion | None = None
    why_dense: str = ""
    takes_batches: bool = True  # false if only the user's own compute_loss knows how to call the model
    ignore_index: int = IGNORE_INDEX  # what the model's own loss takes for "no label"
    kept_training: tuple[nn.Module, ...] = ()  # a user's modules that return a loss only in training mode

    def call(self, model: nn.Module, inputs: Mapping[str, Any]) -> Any:
        """The model's outputs, with its loss if `inputs` has labels."""
        if self.ignore_index != IGNORE_INDEX:
            labels = inputs["labels"]
            inputs = {**inputs, "labels": labels.masked_fill(labels == IGNORE_INDEX, self.ignore_index)}
        with ExitStack() as modes:
            for module in self.kept_training:
                modes.callback(setattr, module, "training", module.training)
                module.training = True  # Its parts keep their mode, so evaluation stays free of dropout.
            return model(**inputs)


class Probe:
    """A few passes without gradients, which leave the model and the random state as they were."""

    def __init__(
        self, model: nn.Module, interceptor: Interceptor, inputs: Mapping[str, Any], targets: TargetBatch
    ) -> None:
        self._model, self._interceptor, self._targets = model, interceptor, targets
        self._labels = _telling_labels(inputs)
        self._inputs = {**inputs, "labels": self._labels}
        self._custom = own_wrappers(model)

    def plan(self, why_dense: str = "", trusts_custom_code: bool = False) -> HeadPlan:
        """`why_dense` is a reason, if the caller has one, not to try the fused head."""
        with undisturbed(self._model, self._labels.device):
            if self._custom and not (why_dense or trusts_custom_code):
                why_dense = (
                    f"{type(self._custom[0]).__name__} has a forward of its own, which may use the logits"
                )
            if why_dense:
                return replace(self._dense_plan()[0], why_dense=why_dense)
            why_dense = _INLINE_LOSS
            if not _is_encoder_decoder(self._model):
                try:
                    return HeadPlan(True, True, True, self._fusion(self._inputs, shifted=True))
                except NotFusable as reason:
                    why_dense = str(reason)
            plan, has_extra_loss = self._dense_plan()
            if not (plan.shifted or has_extra_loss or self._custom):
                with suppress(NotFusable):
                    inputs = without_labels(self._model, self._inputs)
                    return replace(plan, fusion=self._fusion(inputs, shifted=False))
            return replace(plan, why_dense=why_dense)

    def _dense_plan(self) -> tuple[HeadPlan, bool]:
        """The alignment under which our cross-entropy equals the model's, and whether it adds a loss."""
        calls: list[tuple[LossCall, Tensor]] = []

        def record(call: LossCall) -> Tensor:
            calls.append((call, call.run()))
            return calls[-1][1]

        for plan in (HeadPlan(True), HeadPlan(True, kept_training=tuple(self._custom))):
            calls.clear()
            with self._interceptor.losses(record), _CrossEntropySpy() as spy:
                outputs = plan.call(self._model, self._inputs)
            if isinstance(loss := output_field(outputs, "loss"), Tensor) and loss.numel() == 1:
                break
        else:
            raise DlossError(
                "The model returned no loss when it was given labels. Have it return one, pass "
                "compute_loss_func, or add diagnostic_loss to your own loop (docs/setups.md)."
            )
        call = calls[0][0] if calls else None
        returned = output_field(outputs, "logits")
        if self._custom and call is not None and getattr(returned, "shape", ()) == call.logits.shape:
            require_first_is_returned([call], returned)
        if call is not None and self._shifts_twice(call):
            raise DlossError(
                "The model shifts its labels twice, so it would learn to skip a token. GIT and "
                "VisionEncoderDecoder do that in transformers 4: upgrade to 5.17 or later."
            )
        ours, failure = {}, None
        for shifted in (True, False):
            try:
                ours[shifted] = self._cross_entropy(outputs, call, shifted)
            except DlossError as error:
                failure = failure or error
        if failure and not ours:
            raise failure
        require(all(map(math.isfinite, ours.values())), NOT_FINITE)

        # A loss that was not seen being computed may have been computed in half precision.
        own, tolerance = (
            ([*spy.values, float(loss)], 1e-4) if spy.values else ([float(loss)], _rounding(loss))
        )
        shifted = min(ours, key=lambda key: min(abs(ours[key] - value) for value in own))
        if len(ours) == 2 and _close(ours[True], ours[False], 1e-6):  # Flat logits fit either alignment.
            shifted = not _is_encoder_decoder(self._model)
        if not any(_close(ours[shifted], value, tolerance) for value in own):
            given = int((self._labels[:, 1:] != IGNORE_INDEX).sum())
            require(
                not spy.counts or max(spy.counts) >= given,
                "The model's own loss leaves out labels that the collator gives it. Set those to -100 in the "
                "collator, padding and prompt included, so that Diagnostic Loss leaves them out too.",
            )
            raise DlossError(
                f"Cross-entropy recomputed from the model's logits is {ours[shifted]:.4f}, but its own is "
                f"{own[0]:.4f}, so its logits cannot be aligned with the labels. Have forward return the "
                "logits that it scores, or compute its loss with self.loss_function (docs/setups.md)."
            )
        replaces = bool(
            call and call.is_plain_cross_entropy and _close(ours[shifted], float(calls[0][1]), 1e-4)
        )
        keeps_labels = not self._custom and (call is None or self._keeps_labels(call, shifted))
        plan = replace(plan, shifted=shifted, replaces_loss=replaces, keeps_labels=keeps_labels)
        has_extra_loss = not _close(ours[shifted], float(loss), _rounding(loss))
        return replace(plan, ignore_index=spy.ignore_index), has_extra_loss

    def _cross_entropy(self, outputs: Any, call: LossCall | None, shifted: bool) -> float:
        labels = predicted_labels(self._labels, shifted)
        scored = find_scored_positions(labels, self._targets)
        logits = output_field(outputs, "logits") if call is None else call.logits
        predicted = None if call is None else call.predicted(len(labels))
        logits, columns = aligned_logits(logits, predicted, labels, scored, shifted)
        _check_vocabulary(scored, logits.shape[-1])
        return float(cross_entropy_sum(dense_scores(logits, columns, scored), scored)) / scored.label_count

    def _shifts_twice(self, call: LossCall) -> bool:
        if (given := call.labels_to_shift) is None:
            return False
        if getattr(pretrained_models(self._model)[0].config, "is_encoder_decoder", False):
            return self._inputs.get("decoder_input_ids") is None
        return torch.equal(given.flatten().to(self._labels.device), self._labels[:, 1:].flatten())

    def _keeps_labels(self, call: LossCall, shifted: bool) -> bool:
        expected = next_token_labels(self._labels) if shifted else self._labels
        return torch.equal(call.predicted(len(expected)).to(expected.device), expected)

    def _fusion(self, inputs: Mapping[str, Any], shifted: bool) -> Fusion:
        """Runs the model with an output layer that projects a few positions, and a ramp of large logits."""
        layer = plain_projection(self._model)
        scored = find_scored_positions(predicted_labels(self._labels, shifted), self._targets)
        _check_vocabulary(scored, layer.out_features)
        sample = _first_labels(scored)
        given: list[Tensor] = []
        ours: list[tuple[LogitTransform, Tensor]] = []
        calls: list[LossCall] = []
        lengths: list[torch.Size] = []

        def project(hidden: Tensor) -> Tensor:
            lengths.append(hidden.shape[:-1])
            if lengths != [self._labels.shape]:
                return nn.Linear.forward(layer, hidden)  # An error here would leave FSDP half way through.
            states = hidden[sample.rows.to(hidden.device), sample.columns.to(hidden.device) - int(shifted)]
            for transform in possible_transforms(self._model):
                scores = fused_scores(states, layer.weight, layer.bias, sample, transform)
                ours.append((transform, scores.label_logp))
            # Fresh logits are too small to reveal a soft cap.
            ramp = torch.arange(layer.out_features, device=hidden.device) % 193 - 96.0
            given.append(torch.cat([nn.Linear.forward(layer, states).float(), ramp[None]])[None])
            return given[0].clone()

        def record(call: LossCall) -> Tensor:
            calls.append(call)
            return torch.ones((), device=self._labels.device)

        try:
            with self._interceptor.losses(record), self._interceptor.projection(layer, project):
                outputs = self._model(**inputs)
        except (RuntimeError, ValueError, IndexError) as error:
            if not given:
                raise
            raise NotFusable(_INLINE_LOSS) from error
        if not lengths:
            raise NotFusable("the model does not call its output layer")
        if lengths != [self._labels.shape]:
            raise NotFusable("the model changes the length of its input")
        if "labels" in inputs:
            if (
                len(calls) != 1
                or not calls[0].is_plain_cross_entropy
                or not self._keeps_labels(calls[0], True)
            ):
                raise NotFusable("the model's loss is not plain cross-entropy on the labels")
            if float(output_field(outputs, "loss")) != 1:
                raise NotFusable("the model adds a loss of its own")
        own = calls[0].logits if calls else output_field(outputs, "logits", has_loss=False)
        return Fusion(layer, _matching_transform(given[0], own, ours, sample), "labels" not in inputs)


def without_labels(model: nn.Module, inputs: Mapping[str, Any]) -> dict[str, Any]:
    """An encoder-decoder's inputs, with the decoder's input ids in place of the labels."""
    rest = {name: value for name, value in inputs.items() if name != "labels"}
    if rest.get("decoder_input_ids") is None:
        for inner in pretrained_models(model):
            if hasattr(inner, "prepare_decoder_input_ids_from_labels"):
                return {
                    **rest,
                    "decoder_input_ids": inner.prepare_decoder_input_ids_from_labels(inputs["labels"]),
                }
        raise NotFusable("the model needs its labels")
    return rest


def _is_encoder_decoder(model: nn.Module) -> bool:
    return any(getattr(inner.config, "is_encoder_decoder", False) for inner in pretrained_models(model))


def _matching_transform(
    given: Tensor, own: Any, ours: list[tuple[LogitTransform, Tensor]], sample: ScoredPositions
) -> LogitTransform:
    """`given` [1, n + 1, V] left the output layer, and the model made `own` of it."""
    if isinstance(own, Tensor) and own.shape == given.shape:
        own = own[0].float().to(given.device)
        require(own.isfinite().all(), NOT_FINITE)
        own_logp = -cross_entropy(own[:-1], sample.labels.to(own.device), reduction="none")
        for transform, logp in ours:
            expected = given[0].clone()
            transform.apply_(expected)
            if not torch.allclose(expected, own, rtol=1e-5, atol=1e-5):
                continue
            # The matrix product may round differently when it is taken in slices, in half precision.
            if torch.allclose(logp, own_logp, rtol=0, atol=0.02 * max(1.0, float(own[:-1].abs().max()))):
                return transform
    raise NotFusable("the model changes its logits in a way that its config does not describe")


def _first_labels(scored: ScoredPositions) -> ScoredPositions:
    kept = scored.is_label.nonzero()[:_SAMPLED_POSITIONS, 0]
    return replace(scored, **{name: getattr(scored, name)[kept] for name in ("rows", "columns", "labels")})


def _telling_labels(inputs: Mapping[str, Any]) -> Tensor:
    """The labels, with one in the first column and one after it, so that a shift shows."""
    labels = inputs["labels"].clone()
    # Not id 0, which may start the decoder: after equal tokens, the logits are equal too.
    labels[:, 0].masked_fill_(labels[:, 0] == IGNORE_INDEX, 1)
    if (labels[:, 1:] == IGNORE_INDEX).all():
        mask = inputs.get("attention_mask")
        has_mask = isinstance(mask, Tensor) and mask.shape == labels.shape and mask[0].any()
        labels[0, int(mask[0].nonzero()[-1]) if has_mask and mask is not None else -1] = 2
    return labels


def _check_vocabulary(scored: ScoredPositions, size: int) -> None:
    if (highest := int(torch.cat([scored.table, scored.labels]).max())) >= size:
        raise DlossError(
            f"The tokenizer uses the id {highest}, but the model predicts only {size} ids. Pass the model's "
            "own tokenizer as processing_class, or call model.resize_token_embeddings(len(tokenizer))."
        )


def _rounding(loss: Tensor) -> float:
    return max(1e-4, 2 * torch.finfo(loss.dtype).eps)


def _close(ours: float, own: float, tolerance: float) -> bool:
    return abs(ours - own) <= tolerance * max(1.0, abs(own))


def agree(ours: Tensor, plain: Tensor, model: nn.Module) -> bool:
    """Whether two results of `model` differ by no more than its precision explains."""
    is_half = any(weight.element_size() < 4 for weight in model.parameters())
    # Accelerate puts mixed precision around `forward`, and keeps the old one under this name.
    is_half |= hasattr(model, "_original_forward") or torch.is_autocast_enabled(plain.device.type)
    error = torch.where(ours == plain, 0.0, ours.float() - plain.float()).abs().mean()
    return bool(error <= (0.05 if is_half or uses_tf32(plain.device) else 1e-4))


def uses_tf32(device: torch.device) -> bool:
    """Whether float32 products there keep only ten bits. PyTorch has two settings for it, so it is tried."""
    if device.type != "cuda":
        return False
    square = torch.full((256, 256), 1 + 2**-12, device=device)
    return bool((square @ torch.eye(256, device=device) != square).any())


class _CrossEntropySpy(TorchFunctionMode):
    """Notes the plain cross-entropy of whatever a model scores, even if it then adds other losses to it."""

    def __init__(self) -> None:
        super().__init__()
        self.values: list[float] = []
        self.counts: list[int] = []  # of the labels that were scored
        self.ignore_index = IGNORE_INDEX

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if func is cross_entropy and len(args) >= 2 and not args[1].is_floating_point():
            ignored = (kwargs or {}).get("ignore_index", IGNORE_INDEX)
            labels = args[1].masked_fill(args[1] == IGNORE_INDEX, ignored)
            if not torch.equal(labels, args[1]):  # Our -100 reached a loss that has another mark.
                self.ignore_index = ignored
            # In float32: CUDA's autocast would take the softmax in half precision, and hide an equal loss.
            args = args[0].float(), labels, *args[2:]
            self.values.append(float(func(*args[:2], ignore_index=ignored)))
            self.counts.append(int((labels != ignored).sum()))
        return func(*args, **(kwargs or {}))


@contextmanager
def undisturbed(model: nn.Module, device: torch.device) -> Iterator[None]:
    """Without gradients or dropout. The model's modes and the random state are as before afterwards."""
    modes = [(module, module.training) for module in model.modules()]
    try:
        model.eval()
        with torch.no_grad(), torch.random.fork_rng([device] if device.type == "cuda" else []):
            yield
    finally:
        torch.clear_autocast_cache()  # Its copies of the weights were made without a gradient.
        for module, mode in modes:
            module.training = mode
