"""The settings of `dloss-hf train` that are neither `TrainingArguments` nor loss settings."""

# ruff: noqa: RUF009 (`_option` makes a field)
from dataclasses import dataclass, field
from typing import Any, Literal

from dloss_hf.files.errors import DlossError


def _option(default: Any, text: str) -> Any:
    return field(default=default, metadata={"help": text})


@dataclass(frozen=True)
class Columns:
    """Where a table keeps what. A column left out is looked for under its usual names."""

    _argument_group_name = "columns"

    id_column: str | None = _option(None, "default: id, uid, study id, ..., else the position of the row")
    text_column: str | None = _option(None, "the report; default: text, findings or report")
    image_column: str | None = _option(None, "paths of images or volumes; default: image or volume")
    mask_column: str | None = _option(None, "paths of organ masks, for volumes; default: mask")
    split_column: str | None = _option(None, "train, validation or test; default: split")
    study_column: str | None = _option(None, "scans with one value here share a report and a split")
    patient_column: str | None = _option(None, "rows that share a split; default: patient, subject id")


@dataclass(frozen=True)
class DataOptions:
    _argument_group_name = "data"

    data: list[str] | None = _option(None, "a table of scans and reports; repeat it to pool several")
    concepts: str | None = _option(None, "a bundled vocabulary (chest-xray, ...), a path or a Hub id")
    organ_rows: bool = _option(False, "split each report into one example per organ")
    undescribed_organs: Literal["skip", "empty"] = _option(
        "skip", "an organ that a report leaves out gets no row, or a row that teaches saying nothing"
    )
    prompt: str | None = _option(None, "the instruction; {name} quotes a column, {organ} the organ")
    validation_fraction: float = _option(0.0, "share of training studies or patients to hold out")
    max_report_tokens: int = _option(512, "longer reports are cut, and counted")
    label_table: str | None = _option(None, "your own labels: a column of 1, 0, -1 or blank per concept")
    label_id_column: str | None = _option(None, "the label table's column of ids")
    label_columns: list[str] | None = _option(None, "default: every column that names a concept")
    blank_labels: Literal["unsupported", "ignore"] = _option("unsupported", "what a blank label means")
    target_file: str | None = _option(None, "your own labels: diagnostic-loss-spec-v1 JSONL")
    overwrite: bool = _option(False, "replace the run that the output folder already holds")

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
    _argument_group_name = "model"

    model: str | None = _option(None, "a vision-language model: a Hub id or a folder")
    recipe: Literal["default", "paper", "cross-entropy"] = _option(
        "default", "the loss settings to start from; loss flags override them"
    )
    lora_r: int = _option(16, "LoRA's rank; 0 trains every weight")
    lora_alpha: int = _option(32, "LoRA's scale is alpha / rank")
    lora_dropout: float = _option(0.05, "dropout before LoRA")
    lora_targets: list[str] | None = _option(None, "decoder layers, such as q_proj; default: all linear ones")
    projector_modules: list[str] | None = _option(None, "modules to train whole; default: the projector")
    tile_images: bool = _option(False, "let the processor cut each image into tiles")
    max_image_size: int = _option(1024, "shrink images to this many pixels a side; 0 keeps them")
    trust_remote_code: bool = _option(False, "run the model repository's own code")

    def __post_init__(self) -> None:
        require(self.lora_r >= 0, "lora_r must be 0 or more.")
        require(self.lora_alpha > 0, "lora_alpha must be at least 1.")
        require(0 <= self.lora_dropout < 1, "lora_dropout must be from 0 to under 1.")
        require(self.max_image_size >= 0, "max_image_size must be 0 or more.")


@dataclass(frozen=True)
class FeatureOptions:
    _argument_group_name = "frozen features and a decoder, in place of --model"

    preset: str | None = _option(None, "a set-up of the paper: merlin, fvlm, hlip, btb3d, spectre or radfm")
    features: str | None = _option(None, "a feature store to read and add to; default: OUTPUT_DIR/features")
    skip_bad_scans: bool = _option(False, "train without the scans that have no features, and count them")
    decoder: str = _option("small", "a causal language model, or small for one trained from scratch")
    projector: Literal["linear", "mlp", "resampler", "aligned"] = _option(
        "linear", "from features to the decoder"
    )
    resampler_tokens: int = _option(32, "vectors that the resampler gives the decoder")
    standardize_features: bool = _option(True, "scale features by the training rows' mean and deviation")
    feature_dropout: float = _option(0.0, "dropout on the features")
    small_width: int = _option(128, "the small decoder's width")
    small_layers: int = _option(2, "the small decoder's layers")
    small_vocab_size: int = _option(4096, "the most tokens in the small decoder's tokenizer")
    reading_warmup_steps: int = _option(0, "first teach the decoder to name the aligned projector's findings")

    def __post_init__(self) -> None:
        require(self.reading_warmup_steps >= 0, "reading_warmup_steps must be 0 or more.")
        require(
            not self.reading_warmup_steps or self.projector == "aligned",
            "reading_warmup_steps teaches the aligned projector's scores. Add --projector aligned.",
        )


@dataclass(frozen=True)
class ValidationOptions:
    _argument_group_name = "validation"

    score_validation: bool = _option(False, "at each evaluation, write and score the validation reports")
    score_validation_limit: int | None = _option(None, "only for the first N validation scans")
    early_stopping_patience: int | None = _option(None, "stop after N evaluations without a better one")

    def __post_init__(self) -> None:
        for name in ("score_validation_limit", "early_stopping_patience"):
            require(getattr(self, name) is None or getattr(self, name) > 0, f"{name} must be at least 1.")


def require(condition: object, message: str) -> None:
    if not condition:
        raise DlossError(message)
