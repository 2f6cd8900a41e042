"""A concept's mass, the probability of its tokens, at each position of one report."""

import math
import sys
from collections.abc import Mapping
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from dloss_hf.evaluation.heat_map import draw_heat_map
from dloss_hf.files.errors import DlossError
from dloss_hf.heads.model_head import Forward, ModelHead
from dloss_hf.heads.probe import undisturbed
from dloss_hf.loss.config import MASS_EPSILON, DiagnosticLossConfig
from dloss_hf.loss.pooling import POOLINGS, Groups
from dloss_hf.loss.target_batch import TARGETS_KEY, Term
from dloss_hf.targets.batch_reader import BatchReport
from dloss_hf.targets.collator import DiagnosticDataCollator
from dloss_hf.targets.report_targets import ReportTargets
from dloss_hf.targets.report_view import NO_TARGET, SUPPORTED, UNSUPPORTED, named_mentions, span_role
from dloss_hf.training.survey import NO_ANSWER_FIX


@dataclass(frozen=True, repr=False, eq=False)
class ConceptMass:
    """Concepts are named "organ/concept". T is the number of the report's tokens."""

    tokens: list[str]  # [T]
    token_roles: list[str | None]  # [T]: the role of the mention that a token spells
    roles: dict[str, str]  # "supported", "unsupported" or "no target"
    log_mass: dict[str, Tensor]  # [T] each: NaN where the target does not apply
    config: DiagnosticLossConfig

    def __repr__(self) -> str:
        return f"ConceptMass({len(self.roles)} concepts, {len(self.tokens)} tokens)"

    def pooled(self, pooling: str | None = None) -> dict[str, float]:
        """Each concept's mass over the whole report: by "noisy_or", "max", "mean" or "logsumexp".

        By default, each is pooled as the config pools its side, and one with no target as if supported.
        """
        if pooling is not None and pooling not in POOLINGS:
            raise DlossError(f"pooling must be one of {', '.join(POOLINGS)}, not {pooling!r}.")
        config, pooled = self.config, {}
        floor = math.log(config.mass_floor or sys.float_info.min)
        for name, values in self.log_mass.items():
            own = config.neg_pooling if self.roles[name] == UNSUPPORTED else config.pos_pooling
            values = values[~values.isnan()].clamp(min=floor, max=math.log1p(-MASS_EPSILON))
            one_group = Groups(torch.zeros(len(values), dtype=torch.long), 1)
            pooled[name] = math.exp(POOLINGS[pooling or own](values, one_group, config.tau))
        return pooled

    def plot(self, unsupported: int = 4, title: str = "") -> Any:
        """The heat map, as a Matplotlib figure. It keeps the `unsupported` concepts with the most mass."""
        pooled = self.pooled()
        by_role = {
            role: [name for name in self.roles if self.roles[name] == role]
            for role in (SUPPORTED, NO_TARGET, UNSUPPORTED)
        }
        if not isinstance(unsupported, int) or unsupported < 0:
            raise DlossError(f"unsupported must be a number of rows, 0 or more, not {unsupported!r}.")
        likeliest = sorted(by_role[UNSUPPORTED], key=lambda name: -pooled[name])[:unsupported]
        names = [*by_role[SUPPORTED], *by_role[NO_TARGET], *likeliest]
        if not names:
            raise DlossError("The report gives no concept to draw. See how it is read with show_targets.")
        return draw_heat_map(
            np.stack([self.log_mass[name].double().exp().numpy() for name in names]),
            rows=[(name, self.roles[name], pooled[name]) for name in names],
            columns=list(zip(self.tokens, self.token_roles, strict=True)),
            title=title,
        )


def concept_mass(model: nn.Module, collator: DiagnosticDataCollator, row: Any) -> ConceptMass:
    """Run `model` on one row of a data set, without gradients, and return the mass in its first report.

    Example: `concept_mass(trainer.model, trainer.data_collator, dataset[0]).plot()`

    Args:
        collator: `trainer.data_collator`, or a `DiagnosticDataCollator`. It brings the vocabulary and config.
        row: as the collator takes it.
    """
    if not isinstance(collator, DiagnosticDataCollator):
        raise DlossError(
            f"collator must be a DiagnosticDataCollator, such as a DiagnosticTrainer's data_collator, not a "
            f"{type(collator).__name__}. Wrap yours: DiagnosticDataCollator(collator, processor, concepts)."
        )
    batch, reports = collator._collate([row], needs_labels=True)
    report = next((report for report in reports if report.answer), None)
    if report is None or report.answer is None:
        raise DlossError(f"The row holds no answer. {NO_ANSWER_FIX}")
    forward, answer = _run(model, batch), report.answer
    # A report that opens its row starts with a token that nothing predicts.
    scored = {column: index for index, column in enumerate(forward.scored.columns.tolist())}
    spans = dict(zip(answer.positions.tolist(), pairwise([0, *answer.ends.tolist()]), strict=True))
    columns = [column for column in spans if column in scored]
    id_logp = forward.scores.id_logp[[scored[column] for column in columns]].cpu()

    organ = row.get("organ") if isinstance(row, Mapping) and isinstance(row.get("organ"), str) else None
    mentions = named_mentions(answer.text, collator.token_map.vocabulary, organ or None)
    targets, labels = report.targets, batch["labels"].cpu().numpy()
    mentioned = [(mention.organ, mention.concept) for mention in mentions]
    roles, log_mass = {}, {}
    for concept in dict.fromkeys([*targets.supported, *mentioned, *targets.unsupported]):
        # Encoded alone, a concept fills one slot with the very ids and positions that the loss pools.
        if concept in targets.unsupported:
            role, term, alone = UNSUPPORTED, Term.UNSUPPORTED, replace(targets, unsupported={concept: 1.0})
        else:
            role = SUPPORTED if concept in targets.supported else NO_TARGET
            term, alone = Term.SUPPORTED, ReportTargets(supported={concept: 1.0})
        encoded = collator._encoder.encode([BatchReport(report.row, answer, alone)], labels)
        is_slot = encoded["term"] == term
        applies = encoded["positions"][is_slot].any(dim=0)[columns]
        if applies.any():
            name, ids = "/".join(concept), encoded["ids"][is_slot]
            roles[name] = role
            log_mass[name] = id_logp[:, ids[ids >= 0]].logsumexp(dim=1).masked_fill(~applies, math.nan)
    return ConceptMass(
        tokens=[answer.text[slice(*spans[column])] for column in columns],
        token_roles=[span_role(spans[column], mentions, targets) for column in columns],
        roles=roles,
        log_mass=log_mass,
        config=collator.config,
    )


def _run(model: nn.Module, batch: Mapping[str, Any]) -> Forward:
    device = next(model.parameters()).device
    inputs = {name: value.to(device) if torch.is_tensor(value) else value for name, value in batch.items()}
    del inputs[TARGETS_KEY]
    targets: Any = {name: value.to(device) for name, value in batch[TARGETS_KEY].items()}
    head = ModelHead(model)
    with undisturbed(model, device):
        head.plan = head.probe(inputs, targets).plan()
        return head.run(model, inputs, targets, needs_logits=False, statistics=False)
