"""Reports' targets as the tensors of a `TargetBatch`."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch

from dloss_hf.concepts.mention import NORMAL
from dloss_hf.loss.config import DiagnosticLossConfig
from dloss_hf.loss.target_batch import TargetBatch, Term
from dloss_hf.targets.answers import Answer
from dloss_hf.targets.batch_reader import Report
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
    findings: np.ndarray  # [m]: a `TargetBatch`'s `finding`
    clauses: np.ndarray  # [m, 4]: and its `clause`


class TargetEncoder:
    def __init__(self, token_map: ConceptTokenizerMap, config: DiagnosticLossConfig) -> None:
        self._config = config
        organs = token_map.vocabulary.organs
        concepts = [(organ, concept) for organ in organs for concept in organs[organ]]
        self._index = {concept: index for index, concept in enumerate(concepts)}
        self._findings = np.array([-1 if c[1] == NORMAL else index for c, index in self._index.items()])
        sets = [token_map.token_ids(*concept) for concept in concepts]
        self.table = np.array(sorted({token for ids in sets for token in ids}) or [0], dtype=np.int64)
        self._ids = np.full((len(sets), max(1, *map(len, sets))), -1, dtype=np.int64)
        for index, ids in enumerate(sets):
            self._ids[index, : len(ids)] = np.searchsorted(self.table, ids)

    def encode(self, reports: Sequence[Report], labels: np.ndarray) -> TargetBatch:
        """`labels` is [B, T]."""
        height, length = labels.shape
        token_weight = np.zeros(labels.shape, dtype=np.float32)
        label_weight = np.ones(labels.shape, dtype=np.float32)
        examples, counted, unanswered = np.zeros((3, height), dtype=np.int64)
        by_row: list[list[_Targets]] = [[] for _ in range(height)]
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
            for concept, span in report.targets.clauses.items() if targets else ():
                weight = report.sample_weight * report.targets.supported[concept]
                # A sentence with several findings counts once: added up, its start would drown the rest.
                # Stopping is weighted too: if only going on to a finding were, reports would loop.
                np.maximum.at(token_weight[row], [*answer.covering(*span), *answer.ending], weight)

        # One report never has more targets than this, so only rows that hold several change the shapes.
        capacity = 2 * len(self._ids)
        slots = capacity * max(1, math.ceil(max(sum(len(t.ids) for t in row) for row in by_row) / capacity))
        ids = np.full((height, slots, self._ids.shape[1]), -1, dtype=np.int64)
        positions = np.zeros((height, slots, length), dtype=bool)
        term = np.zeros((height, slots), dtype=np.int64)
        finding = np.full((height, slots), -1, dtype=np.int64)
        clause = np.zeros((height, slots, 4), dtype=np.int64)
        weights = np.zeros((height, slots), dtype=np.float32)
        for row, groups in enumerate(by_row):
            used = slice(0, 0)
            for group in groups:
                used = slice(used.stop, used.stop + len(group.ids))
                ids[row, used], term[row, used], weights[row, used] = group.ids, group.term, group.weights
                finding[row, used], clause[row, used] = group.findings, group.clauses
                positions[row][used, group.columns] = group.applies
        return TargetBatch(
            table=torch.from_numpy(np.tile(self.table, (height, 1))),
            ids=torch.from_numpy(ids),
            positions=torch.from_numpy(positions),
            term=torch.from_numpy(term),
            finding=torch.from_numpy(finding),
            clause=torch.from_numpy(clause),
            weight=torch.from_numpy(weights),
            token_weight=torch.from_numpy(token_weight),
            label_weight=torch.from_numpy(label_weight),
            examples=torch.from_numpy(examples),
            reports=torch.from_numpy(counted),
            unanswered=torch.from_numpy(unanswered),
        )

    def ids_on_both_sides(self, report: Report) -> int:
        supported, unsupported = map(self._ids_of, (report.targets.supported, report.targets.unsupported))
        return int((np.intersect1d(supported, unsupported) >= 0).sum())

    def _ids_of(self, concepts: WeightedConcepts) -> np.ndarray:
        return self._ids[self._numbers(concepts)]

    def _numbers(self, concepts: WeightedConcepts) -> list[int]:
        return [self._index[concept] for concept in concepts]

    def _targets(self, report: Report, answer: Answer, labels: np.ndarray) -> list[_Targets]:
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
            for term, concepts in [(Term.GROUNDING, wanted.grounded), (Term.WATCHED, wanted.watched)]:
                sides.append((term, concepts, self._ids_of(concepts), np.array([answer.prompt_end]), None))
        groups: list[_Targets] = []
        for term, concepts, ids, where, mask in sides:
            mask = np.ones((len(ids), len(where)), dtype=bool) if mask is None else mask
            weights = np.array(list(concepts.values()), dtype=np.float64)
            kept = (ids >= 0).any(axis=1) & mask.any(axis=1) & (weights > 0)
            is_idle = term == Term.WATCHED and not (groups and groups[-1].term == Term.GROUNDING)
            if kept.any() and not is_idle:
                shares = (
                    report.sample_weight * weights / (weights[kept].sum() if term < Term.GROUNDING else 1)
                )
                findings = np.where(term >= Term.GROUNDING, self._findings[self._numbers(concepts)], -1)
                clauses = _clause_columns(report, answer, concepts, term)
                groups.append(
                    _Targets(term, ids[kept], where, mask[kept], shares[kept], findings[kept], clauses[kept])
                )
        return groups


def _clause_columns(report: Report, answer: Answer, concepts: WeightedConcepts, term: Term) -> np.ndarray:
    """[m, 4]: where each finding's clause starts and stops, and the report's ending."""
    columns = np.zeros((len(concepts), 4), dtype=np.int64)
    for index, concept in enumerate(concepts if term == Term.GROUNDING else ()):
        if span := report.targets.clauses.get(concept):
            covered, ending = answer.covering(*span), answer.ending
            columns[index] = covered[0], covered[-1] + 1, ending.start, ending.stop
    return columns
