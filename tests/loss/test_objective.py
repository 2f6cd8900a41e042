import math

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from dloss_hf import DiagnosticLossConfig, DlossError, diagnostic_loss
from tests.loss import twin
from tests.loss.random_targets import random_case

pytestmark = pytest.mark.filterwarnings("ignore:diagnostic_loss keeps no state")
LAMBDAS = {"lambda_pos": 0.7, "lambda_neg": 0.4, "lambda_clause": 0.3, "lambda_grounding": 0.5}


def two_concepts(length):
    """Token 0 is supported and token 1 unsupported, at every position."""
    return {
        "table": torch.tensor([[0, 1]]),
        "ids": torch.tensor([[[0], [1]]]),
        "positions": torch.ones(1, 2, length, dtype=torch.bool),
        "term": torch.tensor([[twin.SUPPORTED, twin.UNSUPPORTED]]),
        "weight": torch.ones(1, 2),
        "token_weight": torch.zeros(1, length),
        "examples": torch.ones(1),
    }


def loss_of(probabilities, config):
    logits = torch.tensor([probabilities]).log().requires_grad_()
    labels = torch.full(logits.shape[:2], 2)
    loss = diagnostic_loss(logits, labels, two_concepts(len(probabilities)), config, shift=False)
    loss.backward()
    return loss.item(), logits.grad[0]


def test_the_worked_case():
    probabilities = [[0.2, 0.3, 0.5], [0.5, 0.1, 0.4]]
    assert loss_of(probabilities, DiagnosticLossConfig.paper(1, 0, 2))[0] == pytest.approx(-math.log(0.6))
    assert loss_of(probabilities, DiagnosticLossConfig.paper(0, 1, 2))[0] == pytest.approx(math.log(0.1) / 2)


@pytest.mark.parametrize("mass", [1e-9, 1e-30])
def test_a_tiny_mass_has_a_gradient_except_under_the_papers_clamp(mass):
    probabilities = [[mass, 0.5, 0.5]]
    loss, gradient = loss_of(probabilities, DiagnosticLossConfig(lambda_pos=1, lambda_neg=0))
    assert (loss, gradient[0, 0].item()) == pytest.approx((-math.log(mass), -1))
    loss, gradient = loss_of(probabilities, DiagnosticLossConfig.paper(1, 0))
    assert loss == pytest.approx(-math.log(1e-6))
    assert not gradient.any()


@pytest.mark.parametrize("floor", [0, 1e-6, 1e-2])
@pytest.mark.parametrize("neg_pooling", ["logsumexp", "mean"])
@pytest.mark.parametrize("pos_pooling", ["noisy_or", "max", "mean"])
def test_values_and_gradients_equal_the_twins(pos_pooling, neg_pooling, floor):
    config = DiagnosticLossConfig(
        **LAMBDAS, pos_pooling=pos_pooling, neg_pooling=neg_pooling, mass_floor=floor, clause_weighting="flat"
    )
    for seed in range(12):
        logits, labels, targets = random_case(seed)
        ours, exact = logits.clone().requires_grad_(), logits.double().requires_grad_()
        loss = diagnostic_loss(ours, labels, targets, config, shift=False)
        rows = [twin.row_terms(exact[row], labels[row], targets, row, config) for row in range(len(labels))]
        expected = twin.added_loss(twin.batch_terms(rows, int(targets["examples"].sum())), config)
        (loss + expected).backward()
        torch.testing.assert_close(loss, expected.float(), rtol=1e-5, atol=1e-5)
        torch.testing.assert_close(ours.grad, exact.grad.float(), rtol=1e-4, atol=1e-5)


def test_our_terms_weigh_the_same_against_cross_entropy_however_many_other_labels_there_are():
    config = DiagnosticLossConfig(lambda_pos=0, lambda_neg=0, clause_weighting="flat")
    logits, labels, targets = random_case(1)
    targets["token_weight"] *= labels != -100
    targets["positions"] &= (labels != -100)[:, None]
    prompt_left_in = labels.clamp(min=0)
    assert not torch.equal(labels, prompt_left_in)
    masked, left = (
        diagnostic_loss(logits, own, targets, config, shift=False) * (own != -100).sum()
        for own in (labels, prompt_left_in)
    )
    assert masked.item() == pytest.approx(left.item()) != 0


