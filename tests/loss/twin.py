"""The equations of docs/loss.md, one loop at a time in float64. It shares no code with the package."""

import torch

SUPPORTED, UNSUPPORTED, GROUNDING = 1, 2, 3


def pooled_log(masses, pooling, tau):
    if pooling == "noisy_or":
        missed = 0.0
        for mass in masses:
            missed = missed + torch.log1p(-mass)
        return torch.log(-torch.expm1(missed))
    if pooling == "max":
        return torch.stack(masses).amax().log()
    if pooling == "mean":
        return (sum(masses) / len(masses)).log()
    return sum(mass**tau for mass in masses).log() / tau


def row_terms(logits, labels, targets, row, config):
    """The sums of one row. `logits[t]` predicts `labels[t]`."""
    zero = torch.zeros((), dtype=torch.float64)
    sums = dict.fromkeys(["ce", "labels", "pos", "neg", "clause", "grounding"], zero)
    for t, label in enumerate(labels.tolist()):
        if label != -100:
            surprise = -logits[t].double().log_softmax(0)[label]
            sums["ce"] = sums["ce"] + targets["label_weight"][row, t] * surprise
            sums["labels"] = sums["labels"] + targets["label_weight"][row, t]
            sums["clause"] = sums["clause"] + targets["token_weight"][row, t] * surprise
    for slot, term in enumerate(targets["term"][row].tolist()):
        if term not in (SUPPORTED, UNSUPPORTED, GROUNDING):
            continue
        ids = [int(targets["table"][row, index]) for index in targets["ids"][row, slot] if index >= 0]
        masses = [
            logits[t].double().softmax(0)[ids].sum().clamp(config.mass_floor, 1 - 1e-6)
            for t in targets["positions"][row, slot].nonzero()[:, 0].tolist()
            if labels[t] != -100 or term == GROUNDING
        ]
        name, sign, pooling = {
            SUPPORTED: ("pos", -1, config.pos_pooling),
            UNSUPPORTED: ("neg", 1, config.neg_pooling),
            GROUNDING: ("grounding", -1, "mean"),
        }[term]
        if masses:
            value = sign * pooled_log(masses, pooling, config.tau)
            sums[name] = sums[name] + targets["weight"][row, slot] * value
    return sums


def batch_terms(rows, examples):
    """The logged means, from every row's sums and the number of reports with a target."""
    totals = {name: sum(row[name] for row in rows) for name in rows[0]}
    labels = float(totals.pop("labels"))
    return {
        name: total / ((examples if name in ("pos", "neg") else labels) or 1)
        for name, total in totals.items()
    }


def added_loss(terms, config):
    return sum(getattr(config, f"lambda_{name}") * terms[name] for name in terms if name != "ce")
