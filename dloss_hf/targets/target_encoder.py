"""Reports' targets as the tensors of a `TargetBatch`."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import cast

import numpy as np
import torch

from dloss_hf.concepts.mention import NORMAL
from dloss_hf.loss.config import DiagnosticLossConfig
from dloss_hf.loss.target_batch import STATED, UNKNOWN, UNSTATED, TargetBatch, Term
from dloss_hf.targets.answers import Answer
from dloss_hf.targets.batch_reader import BatchReport
from dloss_hf.targets.distinctive import Concept
from dloss_hf.targets.row_columns import WeightedConcepts
from dloss_hf.targets.token_map import ConceptTokenizerMap


@dataclass(frozen=True)
class _Targets:
    """The m targets of one term of one report."""

    term: Term
    ids: np.ndarray  # [m, W]
    columns: np.ndarray  # [n]
    applies: np.ndarray  # [m, n] bool
    weights: np.ndarray  # [m]


class TargetEncoder:
    def __init__(self, token_map: ConceptTokenizerMap, config: DiagnosticLossConfig) -> None:
        self._config = config
        concepts = token_map.vocabulary.concepts()
        self._index = {concept: index for index, concept in enumerate(concepts)}
        sets = [token_map.token_ids(*concept) for concept in concepts]
        self.table = np.array(sorted({token for ids in sets for token in ids}) or [0], dtype=np.int64)
        self._ids = np.full((len(sets), max(1, *map(len, sets))), -1, dtype=np.int64)
        for index, ids in enumerate(sets):
            self._ids[index, : len(ids)] = np.searchsorted(self.table, ids)

    def encode(self, reports: Sequence[BatchReport], labels: np.ndarray) -> TargetBatch:
        """`labels` is [B, T]."""
        height, length = labels.shape
        token_weight = np.zeros(labels.shape, dtype=np.float32)
        label_weight = np.ones(labels.shape, dtype=np.float32)
        examples, counted, unanswered = np.zeros((3, height), dtype=np.int64)
        by_row: list[list[_Targets]] = [[] for _ in range(height)]
        measured: list[list[BatchReport]] = [[] for _ in range(height)]
        for report in reports:
            row, answer = report.row, report.answer
            counted[row] += 1
            if answer is None:
                unanswered[row] += 1
                continue
            targets = self._targets(report, answer, labels[row])
            by_row[row] += targets
            examples[row] += bool(targets)
            if report.targets.is_abnormal:
                label_weight[row, answer.positions] = self._config.abnormal_weight
            is_measured = answer.prompt_end is not None and self._config.lambda_grounding > 0
            if targets and is_measured:
                measured[row].append(report)
            if targets and (is_measured or self._config.clause_weighting == "flat"):
                _weigh_clauses(token_weight[row], report, answer)

        # One report never has more targets than this, so only rows that hold several change the shapes.
        capacity = 2 * len(self._ids)
        slots = capacity * max(1, math.ceil(max(sum(len(t.ids) for t in row) for row in by_row) / capacity))
        ids = np.full((height, slots, self._ids.shape[1]), -1, dtype=np.int64)
        positions = np.zeros((height, slots, length), dtype=bool)
        term = np.zeros((height, slots), dtype=np.int64)
        weights = np.zeros((height, slots), dtype=np.float32)
        for row, groups in enumerate(by_row):
            used = slice(0, 0)
            for group in groups:
                used = slice(used.stop, used.stop + len(group.ids))
                ids[row, used], term[row, used], weights[row, used] = group.ids, group.term, group.weights
                positions[row][used, group.columns] = group.applies
        arrays = {"ids": ids, "positions": positions, "term": term, "weight": weights}
        arrays |= {"token_weight": token_weight, "label_weight": label_weight, **self._measurements(measured)}
        arrays |= {"examples": examples, "reports": counted, "unanswered": unanswered}
        arrays |= {
            "table": np.tile(self.table, (height, 1)),
            "concept_ids": np.tile(self._ids, (height, 1, 1)),
        }
        return cast(TargetBatch, {name: torch.from_numpy(array) for name, array in arrays.items()})

    def _measurements(self, by_row: list[list[BatchReport]]) -> dict[str, np.ndarray]:
        """The [B, A, ...] entries of a `TargetBatch`, from each row's reports with a grounding position."""
        shape = len(by_row), max(1, *map(len, by_row)), len(self._ids)
        column, keys = np.zeros(shape[:2], dtype=np.int64), np.zeros((*shape[:2], 2), dtype=np.int64)
        stated = np.full(shape, UNKNOWN, dtype=np.int64)
        clause, weight = np.zeros((*shape, 4), dtype=np.int64), np.zeros(shape, dtype=np.float32)
        for row, reports in enumerate(by_row):
            for place, report in enumerate(reports):
                answer, wanted = cast(Answer, report.answer), report.targets
                column[row, place], keys[row, place] = answer.prompt_end, report.study_keys
                stated[row, place, self._numbers(wanted.unstated)] = UNSTATED
                stated[row, place, self._numbers(c for c in wanted.supported if c[1] != NORMAL)] = STATED
                for concept, span in wanted.clauses.items():
                    at, covered = (row, place, self._index[concept]), answer.covering(*span)
                    clause[at] = covered[0], covered[-1] + 1, answer.ending.start, answer.ending.stop
                    weight[at] = report.sample_weight * wanted.supported[concept]
        stated[..., (self._ids < 0).all(axis=1)] = UNKNOWN  # The tokenizer cannot spell these.
        clauses: dict[str, np.ndarray] = {"clause": clause, "clause_weight": weight}
        return {"grounding_column": column, "stated": stated, "study_keys": keys, **clauses}

    def ids_on_both_sides(self, report: BatchReport) -> int:
        supported, unsupported = map(self._ids_of, (report.targets.supported, report.targets.unsupported))
        return int((np.intersect1d(supported, unsupported) >= 0).sum())

    def _ids_of(self, concepts: WeightedConcepts) -> np.ndarray:
        return self._ids[self._numbers(concepts)]

    def _numbers(self, concepts: Iterable[Concept]) -> list[int]:
        return [self._index[concept] for concept in concepts]

    def _targets(self, report: BatchReport, answer: Answer, labels: np.ndarray) -> list[_Targets]:
        wanted, columns = report.targets, answer.positions
        supported, unsupported = self._ids_of(wanted.supported), self._ids_of(wanted.unsupported)
        unsupported[np.isin(unsupported, supported)] = -1

        applies = np.ones((len(unsupported), len(columns)), dtype=bool)
        if self._config.target_rules == "reference":
            # Cross-entropy raises the reference's own token, so no target may lower it.
            members = np.zeros((len(unsupported), len(self.table) + 1), dtype=bool)
            np.put_along_axis(members, unsupported, True, axis=1)
            own = np.searchsorted(self.table, labels[columns]).clip(max=len(self.table) - 1)
            applies &= ~(members[:, own] & (self.table[own] == labels[columns]))
        for index, concept in enumerate(wanted.unsupported):
            if concept in wanted.only_within:
                inside = [column for span in wanted.only_within[concept] for column in answer.covering(*span)]
                applies[index] &= np.isin(columns, inside)

        sides = [
            (Term.SUPPORTED, wanted.supported, supported, columns, None),
            (Term.UNSUPPORTED, wanted.unsupported, unsupported, columns, applies),
        ]
        if answer.prompt_end is not None and self._config.lambda_grounding:
            grounded, where = wanted.grounded, np.array([answer.prompt_end])
            sides.append((Term.GROUNDING, grounded, self._ids_of(grounded), where, None))
        groups: list[_Targets] = []
        for term, concepts, ids, where, mask in sides:
            mask = np.ones((len(ids), len(where)), dtype=bool) if mask is None else mask
            weights = np.array(list(concepts.values()), dtype=np.float64)
            kept = (ids >= 0).any(axis=1) & mask.any(axis=1) & (weights > 0)
            if kept.any():
                total = 1 if term == Term.GROUNDING else weights[kept].sum()
                shares = report.sample_weight * weights[kept] / total
                groups.append(_Targets(term, ids[kept], where, mask[kept], shares))
        return groups


def _weigh_clauses(weights: np.ndarray, report: BatchReport, answer: Answer) -> None:
    """Writes the report's clauses into its row's `weights` [T]."""
    for concept, span in report.targets.clauses.items():
        # A sentence with several findings counts once: added up, its start would drown the rest.
        # Stopping is weighted too: if only going on to a finding were, reports would loop.
        columns = [*answer.covering(*span), *answer.ending]
        np.maximum.at(weights, columns, report.sample_weight * report.targets.supported[concept])
    for span in report.targets.comparisons:
        weights[answer.covering(*span)] = 0
