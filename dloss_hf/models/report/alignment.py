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
from dloss_hf.files.errors import DlossError
from dloss_hf.imaging.store import FeatureStore
from dloss_hf.models.report.collator import Example, features_of
from dloss_hf.models.report.model import ReportModel
from dloss_hf.targets.report_targets import report_targets
from dloss_hf.targets.row_columns import read_row_columns
from dloss_hf.targets.token_map import ConceptTokenizerMap

_MOST_EXAMPLES = 16_384
# The ridge penalty for each feature: it expects them to explain a ninth of a finding's variance.
_PENALTY = 8.0
_PASSED_PER_STATED = 2
_SIZE_IN_EMBEDDINGS = 2.0


def findings_of(vocabulary: ConceptVocabulary) -> list[tuple[str, str]]:
    return [(organ, name) for organ, names in vocabulary.organs.items() for name in names if name != NORMAL]


@torch.no_grad()
def align_projector(
    model: ReportModel,
    tokenizer: Any,
    examples: Sequence[Example],
    store: FeatureStore | None,
    vocabulary: ConceptVocabulary,
) -> None:
    order = np.random.default_rng(0).permutation(len(examples))[:_MOST_EXAMPLES].tolist()
    sample, findings = [examples[index] for index in order], findings_of(vocabulary)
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
    weight, bias = _ridge(features, stated.double())
    scores = features @ weight + bias
    # Weak scores are cut off: their noise tells one scan from another, which invites memorising.
    cut = _cut(scores[in_scope], int(stated.sum()))
    projector.hidden[0].weight.copy_(weight.T)
    projector.hidden[0].bias.copy_(bias - cut)

    words = _word_embeddings(model, tokenizer, sample, vocabulary, findings)
    directions = words - words.mean(dim=0) if len(words) > 1 else words
    size = ((scores - cut).relu() @ directions).square().mean().sqrt().clamp(min=1e-12)
    projector.output.weight.copy_(directions.T * model.embedding_scale * _SIZE_IN_EMBEDDINGS / size)
    projector.output.bias.copy_((stated.sum(dim=0) / stated.sum()).double() @ words)


def _ridge(features: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
    """From [rows, width] and [rows, findings] to the weight [width, findings] and the bias [findings]."""
    centre, rates = features.mean(dim=0), targets.mean(dim=0)
    features, targets = features - centre, targets - rates
    penalty = _PENALTY * features.var(dim=0).sum() * torch.eye(features.shape[1])
    solved = torch.linalg.solve(features.T @ features + penalty, features.T)
    weight = solved @ targets
    _warn_if_blind(targets, features @ weight, leverage=(features * solved.T).sum(dim=1))
    return weight, rates - centre @ weight


def _cut(scores: Tensor, stated: int) -> Tensor:
    """A threshold for `scores` [pairs] that lets twice as many through as the reports state."""
    return scores.kthvalue(max(len(scores) - math.ceil(_PASSED_PER_STATED * stated), 1)).values


def _warn_if_blind(targets: Tensor, fitted: Tensor, leverage: Tensor) -> None:
    """`targets` and `fitted` are [rows, findings], and `leverage` is [rows]."""
    left_out = (fitted - leverage[:, None] * targets) / (1 - leverage[:, None])
    agreement = (left_out * targets).sum(dim=1)
    if agreement.mean() <= 2 * agreement.std() / len(agreement) ** 0.5:
        warnings.warn(
            "The features do not predict the findings of rows that are left out of the fit. The aligned "
            "projector can only memorise, and dloss_reading will mistake that for seeing. Check that the "
            "features belong to these rows, or use another encoder.",
            stacklevel=5,
        )


def _targets(
    examples: Sequence[Example], vocabulary: ConceptVocabulary, findings: Sequence[tuple[str, str]]
) -> tuple[Tensor, Tensor]:
    """Bool [rows, findings]: what each row states, and what it could state, given its organ."""
    stated, in_scope = [], []
    for example in examples:
        columns = read_row_columns(example, vocabulary)
        supported = report_targets(example["text"], columns, vocabulary, "reference").supported
        stated.append([finding in supported for finding in findings])
        in_scope.append([columns.organ in (None, organ) for organ, _ in findings])
    return torch.tensor(stated), torch.tensor(in_scope)


def _word_embeddings(
    model: ReportModel,
    tokenizer: Any,
    examples: Sequence[Example],
    vocabulary: ConceptVocabulary,
    findings: Sequence[tuple[str, str]],
) -> Tensor:
    """[findings, width]: the mean embedding of each finding's tokens, as often as the reports use them."""
    encoded = tokenizer([example["text"] for example in examples], add_special_tokens=False, verbose=False)
    uses = torch.tensor([token for ids in encoded["input_ids"] for token in ids]).bincount(
        minlength=len(tokenizer)
    )
    token_map, embed = ConceptTokenizerMap(tokenizer, vocabulary), model.get_input_embeddings()
    words = []
    for finding in findings:
        ids = torch.tensor(token_map.token_ids(*finding), dtype=torch.long)
        shares = uses[ids].double() + 0.01
        words.append(shares / shares.sum() @ embed(ids).double())
    return torch.stack(words)
