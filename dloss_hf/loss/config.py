"""The settings of the loss."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from numbers import Real
from pathlib import Path
from typing import Any

from dloss_hf.files.errors import DlossError, did_you_mean
from dloss_hf.files.hub import fetch_file
from dloss_hf.files.versioned import read_versioned, write_versioned

CONFIG_FILE = "dloss_config.json"
MASS_EPSILON = 1e-6
_KIND, _VERSION = "loss-config", 1
_LAMBDAS = ("lambda_pos", "lambda_neg", "lambda_clause", "lambda_grounding")


def _setting(default: Any, description: str, *choices: str) -> Any:
    return field(default=default, metadata={"help": description, **({"choices": choices} if choices else {})})


@dataclass
class DiagnosticLossConfig:
    """What is added to cross-entropy. `paper()` gives the loss as published.

    The training loss is `CE + lambda_pos * pos + lambda_neg * neg + lambda_clause * clause +
    lambda_grounding * grounding`, and each of these terms is logged before its lambda.

    ```python
    trainer = DiagnosticTrainer(..., diagnostic_config=DiagnosticLossConfig(lambda_clause=2))
    ```
    """

    lambda_pos: float = _setting(0.001, "Weight of the term that makes stated findings likely somewhere.")
    lambda_neg: float = _setting(0.00025, "Weight of the term that makes other findings likely nowhere.")
    tau: float = _setting(8.0, "Sharpness of the log-sum-exp pooling.")
    lambda_clause: float = _setting(4.0, "Weight of each token from a sentence's start to its finding.")
    lambda_grounding: float = _setting(5.0, "Weight, in tokens, of naming each finding from the image alone.")
    clause_weighting: str = _setting(
        "evidence",
        "'evidence' pushes only findings that the model is seen to read; 'flat' pushes all from step 1.",
        "evidence",
        "flat",
    )
    response_template: str | None = _setting(
        None, "The text that ends the prompt, where the prompt is in the labels and no chat template applies."
    )
    abnormal_weight: float = _setting(1.0, "How many times a report with a finding counts in cross-entropy.")
    pos_pooling: str = _setting("noisy_or", "Pooling of a supported concept.", "noisy_or", "max", "mean")
    neg_pooling: str = _setting("logsumexp", "Pooling of an unsupported concept.", "logsumexp", "mean")
    token_sets: str = _setting(
        "distinctive", "A concept's ids: the piece that tells it apart, or all pieces.", "distinctive", "all"
    )
    target_rules: str = _setting(
        "reference",
        "'reference' never penalises the reference's own words; 'paper' penalises every unstated concept.",
        "reference",
        "paper",
    )
    mass_floor: float = _setting(0.0, "Lower clamp on a concept's mass. There is no gradient below it.")
    head: str = _setting(
        "auto",
        "'fused' never builds the logits; 'auto' uses it wherever it is exact.",
        "auto",
        "fused",
        "dense",
    )

    def __post_init__(self) -> None:
        self.validate()

    def __setattr__(self, name: str, value: Any) -> None:
        if not name.startswith("_"):
            self._check_name(name)
        super().__setattr__(name, value)

    def validate(self) -> None:
        for setting in fields(DiagnosticLossConfig):  # A subclass checks the fields that it adds.
            name, value = setting.name, getattr(self, setting.name)
            choices = setting.metadata.get("choices")
            if choices and value not in choices:
                raise DlossError(f"{name} must be one of {', '.join(choices)}, not {value!r}.")
            if setting.type is float:
                if isinstance(value, bool) or not isinstance(value, Real) or not 0 <= float(value) < math.inf:
                    raise DlossError(f"{name} must be a finite number, 0 or more, not {value!r}.")
                setattr(self, name, float(value))
        for name in ("tau", "abnormal_weight"):
            if getattr(self, name) == 0:
                raise DlossError(f"{name} must be above 0.")
        if self.mass_floor >= 0.5:
            raise DlossError(f"mass_floor must be below 0.5, not {self.mass_floor}.")
        template = self.response_template
        if template is not None and (not isinstance(template, str) or not template.strip()):
            raise DlossError("response_template must be the text that ends the prompt, or None.")

    @classmethod
    def paper(
        cls, lambda_pos: float = 0.001, lambda_neg: float = 0.00025, tau: float = 8.0, **overrides: Any
    ) -> "DiagnosticLossConfig":
        """The loss as published. `overrides` changes any other setting, as the paper's ablations do."""
        published = {
            "lambda_pos": lambda_pos,
            "lambda_neg": lambda_neg,
            "tau": tau,
            "lambda_clause": 0.0,
            "lambda_grounding": 0.0,
            "abnormal_weight": 1.0,
            "pos_pooling": "noisy_or",
            "neg_pooling": "logsumexp",
            "token_sets": "all",
            "target_rules": "paper",
            "mass_floor": MASS_EPSILON,
        }
        return cls.from_dict({**published, **overrides})

    @classmethod
    def cross_entropy_only(cls, **overrides: Any) -> "DiagnosticLossConfig":
        """Every lambda at 0: the baseline to compare against."""
        return cls.from_dict({**dict.fromkeys(_LAMBDAS, 0.0), "abnormal_weight": 1.0, **overrides})

    @property
    def needs_targets(self) -> bool:
        return self.abnormal_weight != 1 or any(getattr(self, name) for name in _LAMBDAS)

    @property
    def clause_waits(self) -> bool:
        return self.clause_weighting == "evidence" and bool(self.lambda_clause and self.lambda_grounding)

    def to_dict(self) -> dict[str, Any]:
        return {setting.name: getattr(self, setting.name) for setting in fields(self)}

    @classmethod
    def from_dict(cls, settings: Mapping[str, Any]) -> "DiagnosticLossConfig":
        for name in settings:
            cls._check_name(name)
        return cls(**settings)

    def save_pretrained(self, folder: str | Path) -> None:
        write_versioned(Path(folder) / CONFIG_FILE, _KIND, _VERSION, self.to_dict())

    @classmethod
    def from_pretrained(cls, source: str | Path) -> "DiagnosticLossConfig":
        """Read the settings from a file, a checkpoint folder or a Hub id."""
        return cls.from_dict(read_versioned(fetch_file(source, CONFIG_FILE), _KIND, _VERSION))

    @classmethod
    def _check_name(cls, name: str) -> None:
        known = [setting.name for setting in fields(cls)]
        if name not in known:
            raise DlossError(f"{name!r} is no loss setting.{did_you_mean(str(name), known)}")
