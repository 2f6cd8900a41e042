"""The settings that a saved report model is rebuilt from."""

from typing import Any

from transformers import CONFIG_MAPPING, AutoConfig, PretrainedConfig

from dloss_hf.files.errors import DlossError, did_you_mean

FORMAT_VERSION = 1
PROJECTORS = ("linear", "mlp", "resampler", "aligned")
ALIGNED_TOKENS = 4


class ReportConfig(PretrainedConfig):
    """`text_config` is the decoder's own config.

    `base_decoder` names the folder or Hub id of frozen decoder weights, which are not saved again. It is
    None where the whole decoder is trained. `base_sample` is a few of those weights, to know them again.
    `lora` holds the arguments of PEFT's `LoraConfig`.
    `statistics_rows` is 0 for no standardisation, 1 for one mean and deviation a channel, or else the
    fixed number of feature vectors, each with its own.
    `aligned_findings` counts the aligned projector's scores. At 0 that projector is one linear layer.
    `left_out_reading` is what it reads in rows left out of its fit: a `reading`, and each finding's `push`.
    """

    model_type = "dloss_report"
    keys_to_ignore_at_inference = ["past_key_values"]  # noqa: RUF012

    def __init__(
        self,
        text_config: Any = None,
        feature_size: int = 1,
        projector: str = "linear",
        resampler_tokens: int = 32,
        statistics_rows: int = 0,
        feature_dropout: float = 0.0,
        base_decoder: str | None = None,
        base_sample: list[float] | None = None,
        lora: dict[str, Any] | None = None,
        format_version: int = FORMAT_VERSION,
        aligned_findings: int = 0,
        left_out_reading: dict[str, Any] | None = None,
        **kwargs: Any,
    ) -> None:
        if format_version > FORMAT_VERSION:
            raise DlossError(
                f"The model has format version {format_version}, and this release reads up to "
                f"{FORMAT_VERSION}. Upgrade dloss-hf."
            )
        if projector not in PROJECTORS:
            raise DlossError(f"There is no projector {projector!r}.{did_you_mean(projector, PROJECTORS)}")
        if not 0 <= feature_dropout < 1:
            raise DlossError(f"feature_dropout must be at least 0 and under 1, not {feature_dropout}.")
        if resampler_tokens < 1:
            raise DlossError(f"resampler_tokens must be at least 1, not {resampler_tokens}.")
        if not isinstance(text_config, PretrainedConfig):
            text_config = _decoder_config(text_config or {"model_type": "llama"})
        self.text_config = text_config
        self.feature_size = feature_size
        self.projector = projector
        self.resampler_tokens = resampler_tokens
        self.aligned_findings = aligned_findings
        self.left_out_reading = left_out_reading
        self.statistics_rows = statistics_rows
        self.feature_dropout = feature_dropout
        self.base_decoder = base_decoder
        self.base_sample = base_sample
        self.lora = lora
        self.format_version = format_version
        super().__init__(**kwargs)

    def placeholders_for(self, feature_vectors: int) -> int:
        """How many positions of the prompt a set of that many vectors fills."""
        fixed = {"resampler": self.resampler_tokens, "aligned": ALIGNED_TOKENS}
        return fixed.get(self.projector, feature_vectors)

    def context_length(self) -> int | None:
        return getattr(self.text_config, "max_position_embeddings", None)

    def to_diff_dict(self) -> dict[str, Any]:
        # The decoder's config is written in full, so that a later change of its defaults changes no model.
        return {
            **super().to_diff_dict(),
            "format_version": self.format_version,
            "text_config": self._decoder(),
        }

    def _decoder(self) -> dict[str, Any]:
        return {name: value for name, value in self.text_config.to_dict().items() if not name.startswith("_")}


def _decoder_config(stored: dict[str, Any]) -> PretrainedConfig:
    if stored.get("model_type") in CONFIG_MAPPING:
        return AutoConfig.for_model(**stored)
    # A decoder with code of its own. Its real config replaces this one when it loads.
    return PretrainedConfig.from_dict(stored)
