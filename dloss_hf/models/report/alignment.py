"""The aligned projector's weights: a linear classifier of the findings, written in their words' embeddings.

A random projector needs more reports than a small study has before a pretrained decoder reads through it.
"""

import warnings
from collections.abc import Iterator, Sequence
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
_SIZE_IN_EMBEDDINGS = 2.0


@torch.no_grad()
def align_projector(
    model: ReportModel,
    tokenizer: Any,
    examples: Sequence[Example],
    store: FeatureStore | None,
    vocabulary: ConceptVocabulary,
) -> None:
    order = np.random.default_rng(0).permutation(len(examples))[:_MOST_EXAMPLES].tolist()
    sample, projector = [examples[index] for index in order], model.projector
    findings = [
        (organ, name) for organ, names in vocabulary.organs.items() for name in names if name != NORMAL
    ]
    stated = torch.tensor([[finding in own for finding in findings] for own in _stated(sample, vocabulary)])
    vectors = (torch.tensor(features_of(example, store)) for example in sample)
    features = torch.stack([((own - projector.mean) / projector.deviation).mean(dim=0) for own in vectors])
    centre = features.mean(dim=0)
    features, targets = (features - centre).double(), stated.double()
    if (stated == stated[0]).all() or not features.any():
        raise DlossError(
            "The aligned projector needs features that vary, and a finding of "
            f"{vocabulary.name!r} that only some reports state. Check it, or use another projector."
        )
    # Rare findings are raised part of the way: wholly standardised, their noise would drown the rest.
    targets = (targets - targets.mean(dim=0)) / (targets.var(dim=0) + 0.01) ** 0.25
    penalty = _PENALTY * features.var(dim=0).sum() * torch.eye(features.shape[1])
    solved = torch.linalg.solve(features.T @ features + penalty, features.T)
    classifier = solved @ targets
    _warn_if_blind(targets, features @ classifier, leverage=(features * solved.T).sum(dim=1))

    words = _word_embeddings(model, tokenizer, sample, vocabulary, findings)
    weight = classifier @ (words - words.mean(dim=0) if len(words) > 1 else words)
    size = model.embedding_scale * _SIZE_IN_EMBEDDINGS
    weight *= size / (features @ weight).square().mean().sqrt().clamp(min=1e-12)
    usual_word = (stated.sum(dim=0) / stated.sum()).double() @ words
    projector.output.weight.copy_(weight.T)
    projector.output.bias.copy_(usual_word - centre.double() @ weight)


def _warn_if_blind(targets: Tensor, fitted: Tensor, leverage: Tensor) -> None:
    """`targets` and `fitted` are [rows, findings], and `leverage` is [rows]."""
    left_out = (fitted - leverage[:, None] * targets) / (1 - leverage[:, None])
    agreement = (left_out * targets).sum(dim=1)
    if agreement.mean() <= 2 * agreement.std() / len(agreement) ** 0.5:
        warnings.warn(
            "The features do not predict the findings of rows that are left out of the fit. The aligned "
            "projector can only memorise, and dloss_reading will mistake that for seeing. Check that the "
            "features belong to these rows, or use another encoder.",
            stacklevel=4,
        )


def _stated(examples: Sequence[Example], vocabulary: ConceptVocabulary) -> Iterator[set[tuple[str, str]]]:
    for example in examples:
        columns = read_row_columns(example, vocabulary)
        yield set(report_targets(example["text"], columns, vocabulary, "reference").supported)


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
