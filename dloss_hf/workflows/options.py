"""The settings of `dloss-hf train` that are neither `TrainingArguments` nor loss settings."""

# ruff: noqa: RUF009 (`option` makes a field)
import re
from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Any, Literal

from dloss_hf.data.columns import Columns as Columns
from dloss_hf.data.columns import option
from dloss_hf.files.errors import DlossError, require


@dataclass(frozen=True)
class DataOptions:
    data: list[str] | None = option(None, "a table, a data set's folder or a Hub id; repeat it to pool")
    concepts: str | None = option(None, "a bundled vocabulary (chest-xray, ...), a path or a Hub id")
    organ_rows: bool = option(False, "split each report into one example per organ")
    undescribed_organs: Literal["auto", "skip", "empty"] = option(
        "auto", "an organ that a report leaves out gets no row, or an empty one; auto: if seldom normal"
    )
    prompt: str | None = option(None, "the instruction; {name} quotes a column, {organ} the organ")
    validation_fraction: float = option(0.0, "share of training studies or patients to hold out")
    max_report_tokens: int = option(512, "longer reports are cut, and counted")
    label_table: str | None = option(None, "your own labels: a column of 1, 0, -1 or blank per concept")
    shipped_labels: bool = option(True, "use the labels that come with a public data set")
    label_id_column: str | None = option(None, "the label table's column of ids")
    label_columns: list[str] | None = option(None, "default: every column that names a concept")
    blank_labels: Literal["unsupported", "ignore"] = option("unsupported", "what a blank label means")
    target_file: str | None = option(None, "your own labels: diagnostic-loss-spec-v1 JSONL")
    skip_bad_scans: bool = option(False, "go on without the scans that cannot be read, and count them")
    overwrite: bool = option(False, "replace the output folder's run, once this one has finished")

    def __post_init__(self) -> None:
        require(0 <= self.validation_fraction < 1, "validation_fraction must be from 0 to under 1.")
        require(self.max_report_tokens > 0, "max_report_tokens must be at least 1.")
        require(not (self.label_table and self.target_file), "Give label_table or target_file, not both.")
        require(
            self.label_table or not (self.label_columns or self.label_id_column),
            "label_columns and label_id_column need label_table, which may be the same file as data.",
        )


@dataclass(frozen=True)
class ModelOptions:
    model: str | None = option(None, "a vision-language model: a Hub id or a folder")
    recipe: Literal["default", "paper", "cross-entropy"] = option(
        "default", "the loss settings to start from; loss flags override them"
    )
    lora_r: int = option(16, "LoRA's rank; 0 trains every weight")
    lora_alpha: int = option(32, "LoRA's scale is alpha / rank")
    lora_dropout: float = option(0.05, "dropout before LoRA")
    lora_targets: list[str] | None = option(None, "such as q_proj, vision.q_proj or vision; default: decoder")
    load_in_4bit: bool = option(False, "QLoRA: hold the frozen decoder in 4 bits (the qlora extra)")
    projector_modules: list[str] | None = option(None, "modules to train whole; default: the projector")
    fit_projector: bool | None = option(None, "write a classifier into it; default: up to 20,000 rows")
    tile_images: bool = option(False, "let the processor cut each image into tiles")
    max_image_size: int = option(1024, "shrink images to this many pixels a side; 0 keeps them")
    image_size: int | None = option(None, "the pixels a side that the tower sees, if it takes several sizes")
    image_cache: str | None = option(None, "a folder for the frozen tower's outputs, which runs may share")
    image_cache_gb: float = option(50.0, "the size at which that folder stops growing")
    trust_remote_code: bool = option(False, "run the model repository's own code")

    def __post_init__(self) -> None:
        require(self.lora_r >= 0, "lora_r must be 0 or more.")
        require(self.lora_alpha > 0, "lora_alpha must be at least 1.")
        require(0 <= self.lora_dropout < 1, "lora_dropout must be from 0 to under 1.")
        require(self.max_image_size >= 0, "max_image_size must be 0 or more.")
        require(self.image_size is None or self.image_size > 0, "image_size must be at least 1.")
        require(self.image_cache_gb > 0, "image_cache_gb must be above 0.")
        require(
            not (self.fit_projector and self.adapts_tower),
            "fit_projector holds the vision tower still, and lora_targets asks to train it. Leave one out.",
        )

    @property
    def adapts_tower(self) -> bool:
        return any(target.partition(".")[0] == "vision" for target in self.lora_targets or ())


@dataclass(frozen=True)
class FeatureOptions:
    preset: str | None = option(None, "a set-up of the paper: merlin, fvlm, hlip, btb3d, spectre or radfm")
    features: str | None = option(None, "a feature store to read and add to; default: OUTPUT_DIR/features")
    decoder: str = option("small", "a causal language model, or small for one trained from scratch")
    projector: Literal["linear", "mlp", "resampler", "aligned"] = option(
        "linear", "from features to the decoder"
    )
    resampler_tokens: int = option(32, "vectors that the resampler gives the decoder")
    standardize_features: bool = option(True, "scale features by the training rows' mean and deviation")
    feature_dropout: float = option(0.0, "dropout on the features")
    small_width: int = option(128, "the small decoder's width")
    small_layers: int = option(2, "the small decoder's layers")
    small_vocab_size: int = option(4096, "the most tokens in the small decoder's tokenizer")
    reading_warmup_steps: int = option(0, "steps that first teach the decoder to name the findings")

    def __post_init__(self) -> None:
        require(self.reading_warmup_steps >= 0, "reading_warmup_steps must be 0 or more.")
        require(
            not self.reading_warmup_steps or self.projector == "aligned",
            "reading_warmup_steps teaches the aligned projector's scores. Add --projector aligned.",
        )


@dataclass(frozen=True)
class ValidationOptions:
    score_validation: bool = option(False, "at each evaluation, write and score the validation reports")
    score_validation_limit: int | None = option(None, "only for the first N validation scans")
    early_stopping_patience: int | None = option(None, "stop after N evaluations without a better one")

    def __post_init__(self) -> None:
        for name in ("score_validation_limit", "early_stopping_patience"):
            require(getattr(self, name) is None or getattr(self, name) > 0, f"{name} must be at least 1.")


def given_for(group: Any, values: Mapping[str, Any]) -> dict[str, Any]:
    """Those of `values` that are fields of the dataclass `group`, and not None."""
    return {item.name: values[item.name] for item in fields(group) if values.get(item.name) is not None}


def refuse_unused(group: Any, given: Mapping[str, Any], names: str, reason: str) -> None:
    """Refuses a field of `group` that is given, matches the pattern `names`, and is not at its default."""
    for name, value in given_for(group, given).items():
        if re.fullmatch(names, name) and value != getattr(group, name):
            raise DlossError(f"{name} has no effect {reason}. Leave it out.")
