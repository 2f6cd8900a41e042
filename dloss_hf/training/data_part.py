"""Wrapping the user's collator, and getting it the columns and the tokenizer that it needs."""

from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from transformers import AutoProcessor, AutoTokenizer

from dloss_hf.files.errors import DlossError
from dloss_hf.heads.output_layer import forward_arguments, pretrained_models
from dloss_hf.targets.collator import DiagnosticDataCollator
from dloss_hf.targets.row_columns import ROW_COLUMNS
from dloss_hf.targets.token_text import find_tokenizer
from dloss_hf.training.base import TrainerPart
from dloss_hf.training.survey import Survey, describe_terms, sample_rows

_ADD_TOKENIZER = "Add processing_class=processor (or your tokenizer) to the trainer's arguments."


@dataclass(frozen=True)
class _PruningCollator:
    collator: Callable[[Any], Any]
    kept: Collection[str]

    def prune(self, row: Any) -> Any:
        if not isinstance(row, Mapping) or not _is_tokenised(row):
            return row
        return {name: value for name, value in row.items() if name in self.kept}

    def __call__(self, rows: Sequence[Any]) -> Any:
        return self.collator([self.prune(row) for row in rows])


class DataPart(TrainerPart):
    data_collator: Any
    _processing: Any = None
    _processing_source = ""  # where it was found, if it was not given
    _wrapped_for: Any = None

    def _wrap_collator(self) -> DiagnosticDataCollator:
        """Also catches a collator or a config that the user has set since."""
        config = self.diagnostic_config
        config.validate()
        collator = self.data_collator
        if not isinstance(collator, DiagnosticDataCollator) or self._wrapped_for != (
            collator,
            config.to_dict(),
            self.concepts,
        ):
            if self._processing is None:
                self._processing, self._processing_source = self._find_processing()
            collator = DiagnosticDataCollator(collator, self._processing, self.concepts, config)
            collator._passes_unlabelled = True
            taken = forward_arguments(self.model)
            collator._shown = tuple(
                name
                for name in ("sample_weight", "abnormal")
                if name in taken or not self.args.remove_unused_columns
            )
            self.data_collator, self._wrapped_for = collator, (collator, config.to_dict(), self.concepts)
        return collator

    def _find_processing(self) -> tuple[Any, str]:
        if find_tokenizer(self.processing_class) is not None:
            return self.processing_class, ""
        holder = getattr(self.data_collator, "__self__", self.data_collator)
        held = {**getattr(holder, "keywords", {})}  # A functools.partial keeps its arguments there.
        for name in ("processing_class", "processor", "tokenizer"):
            candidate = held.get(name, getattr(holder, name, None))
            if find_tokenizer(candidate) is not None:
                return candidate, "the collator"
        for name in dict.fromkeys(model.name_or_path for model in pretrained_models(self.model)):
            for loader in (AutoProcessor, AutoTokenizer) if name else ():
                with suppress(OSError, ValueError, ImportError, TypeError):
                    candidate = loader.from_pretrained(name)
                    # A folder without tokenizer files loads as a tokenizer of special tokens alone.
                    if (found := find_tokenizer(candidate)) and len(found) > 2 * len(found.all_special_ids):
                        return candidate, name
        raise DlossError(f"Diagnostic Loss needs the tokenizer, and none was found. {_ADD_TOKENIZER}")

    def _survey(self) -> bool:
        """Whether the training data could be sampled."""
        collator = self._wrap_collator()
        if self._processing_source:
            self._say(
                f"No tokenizer was given as processing_class, so that of {self._processing_source} is used."
            )
        rows = None if self.train_dataset is None else sample_rows(self.train_dataset)
        if rows is None:
            self._say("The data cannot be sampled before training. Watch dloss_coverage in the log.")
            self._say(*describe_terms(self.diagnostic_config, None))
            return False
        pruning = self._get_collator_with_removed_columns(collator)
        prune = pruning.prune if isinstance(pruning, _PruningCollator) else lambda row: row
        survey = Survey(collator, rows, self.args.per_device_train_batch_size, prune)
        if self._processing_source and not survey.fits_tokenizer():
            raise DlossError(
                f"The tokenizer of {self._processing_source} did not make these labels. {_ADD_TOKENIZER}"
            )
        survey.check()
        if self.diagnostic_config.needs_targets:
            self._say(*survey.lines())
        return True

    def _get_dataloader(self, *args: Any, **kwargs: Any) -> Any:
        self._wrap_collator()
        return super()._get_dataloader(*args, **kwargs)

    def _set_signature_columns_if_needed(self) -> None:
        super()._set_signature_columns_if_needed()
        kept = [*self._signature_columns, *ROW_COLUMNS]  # type: ignore[has-type]
        self._signature_columns = list(dict.fromkeys(kept))

    def _remove_unused_columns(self, dataset: Any, *args: Any, **kwargs: Any) -> Any:
        if not _is_tokenised(dataset.column_names):
            return dataset
        return super()._remove_unused_columns(dataset, *args, **kwargs)

    def _get_collator_with_removed_columns(self, data_collator: Any, description: str | None = None) -> Any:
        if not self.args.remove_unused_columns:
            return data_collator
        self._set_signature_columns_if_needed()
        return _PruningCollator(data_collator, frozenset(self._signature_columns))


def _is_tokenised(columns: Collection[str]) -> bool:
    """Rows that are not can only be meant for a collator that reads their text, so they keep every column."""
    return any(name in columns for name in ("input_ids", "labels", "label_ids"))
