"""From an encoder's vectors to vectors that the decoder reads as tokens."""

import math

import torch
from torch import nn

from dloss_hf.files.errors import DlossError
from dloss_hf.models.report.config import ALIGNED_TOKENS, ReportConfig

_RESAMPLER_WIDTH = 256
_RESAMPLER_HEADS = 4
_RESAMPLER_LAYERS = 2


class Projector(nn.Module):
    """Standardises features, drops some in training, and maps them to the decoder's width."""

    def __init__(self, config: ReportConfig, width: int, embedding_scale: float) -> None:
        super().__init__()
        self.mean: torch.Tensor
        self.deviation: torch.Tensor
        rows = max(config.statistics_rows, 1)
        self.register_buffer("mean", torch.zeros(rows, config.feature_size))
        self.register_buffer("deviation", torch.ones(rows, config.feature_size))
        self.dropout = nn.Dropout(config.feature_dropout)
        self.resampler: Resampler | None = None
        self.hidden: nn.Module = nn.Identity()
        inner = config.feature_size
        if config.projector == "mlp":
            self.hidden, inner = nn.Sequential(nn.Linear(inner, width), nn.GELU()), width
        elif config.aligned_findings:
            classifier = nn.Linear(inner, config.aligned_findings).requires_grad_(False)
            self.hidden, inner = nn.Sequential(classifier, nn.ReLU()), config.aligned_findings
        elif config.projector == "resampler":
            self.resampler, inner = Resampler(inner, config.resampler_tokens), _RESAMPLER_WIDTH
        self.output = nn.Linear(inner, width)
        # Projected features start out as large as the word embeddings beside them.
        nn.init.normal_(self.output.weight, std=embedding_scale / math.sqrt(inner))
        nn.init.zeros_(self.output.bias)
        self.is_aligned = config.projector == "aligned"
        self.output.weight.requires_grad_(not self.is_aligned)  # Training would overfit what was fitted.

    def forward(self, features: torch.Tensor, feature_mask: torch.Tensor) -> torch.Tensor:
        """`features` [B, N, F] and bool `feature_mask` [B, N] give one row a placeholder, [P, width]."""
        if self.is_aligned:
            scores = self.finding_scores(features, feature_mask)
            return self.output(scores).repeat_interleave(ALIGNED_TOKENS, dim=0)
        features = self._prepared(features, feature_mask)
        if self.resampler is None:
            return self.output(self.hidden(features[feature_mask]))
        return self.output(self.resampler(features, feature_mask)).flatten(0, 1)

    def finding_scores(self, features: torch.Tensor, feature_mask: torch.Tensor) -> torch.Tensor:
        """The aligned projector's, [B, findings], from `features` [B, N, F] and `feature_mask` [B, N]."""
        total = self._prepared(features, feature_mask).sum(dim=1)
        return self.hidden(total / feature_mask.sum(dim=1, keepdim=True))

    def _prepared(self, features: torch.Tensor, feature_mask: torch.Tensor) -> torch.Tensor:
        self._check_shape(features)
        features = (features.to(self.mean.dtype) - self.mean) / self.deviation
        return self.dropout(features.masked_fill(~feature_mask[..., None], 0).to(self.output.weight.dtype))

    def _check_shape(self, features: torch.Tensor) -> None:
        rows, size = self.mean.shape
        if features.ndim != 3 or features.shape[2] != size or rows not in (1, features.shape[1]):
            raise DlossError(
                f"The model reads features of shape [batch, {rows if rows > 1 else 'vectors'}, {size}], but "
                f"these are {list(features.shape)}. Use the encoder and pooling that it was trained with."
            )


class Resampler(nn.Module):
    """Learned queries that read a set of any length, at a cost linear in that length."""

    def __init__(self, feature_size: int, tokens: int) -> None:
        super().__init__()
        self.input = nn.Sequential(nn.Linear(feature_size, _RESAMPLER_WIDTH), nn.LayerNorm(_RESAMPLER_WIDTH))
        self.queries = nn.Parameter(torch.randn(tokens, _RESAMPLER_WIDTH) * 0.1)
        self.layers = nn.ModuleList(
            nn.TransformerDecoderLayer(
                _RESAMPLER_WIDTH,
                _RESAMPLER_HEADS,
                dim_feedforward=2 * _RESAMPLER_WIDTH,
                dropout=0.0,
                activation="gelu",
                batch_first=True,
                norm_first=True,
            )
            for _ in range(_RESAMPLER_LAYERS)
        )
        self.norm = nn.LayerNorm(_RESAMPLER_WIDTH)

    def forward(self, features: torch.Tensor, feature_mask: torch.Tensor) -> torch.Tensor:
        """[B, N, F] and bool [B, N] to [B, tokens, width]."""
        memory = self.input(features)
        # Attention ignores order, and convolutional features do not say where they were taken.
        memory = memory + _sinusoids(features.shape[1], features.device).to(memory.dtype)
        queries = self.queries.expand(len(features), -1, -1)
        for layer in self.layers:
            queries = layer(queries, memory, memory_key_padding_mask=~feature_mask)
        return self.norm(queries)


def _sinusoids(length: int, device: torch.device) -> torch.Tensor:
    frequencies = torch.logspace(0, -4, _RESAMPLER_WIDTH // 2, device=device)
    angles = torch.arange(length, device=device)[:, None] * frequencies
    return torch.cat([angles.sin(), angles.cos()], dim=1)
