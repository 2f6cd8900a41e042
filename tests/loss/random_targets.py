"""Seeded random labels and targets, of random shapes."""

import torch


def random_case(seed, vocabulary=None):
    """Logits [B, T, V], labels [B, T] and their targets."""
    torch.manual_seed(seed)
    batch, length, slots, width = (int(torch.randint(1, high, ())) for high in (4, 9, 7, 4))
    length, vocabulary = length + 1, vocabulary or int(torch.randint(9, 40, ()))
    labels = torch.randint(vocabulary, (batch, length)).masked_fill(torch.rand(batch, length) < 0.3, -100)
    ids = torch.rand(batch, slots, 6).argsort()[..., :width]
    ids[..., 1:].masked_fill_(torch.rand(batch, slots, width - 1) < 0.3, -1)
    term = torch.randint(4, (batch, slots))
    targets = {
        "table": torch.randperm(vocabulary)[:6].expand(batch, -1),
        "ids": ids,
        "positions": (torch.rand(batch, slots, length) < 0.6) & (term > 0)[..., None],
        "term": term,
        "weight": torch.rand(batch, slots) * (term > 0),
        "token_weight": torch.rand(batch, length).round() * 2,
        "label_weight": torch.ones(batch, length),
        "examples": (term > 0).any(dim=1).long(),
    }
    return 3 * torch.randn(batch, length, vocabulary), labels, targets
