"""A report model whose features give its findings away, or do not, and its training written by hand."""

import copy
import random

import numpy as np
import torch

from dloss_hf import (
    ConceptVocabulary,
    DiagnosticDataCollator,
    ReportCollator,
    build_report_model,
    diagnostic_loss,
)
from tests.loss import twin
from tests.loss.reading_twin import ReadingTwin
from tests.training import runs

# Each finding's clause, and the rest of its sentence.
SENTENCES = {"effusion": ("There is a small effusion", " here."), "nodule": ("A nodule", " is seen.")}
VOCABULARY = ConceptVocabulary({"chest": {name: [name] for name in (*SENTENCES, "normal")}})
STEP_ROWS, STEPS, FINDINGS_PER_MEASUREMENT = 8, 6, 5
LOSS = runs.config(clause_weighting="evidence", lambda_clause=0.05, lambda_pos=0.1, lambda_neg=0.01)


def rows(count=STEP_ROWS * STEPS, is_blind=False):
    generator, made = random.Random(0), []
    for _ in range(count):
        found = [name for name in SENTENCES if generator.random() < 0.4]
        text = " ".join("".join(SENTENCES[name]) for name in found) or "All is normal."
        shown = [generator.random() < 0.4 if is_blind else name in found for name in SENTENCES]
        made.append({"text": text, "features": np.array([shown], dtype=np.float32), "prompt": "Findings"})
    return made


def build(data):
    """A model that has had a few steps of Adam, since plain descent would take long to make it read."""
    torch.manual_seed(0)
    model, tokenizer = build_report_model(data, small_width=32, small_layers=1)
    loss = runs.config(lambda_grounding=5)
    batch = DiagnosticDataCollator(ReportCollator(tokenizer, model.config), tokenizer, VOCABULARY, loss)(
        data[:48]
    )
    targets, optimizer = batch.pop("dloss_targets"), torch.optim.Adam(model.parameters(), lr=0.01)
    for _ in range(25):
        outputs = model(**batch)
        (outputs.loss + diagnostic_loss(outputs.logits, batch["labels"], targets, loss)).backward()
        optimizer.step()
        optimizer.zero_grad()
    return model, tokenizer


def trainer(model, tokenizer, data, folder, loss=LOSS, **settings):
    given = {"train_dataset": data, "processing_class": tokenizer, "concepts": VOCABULARY}
    given["data_collator"] = ReportCollator(tokenizer, model.config)
    settings = {"max_steps": STEPS, "remove_unused_columns": False, **settings}
    return runs.trainer(model, folder, loss=loss, given=given, **settings)


def by_hand(model, tokenizer, data):
    """Trains a copy one row at a time. Returns it, and each step's reading and clause term."""
    model, reading, history = copy.deepcopy(model), ReadingTwin(FINDINGS_PER_MEASUREMENT, 0.3), []
    collate = DiagnosticDataCollator(ReportCollator(tokenizer, model.config), tokenizer, VOCABULARY, LOSS)
    for start in range(0, STEP_ROWS * STEPS, STEP_ROWS):
        sums = [_row_sums(model, collate, row, reading) for row in data[start : start + STEP_ROWS]]
        terms = twin.batch_terms(sums, STEP_ROWS)
        runs.descend(model, terms["ce"] + twin.added_loss(terms, LOSS))
        reading.end_step()
        history.append((reading.value, terms["clause"].item()))
    return model, history


def _row_sums(model, collate, row, reading):
    batch = collate([row])
    targets, labels = batch.pop("dloss_targets"), batch.pop("labels")[0]
    logits = model(**batch).logits[0].roll(1, dims=0)
    first = int((labels != -100).nonzero()[0])
    targets["token_weight"] = weights = torch.zeros(1, len(labels))

    def tokens_in(text):
        return len(collate.processing_class.encode(text)) if text else 0

    for name, (clause, _) in SENTENCES.items():
        ids = list(collate.token_map.token_ids("chest", name))
        mass = logits[first - 1].double().softmax(0)[ids].sum().item()
        reading.add(name, mass, clause in row["text"])
        if clause in row["text"]:
            before = row["text"][: row["text"].index(clause)]
            span = range(first + tokens_in(before.strip()), first + tokens_in(before + clause))
            for column in (*span, len(labels) - 1):
                weights[0, column] = max(weights[0, column], reading.factor(name, mass))
    return twin.row_terms(logits, labels, targets, 0, LOSS)
