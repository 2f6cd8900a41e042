"""The clause weights and the AUROC of docs/loss.md, in loops. It shares no code with the package."""

import math

import torch


def grounding_masses(logits, targets):
    """Each concept's mass, for a batch of one row. `logits[t]` predicts label t."""
    if not (column := int(targets["grounding_column"][0, 0])):
        return {}
    probabilities, table = logits[column].double().softmax(0), targets["table"][0]
    return {
        concept: probabilities[[int(table[index]) for index in ids if index >= 0]].sum().item()
        for concept, ids in enumerate(targets["concept_ids"][0])
        if targets["stated"][0, 0, concept] >= 0
    }


class ReadingTwin:
    def __init__(self, push, usual=None):
        """`push` and `usual` are by concept. The usual masses count as those of 64 reports."""
        self.push, self.step = push, {}
        self.sums = {} if usual is None else {concept: (64 * mass, 64) for concept, mass in enumerate(usual)}

    def weights(self, logits, targets):
        weights = torch.zeros_like(targets["token_weight"])
        for concept, mass in grounding_masses(logits, targets).items():
            self.step.setdefault(concept, []).append(mass)
            total, count = self.sums.get(concept, (1.0, 1.0))
            factor = min(max(5 * (mass / (total / count + 0.003) - 1), 0), 10) * self.push[concept]
            start, stop, end_start, end_stop = targets["clause"][0, 0, concept].tolist()
            for column in (*range(start, stop), *range(end_start, end_stop)):
                if targets["token_weight"][0, column]:
                    weights[0, column] = max(
                        weights[0, column], factor * targets["clause_weight"][0, 0, concept]
                    )
        return weights

    def end_step(self):
        for concept, masses in self.step.items():
            (total, count), kept = self.sums.get(concept, (0, 0)), math.exp(-len(masses) / 256)
            self.sums[concept] = total * kept + sum(masses), count * kept + len(masses)
        self.step = {}


def auroc(stated, others):
    """Both are lists of (score, weight). Scores within 0.05 are tied."""
    pairs = [(v * w, 0.5 if abs(a - b) < 0.05 else a > b) for a, v in stated for b, w in others]
    return sum(weight * won for weight, won in pairs) / sum(weight for weight, _ in pairs)
