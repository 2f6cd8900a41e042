"""What the parts of the trainer share."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

from dloss_hf.concepts.vocabulary import ConceptVocabulary
from dloss_hf.loss.config import DiagnosticLossConfig

if TYPE_CHECKING:
    from transformers import Trainer as _Trainer
else:
    _Trainer = object


class TrainerPart(_Trainer):
    """Stands before a `Trainer` among a class's bases, and overrides one group of its methods."""

    concepts: ConceptVocabulary
    diagnostic_config: DiagnosticLossConfig

    def _checkpoint_folder(self, trial: Any) -> Path:
        """Where Trainer is about to save this step."""
        return Path(self._get_output_dir(trial)) / f"checkpoint-{self.state.global_step}"

    def _say(self, *lines: str) -> None:
        if self.is_world_process_zero():
            print("\n".join(f"[DLoss] {line}" for line in lines), flush=True)
