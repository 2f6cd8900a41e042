"""The classifier of a stock model's image tokens, and the linear map that puts its scores in those tokens."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from scipy.special import ndtr
from torch import Tensor

from dloss_hf.loss.calibration import RANKS, CalibratedFinding, Calibration, calibrate
from dloss_hf.loss.classifier import judge_left_out, left_out_scores, ridge_operator
from dloss_hf.loss.readability import Readability
from dloss_hf.loss.target_batch import STATED, UNKNOWN

# Of the mean variance. It is added to each, so that whitening does not raise what never varies.
_LEAST_VARIANCE = 0.1
# Of the variance. Standardised features have next to no mean, and what they have may point at a finding.
_NEGLIGIBLE_MEAN = 0.05
_PENALTY = 24.0  # Whitening raises the many weak directions, so it takes more than plain features do.
# The best F1 can come from stating a common finding in most reports, which earns nothing from the image.
_MOST_STATED_PER_TRUE = 1.5
# Scores of one standard deviation, for all findings together, are this long beside an image token, or beside
# the decoder's middle state if that is longer: its first layers would drown shorter ones.
_SIZE_IN_TOKENS = 0.7
# Of a token's squared length. A fit leaves about a third there, and a stock projector far less.
_SHARE_OF_EARLIER_SCORES = 0.15


@dataclass(frozen=True)
class ImageRows:
    """R training rows, none a copy of another, and the vocabulary's C concepts."""

    means: Tensor  # [R, width]: each row's mean image token
    scatter: Tensor  # [width, width]: the covariance of tokens about their own row's mean
    stated: Tensor  # [R, C]: STATED, UNSTATED or UNKNOWN

    @property
    def token_size(self) -> Tensor:
        return (self.means.square().sum(dim=1).mean() + self.scatter.trace()).sqrt()


@dataclass(frozen=True)
class TokenClassifier:
    """The scores of K findings take the place of what image tokens hold in K directions."""

    verdict: Readability
    calibration: Calibration
    taken: Tensor  # [width, K]
    given: Tensor  # [K, width]

    def applied_to(self, values: Tensor) -> Tensor:
        """`values` [..., width] are tokens, or the weights that make them."""
        exact = values.cpu().double()
        return exact + exact @ self.taken @ self.given


def fit_token_classifier(
    rows: ImageRows, concepts: Sequence[tuple[str, str]], words: Tensor, state_size: float
) -> TokenClassifier | None:
    """`words` [C, width] are the concepts' word embeddings. None if no finding is read.

    `state_size` is the usual length of a word's state in the decoder's middle layer.
    """
    words = words - words.mean(dim=0)
    if (kept := _without_earlier_scores(rows, words)) is not None:
        rows = ImageRows(rows.means @ kept, kept @ rows.scatter @ kept, rows.stated)
    to_features = _whitening(rows)
    features, is_known = (rows.means - rows.means.mean(dim=0)) @ to_features, rows.stated != UNKNOWN
    is_stated = (rows.stated == STATED).double()
    targets = (is_stated - is_stated.sum(dim=0) / is_known.sum(dim=0).clamp(min=1)) * is_known
    operator = ridge_operator(features, _PENALTY)
    held_out, stated = left_out_scores(features, targets, operator), rows.stated.numpy()
    verdict = judge_left_out(held_out, stated)
    if not (read := np.flatnonzero(verdict.push).tolist()):
        return None
    weight = to_features @ (operator @ targets)
    # Rows of another organ say nothing of a finding, so they set neither its scale nor its threshold.
    scores = [own[known] for own, known in zip((rows.means @ weight).T, is_known.T, strict=True)]
    for finding in read:
        deviation = scores[finding].std()
        weight[:, finding] /= deviation
        scores[finding] /= deviation
    calibration = calibrate(concepts, held_out, stated, verdict.push.tolist(), [s.numpy() for s in scores])

    # The nearest directions to the words that are at right angles, so that no score disturbs another.
    left, _, right = torch.linalg.svd(words[read], full_matrices=False)
    units = left @ right
    size = _SIZE_IN_TOKENS * max(float(rows.token_size), state_size) / len(read) ** 0.5
    directions = dict(zip((concepts[c] for c in read), (size * units).tolist(), strict=True))
    least = calibration.threshold()
    findings = [
        replace(
            one,
            direction=[float(f"{value:.6g}") for value in directions[one.organ, one.concept]],
            stated_above=_threshold(one, least),
        )
        if one.scores
        else one
        for one in calibration.findings
    ]
    taken = size * (weight if kept is None else kept @ weight)[:, read] - units.T
    return TokenClassifier(verdict, Calibration(findings), taken, units)


def _without_earlier_scores(rows: ImageRows, words: Tensor) -> Tensor | None:
    """[width, width]: takes the words' directions out, if the projector has been fitted before.

    Its scores there have seen these rows' reports, and would give a left-out row away.
    """
    if 2 * len(words) > words.shape[1]:
        return None
    along_words = torch.linalg.pinv(words, rtol=1e-6) @ words
    share = (rows.means @ along_words).var(dim=0).sum() / rows.token_size**2
    return torch.eye(words.shape[1]) - along_words if share > _SHARE_OF_EARLIER_SCORES else None


def _threshold(finding: CalibratedFinding, least_probability: float) -> float:
    for_f1 = np.interp(least_probability, finding.probabilities, finding.scores)
    unstated = 1 - _MOST_STATED_PER_TRUE * finding.prevalence
    return float(max(for_f1, np.interp(unstated, ndtr(RANKS), finding.scores)))


def _whitening(rows: ImageRows) -> Tensor:
    """[width, width]: from a mean token to the classifier's features.

    What varies within one image is scaled down, since a decoder attends to some tokens more than to others.
    The mean of all images is taken out, since many projectors have no bias that could cancel it.
    """
    variances, axes = torch.linalg.eigh(rows.scatter)
    least = _LEAST_VARIANCE * (variances.mean() + rows.means.var(dim=0).mean()).clamp(min=1e-12)
    whitening = axes * (variances.relu() + least).rsqrt()
    whitened = rows.means @ whitening
    common = whitened.mean(dim=0)
    if common @ common < _NEGLIGIBLE_MEAN * whitened.var(dim=0).sum():
        return whitening
    return whitening - torch.outer(whitening @ common, common) / (common @ common)
