import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from dloss_hf.heads import fused
from dloss_hf.heads.fused import LogitTransform, fused_scores
from dloss_hf.loss.scores import find_scored_positions
from tests.loss.random_targets import random_case

VOCABULARY = 700


@pytest.fixture(autouse=True)
def narrow_slices(monkeypatch):
    monkeypatch.setattr(fused, "chunk_elements", lambda device: 1)


def head_inputs(seed, trains_head):
    _, labels, targets = random_case(seed, VOCABULARY)
    scored = find_scored_positions(labels, targets)
    hidden = torch.randn(len(scored.rows), 8, requires_grad=True)
    weight, bias = (
        torch.randn(shape, requires_grad=trains_head) for shape in [(VOCABULARY, 8), (VOCABULARY,)]
    )
    return scored, hidden, weight, bias


@pytest.mark.parametrize("trains_head", [False, True])
@pytest.mark.parametrize(
    ("scale", "cap", "has_offset"), [(1.0, None, False), (0.3, None, True), (2.0, 5.0, False)]
)
def test_slices_give_the_values_and_gradients_of_whole_logits(scale, cap, has_offset, trains_head):
    for seed in range(6):
        scored, hidden, weight, bias = head_inputs(seed, trains_head)
        offset = torch.randn(1, VOCABULARY) if has_offset else None
        scores = fused_scores(
            hidden, weight, bias, scored, LogitTransform(scale, cap, offset), statistics=True
        )

        logits = scale * (hidden.double() @ weight.double().T + bias)
        logits = (cap * (logits / cap).tanh() if cap else logits) + (offset if has_offset else 0)
        logp = logits.log_softmax(1).float()
        exact = torch.cat([logp.gather(1, scored.labels[:, None]), logp[:, scored.table]], dim=1)
        ours = torch.cat([scores.label_logp[:, None], scores.id_logp], dim=1)
        leaves, upstream = [hidden, weight, bias] if trains_head else [hidden], torch.randn_like(ours)
        torch.testing.assert_close(ours, exact)
        gradients = (torch.autograd.grad(value, leaves, upstream) for value in (ours, exact))
        torch.testing.assert_close(*gradients, rtol=1e-5, atol=2e-5)
        torch.testing.assert_close(scores.entropy, -(logp.exp() * logp).sum(1).detach())
        assert torch.equal(scores.is_top, logp.argmax(1) == scored.labels)


class Operations(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.shapes = []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        if isinstance(result, torch.Tensor) and not function.is_view:
            self.shapes.append(result.shape)
        return result


def test_a_frozen_head_builds_nothing_as_wide_as_the_vocabulary():
    scored, hidden, weight, bias = head_inputs(1, trains_head=False)
    with Operations() as operations:
        fused_scores(hidden, weight, bias, scored, LogitTransform()).label_logp.sum().backward()
    assert max(size for shape in operations.shapes for size in shape) == 256
