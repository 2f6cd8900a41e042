"""The mixin that gives any Trainer Diagnostic Loss, and the two that need only Transformers."""

from pathlib import Path
from typing import Any

from transformers import Seq2SeqTrainer, Trainer

from dloss_hf.concepts.vocabulary import BUNDLED, ConceptVocabulary, as_vocabulary
from dloss_hf.files.errors import DlossError
from dloss_hf.loss.config import DiagnosticLossConfig
from dloss_hf.targets.collator import DiagnosticDataCollator
from dloss_hf.training.hub_part import HubPart
from dloss_hf.training.setups import check_parallelism, check_transformers
from dloss_hf.training.trl_part import TrlPart


class DiagnosticTrainerMixin(TrlPart, HubPart):
    """Adds Diagnostic Loss to your own subclass: `class Mine(DiagnosticTrainerMixin, MyTrainer)`.

    It takes that trainer's arguments, and two more keywords:

    - `concepts`: a bundled vocabulary's name, a path, a Hub id or a `ConceptVocabulary`.
    - `diagnostic_config`: a `DiagnosticLossConfig`, if the defaults will not do.
    """

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        order = cls.__mro__
        if Trainer in order and order.index(Trainer) < order.index(DiagnosticTrainerMixin):
            raise DlossError(
                f"DiagnosticTrainerMixin must come before the Trainer in {cls.__name__}'s bases."
            )

    def __init__(
        self,
        *args: Any,
        concepts: str | Path | ConceptVocabulary | None = None,
        diagnostic_config: DiagnosticLossConfig | None = None,
        **kwargs: Any,
    ) -> None:
        check_transformers()
        if (tokenizer := kwargs.pop("tokenizer", None)) is not None:
            if kwargs.get("processing_class") not in (None, tokenizer):
                raise DlossError("tokenizer is the older name of processing_class. Pass only one of them.")
            kwargs["processing_class"] = tokenizer
        for given in (*args, kwargs.get("data_collator")):
            if isinstance(given, DiagnosticDataCollator):
                concepts = concepts or given.token_map.vocabulary
                diagnostic_config = diagnostic_config or given.config
        if concepts is None:
            raise DlossError(
                f"Say which findings to teach: add concepts=, with one of {', '.join(BUNDLED)} or a file."
            )
        if not isinstance(diagnostic_config, DiagnosticLossConfig | None):
            raise DlossError(
                f"diagnostic_config must be a DiagnosticLossConfig, not a {type(diagnostic_config).__name__}."
            )
        self.concepts = as_vocabulary(concepts)
        self.diagnostic_config = diagnostic_config or DiagnosticLossConfig()
        self._is_config_given = diagnostic_config is not None
        self._start_logging(is_surveyed=False)
        super().__init__(*args, **kwargs)
        check_parallelism(self)
        self._wrap_collator()

    def train(
        self, resume_from_checkpoint: str | Path | bool | None = None, *args: Any, **kwargs: Any
    ) -> Any:
        self._check_saving()
        checkpoint = self._checkpoint_to_resume(resume_from_checkpoint)
        self._start_logging(is_surveyed=self._survey())
        self._head = None  # Adapters may have been added since the model was last probed.
        self._start_reading(checkpoint)
        result = super().train(checkpoint, *args, **kwargs)
        self._warn_if_clause_never_started()
        return result


class DiagnosticTrainer(DiagnosticTrainerMixin, Trainer):
    """`Trainer` with Diagnostic Loss. It takes the same arguments, plus `concepts` and `diagnostic_config`.

    ```python
    trainer = DiagnosticTrainer(model=model, args=args, train_dataset=data, data_collator=collate,
                                processing_class=processor, concepts="chest-xray")
    ```
    """


class DiagnosticSeq2SeqTrainer(DiagnosticTrainerMixin, Seq2SeqTrainer):
    """`Seq2SeqTrainer` with Diagnostic Loss. `eval_loss` is the total, with or without generation."""
