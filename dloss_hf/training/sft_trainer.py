"""TRL's trainer with Diagnostic Loss. It has a module to itself, so that only its users import TRL."""

from typing import Any

from dloss_hf.files.errors import import_extra
from dloss_hf.training.trainers import DiagnosticTrainerMixin

try:
    from trl import SFTTrainer
except ImportError:

    class SFTTrainer:  # type: ignore[no-redef]
        """Lets the name below exist without TRL, until someone builds a trainer of it."""

        def __new__(cls, *args: Any, **kwargs: Any) -> Any:
            import_extra("trl.trainer.sft_trainer", "trl")


class DiagnosticSFTTrainer(DiagnosticTrainerMixin, SFTTrainer):
    """`SFTTrainer` with Diagnostic Loss. It takes its arguments, plus `concepts` and `diagnostic_config`.

    ```python
    trainer = DiagnosticSFTTrainer(model, SFTConfig("run"), train_dataset=data, concepts="chest-xray")
    ```
    """
