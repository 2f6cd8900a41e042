"""A step through a trainer, and the same step written by hand."""

import math

import pytest
import torch
from transformers import Seq2SeqTrainingArguments

from dloss_hf import DiagnosticDataCollator, DiagnosticLossConfig, DiagnosticTrainer
from dloss_hf.training.clause_gate import ClauseGate
from tests.loss import reading_twin, twin
from tests.training import families

# Large and unequal, so that a term which is lost or wrongly scaled moves the weights.
LAMBDAS = {"lambda_pos": 0.7, "lambda_neg": 0.4, "lambda_clause": 0.3, "lambda_grounding": 0.5}
LEARNING_RATE = 0.1
IN_FOURS = {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 4}
PLAIN_SGD = {
    **{"optim": "sgd", "learning_rate": LEARNING_RATE, "lr_scheduler_type": "constant", "max_grad_norm": 0},
    **{"use_cpu": True, "report_to": "none", "save_strategy": "no", "logging_steps": 1, "disable_tqdm": True},
    **{"max_steps": 1, "per_device_train_batch_size": 8, "train_sampling_strategy": "sequential"},
}


def config(**settings):
    return DiagnosticLossConfig(**{**LAMBDAS, "clause_weighting": "flat", **settings})


def arguments(folder, **settings):
    settings = {**PLAIN_SGD, **settings}
    if "train_sampling_strategy" not in Seq2SeqTrainingArguments.__dataclass_fields__:
        del settings["train_sampling_strategy"]
    return Seq2SeqTrainingArguments(str(folder), **settings)


def trainer(model, folder, family="llama", *, loss=None, kind=DiagnosticTrainer, given=None, **settings):
    defaults = {
        "args": arguments(folder, **settings),
        "train_dataset": families.ROWS,
        "data_collator": families.Collator(family),
        "processing_class": families.tokenizer(),
        "concepts": "chest-xray",
        "diagnostic_config": loss or config(),
    }
    built = kind(model=model, **{**defaults, **(given or {})})
    if families.IS_OLD and "train_sampling_strategy" not in settings:
        built._get_train_sampler = torch.utils.data.SequentialSampler
    return built


def hand_terms(model, family="llama", rows=families.ROWS, loss=None, collator=None, reading=None):
    """Every row goes through the model alone, without padding."""
    loss = loss or config()
    collator = collator or families.Collator(family)
    collate = DiagnosticDataCollator(collator, families.tokenizer(), "chest-xray", loss)
    return terms_of_batches(model, [collate([row]) for row in rows], family, loss, reading)


def terms_of_batches(model, batches, family="llama", loss=None, reading=None):
    """`reading` is a `ReadingTwin`, to weigh the clauses by."""
    loss = loss or config()
    sums, examples = [], 0
    for batch in batches:
        logits = families.predicting_logits(family, model, batch)
        labels = batch["labels"][0].clone()
        if family not in families.ENCODER_DECODERS:
            labels[0] = -100  # Nothing predicts the first token.
        targets = batch["dloss_targets"]
        if reading:
            targets = {**targets, "token_weight": reading.weights(logits, targets)}
        sums.append(twin.row_terms(logits, labels, targets, 0, loss))
        examples += int(batch["dloss_targets"]["examples"].sum())
    terms = twin.batch_terms(sums, examples)
    return {**terms, "loss": terms["ce"] + twin.added_loss(terms, loss)}


def open_gate(trainer, push, usual):
    """Starts a run as if it had found these findings to be read, and these masses to be usual."""
    gate = trainer._dloss.monitor.gate = ClauseGate(trainer.concepts, trainer.args.device)
    gate._set_push(push)
    gate._usual = gate._usual.new_tensor([[64 * mass for mass in usual], [64.0] * len(usual)])
    return gate


def hand_masses(model, family, batch):
    return reading_twin.grounding_masses(
        families.predicting_logits(family, model, batch), batch["dloss_targets"]
    )


def hand_table_row(model, family, batch):
    """The masses with the row's own picture, and with a grey one."""
    if "pixel_values" not in batch:
        return {}, {}
    grey = {**batch, "pixel_values": torch.full_like(batch["pixel_values"], 1e-3)}
    return hand_masses(model, family, batch), hand_masses(model, family, grey)


def assert_same_table(gate, expected):
    """Processes take a step's rows in turn, so the order is not compared."""
    expected = [[math.log(mass) for side in row for mass in side.values()] for row in expected if row[0]]
    assert gate.table.count == len(expected)
    if expected:
        scores = gate.table.scores()
        rows = zip(scores.with_image, scores.without_image, scores.stated >= 0, strict=True)
        for actual, wanted in zip(
            sorted([*a[known], *b[known]] for a, b, known in rows), sorted(expected), strict=True
        ):
            assert actual == pytest.approx(wanted, abs=1e-3)


def descend(model, loss):
    loss.backward()
    torch.optim.SGD(model.parameters(), lr=LEARNING_RATE).step()
    model.zero_grad()


def hand_step(model, *args, **kwargs):
    terms = hand_terms(model.train(), *args, **kwargs)
    descend(model, terms["loss"])
    return {name: value.item() for name, value in terms.items()}


def weights(model):
    return {name: weight.detach().clone() for name, weight in model.named_parameters()}


def assert_same_weights(actual, expected, gradient_tolerance=1e-5):
    actual, expected = (w if isinstance(w, dict) else weights(w) for w in (actual, expected))
    # The relative part allows for rounding the updated weight itself.
    torch.testing.assert_close(actual, expected, rtol=2e-7, atol=LEARNING_RATE * gradient_tolerance)


def is_fused(trainer):
    return trainer._dloss.step.head.plan.fusion is not None


def logged_key(term):
    return {"loss": "loss", "ce": "ce_loss"}.get(term, f"dloss_{term}")