def test_micro_batches_add_up_given_both_totals_and_one_alone_is_refused():
    logits, labels, targets = random_case(0)
    config = DiagnosticLossConfig(**LAMBDAS, clause_weighting="flat")
    totals = {"num_examples": targets["examples"].sum(), "num_labels": (labels != -100).sum()}
    rows = [(logits[[r]], labels[[r]], {k: v[[r]] for k, v in targets.items()}) for r in range(len(labels))]
    assert len(rows) > 1
    parts = sum(diagnostic_loss(*row, config, shift=False, **totals) for row in rows)
    torch.testing.assert_close(parts, diagnostic_loss(logits, labels, targets, config, shift=False))
    with pytest.raises(DlossError, match="both num_examples and num_labels"):
        diagnostic_loss(*rows[0], config, num_examples=3)


def test_a_causal_models_logits_predict_the_next_label():
    logits, labels, targets = random_case(1)
    labels[:, 0], targets["positions"][:, :, 0] = -100, False
    expected = diagnostic_loss(logits, labels, targets, shift=False)
    assert diagnostic_loss(logits.roll(-1, dims=1), labels, targets) == expected != 0


def test_nan_at_unscored_positions_changes_nothing():
    for seed in range(5):
        logits, labels, targets = random_case(seed)
        grounded = (targets["positions"] & (targets["term"] == twin.GROUNDING)[..., None]).any(dim=1)
        poisoned = logits.masked_fill(((labels == -100) & ~grounded)[..., None], torch.nan)
        results = []
        for given in (logits.requires_grad_(), poisoned.detach().requires_grad_()):
            loss = diagnostic_loss(given, labels, targets, shift=False)
            results.append((loss, *torch.autograd.grad(loss, given)))
        torch.testing.assert_close(*results, rtol=0, atol=0)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("config", [DiagnosticLossConfig(), DiagnosticLossConfig.paper()])
def test_extreme_half_precision_logits_are_computed_in_float32(dtype, config):
    logits, labels, targets = random_case(1)
    extreme = (60_000 * logits.sign()).to(dtype).requires_grad_()
    loss = diagnostic_loss(extreme, labels, targets, config, shift=False)
    loss.backward()
    assert loss.dtype == torch.float32
    assert loss == diagnostic_loss(extreme.float(), labels, targets, config, shift=False)
    assert loss.isfinite()
    assert extreme.grad.isfinite().all()


def test_without_a_label_the_loss_is_a_zero_that_supports_backward():
    logits = torch.randn(1, 3, 5, requires_grad=True)
    loss = diagnostic_loss(logits, torch.full((1, 3), -100), two_concepts(3))
    loss.backward()
    assert loss == 0
    assert not logits.grad.any()


def test_the_forward_pass_builds_nothing_as_large_as_the_logits():
    class Sizes(TorchDispatchMode):
        largest = 0

        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            result = function(*args, **(kwargs or {}))
            if isinstance(result, torch.Tensor) and not function.is_view:
                self.largest = max(self.largest, result.numel())
            return result

    logits = torch.zeros(1, 64, 2**17, dtype=torch.bfloat16, requires_grad=True)
    with Sizes() as sizes:
        diagnostic_loss(logits, torch.ones(1, 64, dtype=torch.long), two_concepts(64))
    assert 0 < sizes.largest <= logits.numel() / 8


def test_mismatched_shapes_are_refused():
    with pytest.raises(DlossError, match=r"\[1, 9, 5\] and the labels \[1, 3\]"):
        diagnostic_loss(torch.zeros(1, 9, 5), torch.ones(1, 3, dtype=torch.long), two_concepts(3))
