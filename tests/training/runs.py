"""A step through a trainer, and the same step written by hand."""

import torch
from transformers import Seq2SeqTrainingArguments

from dloss_hf import DiagnosticDataCollator, DiagnosticLossConfig, DiagnosticTrainer
from tests.loss import twin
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


def hand_terms(model, family="llama", rows=families.ROWS, loss=None, collator=None):
    """Every row goes through the model alone, without padding."""
    loss = loss or config()
    collator = collator or families.Collator(family)
    collate = DiagnosticDataCollator(collator, families.tokenizer(), "chest-xray", loss)
    return terms_of_batches(model, [collate([row]) for row in rows], family, loss)


def terms_of_batches(model, batches, family="llama", loss=None):
    loss = loss or config()
    sums, examples = [], 0
    for batch in batches:
        logits = families.predicting_logits(family, model, batch)
        labels = batch["labels"][0].clone()
        if family not in families.ENCODER_DECODERS:
            labels[0] = -100  # Nothing predicts the first token.
        sums.append(twin.row_terms(logits, labels, batch["dloss_targets"], 0, loss))
        examples += int(batch["dloss_targets"]["examples"].sum())
    terms = twin.batch_terms(sums, examples)
    return {**terms, "loss": terms["ce"] + twin.added_loss(terms, loss)}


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
