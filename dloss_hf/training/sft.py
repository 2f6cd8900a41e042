"""TRL's trainer with Diagnostic Loss. It has a module to itself, so that only its users import TRL."""

from typing import Any

from dloss_hf.files.errors import import_extra
from dloss_hf.training.trainers import DiagnosticTrainerMixin

_SFTTrainer: Any = import_extra("trl", "trl").SFTTrainer


class DiagnosticSFTTrainer(DiagnosticTrainerMixin, _SFTTrainer):
    """`SFTTrainer` with Diagnostic Loss. It takes its arguments, plus `concepts` and `diagnostic_config`."""
