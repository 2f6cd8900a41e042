"""Reading a collated batch as examples, answers, and what each answer teaches."""

import hashlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any

import numpy as np
import torch

from dloss_hf.concepts.vocabulary import ConceptVocabulary
from dloss_hf.files.errors import DlossError
from dloss_hf.loss.config import DiagnosticLossConfig
from dloss_hf.loss.target_batch import IGNORE_INDEX
from dloss_hf.targets.answers import Answer, AnswerFinder
from dloss_hf.targets.batch_images import image_digests, image_entries
from dloss_hf.targets.report_targets import ReportTargets, report_targets, whole_sentences
from dloss_hf.targets.row_columns import RowColumns, read_row_columns
from dloss_hf.targets.token_text import TokenText, require_tokenizer
from dloss_hf.targets.unmarked_prompts import holds_prompt

_ALIGNED_SHARE = 0.9
# Two patients never share so long a report with a finding, but two views or crops of one study do.
_WORDS_OF_ONE_STUDY = 30


@dataclass(frozen=True)
class BatchReport:
    """One unit of the loss. `answer` is None for an example that has none, as after truncation."""

    row: int
    answer: Answer | None
    targets: ReportTargets
    sample_weight: float = 1.0
    is_tagged: bool = True  # its findings come from the tagger, and not from label columns
    has_prompt: bool = False  # its labels hold an unmarked prompt too, so its text gives no target
    study_keys: tuple[int, int] = (0, 0)  # see `TargetBatch`


class BatchReader:
    def __init__(self, processing: Any, vocabulary: ConceptVocabulary, config: DiagnosticLossConfig) -> None:
        self._vocabulary = vocabulary
        self._rules = config.target_rules
        self._is_measured = bool(config.lambda_grounding)
        self._finder = AnswerFinder(
            processing, TokenText(require_tokenizer(processing)), config.response_template
        )

    def read(self, batch: Mapping[str, Any], labels: np.ndarray, rows: Sequence[Any]) -> list[BatchReport]:
        """`labels` is [B, T], and `rows` are the data set's rows that `batch` was made of."""
        labelled = labels != IGNORE_INDEX
        inputs = _same_shape(batch.get("input_ids"), labels)
        # An encoder-decoder's input ids and attention mask describe another text than its labels.
        is_aligned = (
            inputs is not None and (inputs == labels)[labelled].sum() >= _ALIGNED_SHARE * labelled.sum()
        )
        ids = np.where(labelled, labels, inputs if inputs is not None and is_aligned else IGNORE_INDEX)
        attended = _same_shape(batch.get("attention_mask"), labels) if is_aligned else None
        is_image = np.isin(ids, self._finder.image_ids) | ((ids < 0) & (ids != IGNORE_INDEX))
        has_unmarked_image = bool(image_entries(batch)) and not is_image.any()

        # TRL pads a packed row with what looks like one more example, of one token repeated.
        examples = [
            (row, span)
            for row, span in _examples(batch, labels, attended)
            if not span.start or labelled[row, span].any() or np.diff(ids[row, span]).any() or not is_aligned
        ]
        placeholders = [int(is_image[example].sum()) for example in examples]
        digests = image_digests(batch if self._is_measured else {}, placeholders)
        reports = []
        for (row, span), columns, digest in zip(
            examples, self._columns(rows, examples, len(labels)), digests, strict=True
        ):
            images = None if has_unmarked_image else is_image[row, span]
            answers = self._finder.find(ids[row, span], labelled[row, span], images, span.start)
            if len(answers) > 1 and (columns.supported is not None or columns.unsupported is not None):
                answers = [_merged(answers)]
            if (
                answers
                and self._finder.ends_any_text
                and answers[-1].ending.stop - span.start == labels.shape[1]
            ):
                # Such a tokenizer truncates first and ends the text afterwards.
                last = answers[-1]
                answers[-1] = replace(last, is_cut=whole_sentences(last.text, self._vocabulary) != last.text)
            has_prompt = bool(is_aligned) and any(map(holds_prompt, answers))
            for answer in answers:
                text = "" if has_prompt else answer.text
                targets = report_targets(text, columns, self._vocabulary, self._rules, answer.is_cut)
                keys = _study_keys(digest, text if targets.is_abnormal else "", columns.organ)
                reports.append(
                    BatchReport(
                        row,
                        answer,
                        targets,
                        columns.sample_weight,
                        columns.supported is None,
                        has_prompt,
                        keys,
                    )
                )
            if not answers:
                reports.append(BatchReport(row, None, ReportTargets()))
        return reports

    def _columns(
        self, rows: Sequence[Any], examples: list[tuple[int, slice]], height: int
    ) -> list[RowColumns]:
        columns = [read_row_columns(row, self._vocabulary) for row in rows]
        if len(columns) == len(examples):
            return columns
        if all(own == RowColumns() for own in columns):
            return [RowColumns()] * len(examples)
        raise DlossError(
            f"The collator turned {len(columns)} rows into {len(examples)} examples in {height} sequences, "
            "so the columns organ, supported, unsupported and sample_weight cannot be matched with them. "
            "Keep one example for each row, or remove those columns and let the reports be tagged."
        )


def _study_keys(image_digest: bytes, text: str, organ: str | None) -> tuple[int, int]:
    text_key = text.encode() if len(text.split()) >= _WORDS_OF_ONE_STUDY else image_digest
    first, second = (
        int.from_bytes(hashlib.sha256(part + str(organ).encode()).digest()[:8], "little", signed=True)
        for part in (image_digest, text_key)
    )
    return first, second


def _same_shape(value: Any, labels: np.ndarray) -> np.ndarray | None:
    if not isinstance(value, torch.Tensor | np.ndarray) or tuple(value.shape) != labels.shape:
        return None
    return torch.as_tensor(value).cpu().long().numpy()


def _examples(
    batch: Mapping[str, Any], labels: np.ndarray, attended: np.ndarray | None
) -> Iterator[tuple[int, slice]]:
    """Each example's row and columns. In a packed row, one starts wherever the position ids restart."""
    positions = batch.get("position_ids")
    if torch.is_tensor(positions) and positions.ndim == 3 and len(positions) == 4:
        positions = positions[0]  # Qwen-VL puts the text's positions before the three of its images.
    positions = _same_shape(positions, labels)
    for row in range(len(labels)):
        kept = np.flatnonzero(attended[row]) if attended is not None else np.arange(labels.shape[1])
        first, end = (int(kept[0]), int(kept[-1]) + 1) if len(kept) else (0, 0)
        restarts: Any = (
            [] if positions is None else np.flatnonzero(np.diff(positions[row, first:end]) <= 0) + first + 1
        )
        spans = [slice(int(start), int(stop)) for start, stop in pairwise([first, *restarts, end])]
        # Padding with position 0 looks like a run of examples of one token.
        for span in [span for span in spans if span.stop - span.start > 1] or spans[:1]:
            yield row, span


def _merged(answers: Sequence[Answer]) -> Answer:
    """A row's own labels speak for all of its answers together."""
    offsets = np.cumsum([0, *(len(answer.text) + 2 for answer in answers[:-1])])
    return replace(
        answers[0],
        text="\n\n".join(answer.text for answer in answers),
        positions=np.concatenate([answer.positions for answer in answers]),
        ends=np.concatenate([answer.ends + at for answer, at in zip(answers, offsets, strict=True)]),
        ending=answers[-1].ending,
        is_cut=answers[-1].is_cut,
    )
