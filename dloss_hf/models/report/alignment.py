"""The aligned projector's weights: a classifier's strong scores, written in the findings' word embeddings.

A random projector needs more reports than a small study has before a pretrained decoder reads through it.
"""

import math
import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from dloss_hf.concepts.mention import NORMAL
from dloss_hf.concepts.vocabulary import ConceptVocabulary
from dloss_hf.data.examples import ExampleLike
from dloss_hf.files.errors import DlossError
from dloss_hf.imaging.store import FeatureStore
from dloss_hf.loss.calibration import calibrate
from dloss_hf.loss.classifier import judge_left_out, left_out_scores, ridge_operator, word_embeddings
from dloss_hf.loss.readability import Readability
from dloss_hf.loss.target_batch import UNKNOWN
from dloss_hf.models.report.collator import features_of
from dloss_hf.models.report.model import ReportModel
from dloss_hf.targets.report_targets import report_targets
from dloss_hf.targets.row_columns import read_row_columns
from dloss_hf.targets.token_map import ConceptTokenizerMap

_MOST_EXAMPLES = 16_384
_PASSED_PER_STATED = 2
_SIZE_IN_EMBEDDINGS = 2.0


def findings_of(vocabulary: ConceptVocabulary) -> list[tuple[str, str]]:
    return [concept for concept in vocabulary.concepts() if concept[1] != NORMAL]


@torch.no_grad()
def align_projector(
    model: ReportModel,
    tokenizer: Any,
    examples: Sequence[ExampleLike],
    store: FeatureStore | None,
    vocabulary: ConceptVocabulary,
) -> None:
    sample, findings = _sample(examples, vocabulary), findings_of(vocabulary)
    projector: Any = model.projector
    stated, in_scope = _targets(sample, vocabulary, findings)
    vectors = (torch.tensor(features_of(example, store)) for example in sample)
    features = torch.stack([((own - projector.mean) / projector.deviation).mean(dim=0) for own in vectors])
    if (stated == stated[0]).all() or (features == features[0]).all():
        raise DlossError(
            "The aligned projector needs features that vary, and a finding of "
            f"{vocabulary.name!r} that only some reports state. Check it, or use another projector."
        )
    features = features.double()
    held_out = _left_out_scores(features, stated.double(), in_scope)
    left_out = _judged(*held_out)
    push = {
        "/".join(finding): own for finding, own in zip(findings, left_out.push.tolist(), strict=True) if own
    }
    model.config.left_out_reading = {"reading": left_out.reading, "push": push}
    weight, bias = _ridge(features, stated.double())
    scores = features @ weight + bias
    # Weak scores are cut off: their noise tells one scan from another, which invites memorising.
    cut = _cut(scores[in_scope], int(stated.sum()))
    projector.hidden[0].weight.copy_(weight.T)
    projector.hidden[0].bias.copy_(bias - cut)
    current = [own[asked].numpy() for own, asked in zip((scores - cut).T, in_scope.T, strict=True)]
    model.calibration = calibrate(findings, *held_out, left_out.push.tolist(), current)

    words = _word_embeddings(model, tokenizer, sample, vocabulary, findings)
    directions = words - words.mean(dim=0) if len(words) > 1 else words
    size = ((scores - cut).relu() @ directions).square().mean().sqrt().clamp(min=1e-12)
    projector.output.weight.copy_(directions.T * model.embedding_scale * _SIZE_IN_EMBEDDINGS / size)
    projector.output.bias.copy_((stated.sum(dim=0) / stated.sum()).double() @ words)


def _sample(examples: Sequence[ExampleLike], vocabulary: ConceptVocabulary) -> list[ExampleLike]:
    """A row that the loss is told to pass over is no evidence that its findings are absent."""
    sample = []
    for index in np.random.default_rng(0).permutation(len(examples))[:_MOST_EXAMPLES].tolist():
        columns = read_row_columns(example := examples[index], vocabulary)
        if columns.sample_weight and not columns.supported == columns.unsupported == {}:
            sample.append(example)
    if not sample:
        raise DlossError(
            "The aligned projector has no row to be fitted on: each has a sample_weight of 0, or empty "
            "supported and unsupported lists. Label some rows, or use another projector."
        )
    return sample


def _ridge(features: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
    """From [rows, width] and [rows, findings] to the weight [width, findings] and the bias [findings]."""
    centre, rates = features.mean(dim=0), targets.mean(dim=0)
    weight = ridge_operator(features - centre) @ (targets - rates)
    return weight, rates - centre @ weight


def _cut(scores: Tensor, stated: int) -> Tensor:
    """A threshold for `scores` [pairs] that lets twice as many through as the reports state."""
    return scores.kthvalue(max(len(scores) - math.ceil(_PASSED_PER_STATED * stated), 1)).values


def _left_out_scores(features: Tensor, targets: Tensor, in_scope: Tensor) -> tuple[np.ndarray, np.ndarray]:
    """The classifier's scores of rows left out of its fit, which it cannot have memorised, and their truth.

    `features` is [rows, width], and the others are [rows, findings].
    """
    # Neither a row's own copy nor its organ may pass for a prediction.
    distinct = np.unique(torch.cat([features, in_scope], dim=1).numpy(), axis=0, return_index=True)[1]
    features, targets = features[distinct], targets[distinct]
    stated = torch.where(in_scope[distinct], targets, UNKNOWN).numpy()
    organs = in_scope[distinct].unique(dim=0, return_inverse=True)[1]
    for organ in organs.unique():
        for values in (features, targets):
            values[organs == organ] -= values[organs == organ].mean(dim=0)
    return left_out_scores(features, targets, ridge_operator(features)), stated


def _judged(scores: np.ndarray, stated: np.ndarray) -> Readability:
    result = judge_left_out(scores, stated)
    if not result.push.any():
        warnings.warn(
            "The features do not predict the findings of rows that are left out of the fit, so the clause "
            "term will push none. Check that the features belong to these rows, or use more rows or another "
            "encoder.",
            stacklevel=4,
        )
    return result


def _targets(
    examples: Sequence[ExampleLike], vocabulary: ConceptVocabulary, findings: Sequence[tuple[str, str]]
) -> tuple[Tensor, Tensor]:
    """Bool [rows, findings]: what each row states, and what it could state, given its organ."""
    stated, in_scope = [], []
    for example in examples:
        columns = read_row_columns(example, vocabulary)
        supported = report_targets(example["text"], columns, vocabulary, "reference").supported
        stated.append([supported.get(finding, 0) > 0 for finding in findings])
        in_scope.append([columns.organ in (None, organ) for organ, _ in findings])
    return torch.tensor(stated), torch.tensor(in_scope)


def _word_embeddings(
    model: ReportModel,
    tokenizer: Any,
    examples: Sequence[ExampleLike],
    vocabulary: ConceptVocabulary,
    findings: Sequence[tuple[str, str]],
) -> Tensor:
    """[findings, width]: the mean embedding of each finding's tokens, as often as the reports use them."""
    encoded = tokenizer([example["text"] for example in examples], add_special_tokens=False, verbose=False)
    uses = torch.tensor([token for ids in encoded["input_ids"] for token in ids]).bincount(
        minlength=len(tokenizer)
    )
    token_map = ConceptTokenizerMap(tokenizer, vocabulary)
    return word_embeddings(
        model.get_input_embeddings(), [token_map.token_ids(*one) for one in findings], uses
    )
