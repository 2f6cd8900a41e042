"""Drawn pictures with three findings, of which a test chooses what the picture and the prompt give away."""

import copy
import math
import random
from functools import cache

import pytest
import torch
import transformers as hf
from torch.nn.utils.rnn import pad_sequence

from dloss_hf import (
    ConceptVocabulary,
    DiagnosticDataCollator,
    DiagnosticLossConfig,
    DiagnosticTrainer,
    diagnostic_loss,
)
from dloss_hf.models.tiny_tokenizer import train_tokenizer
from tests.loss import reading_twin
from tests.training import families, runs
from tests.training.families import ASSISTANT, END, IMAGE, PAD, USER

FINDINGS = ("effusion", "nodule", "fracture")
VOCABULARY = ConceptVocabulary({"chest": {name: [name] for name in (*FINDINGS, "normal")}})


def report(found):
    return " ".join(f"There is a {name}." for name in found) or "The chest is normal."


@cache
def tokenizer():
    return train_tokenizer([report(FINDINGS), report([]), "Findings? Known: none"] * 2)


def rows(count, shown=(), marks_abnormal=False, leaks=False, is_exclusive=False, seed=0):
    """`shown` findings each brighten a corner of their own. Any finding brightens the fourth, if it marks."""
    generator, noise, made = random.Random(seed), torch.Generator().manual_seed(seed), []
    for _ in range(count):
        found = [name for name in FINDINGS if generator.random() < 0.2]
        found = [generator.choice(found)] if found and is_exclusive else found
        pixels = 0.3 * torch.randn(3, 16, 16, generator=noise)
        lit = [name in found and name in shown for name in FINDINGS] + [marks_abnormal and bool(found)]
        for corner, is_lit in enumerate(lit):
            pixels[corner % 3, corner // 2 * 8 :, corner % 2 * 8 :][:8, :8] += 2.0 * is_lit
        prompt = f"Known: {' '.join(found) or 'none'} Findings?" if leaks else "Findings?"
        made.append({"pixels": pixels, "prompt": prompt, "report": report(found)})
    return made


def collate(chosen):
    encode = tokenizer().encode
    prompts = [[USER, *[IMAGE] * 4, *encode(f" {row['prompt']}"), END, ASSISTANT] for row in chosen]
    answers = [[*encode(f" {row['report']}"), END] for row in chosen]
    ids = [torch.tensor(prompt + answer) for prompt, answer in zip(prompts, answers, strict=True)]
    labels = [torch.tensor([-100] * len(p) + a) for p, a in zip(prompts, answers, strict=True)]
    return {
        "input_ids": pad_sequence(ids, True, PAD),
        "attention_mask": pad_sequence([torch.ones_like(row) for row in ids], True),
        "labels": pad_sequence(labels, True, -100),
        "pixel_values": torch.stack([row["pixels"] for row in chosen]),
    }


def stock_model(**settings):
    return families.build("llava", hidden_size=32, intermediate_size=64, initializer_range=0.05, **settings)


def trainer(data, folder, seed=0, collator=collate, model=None, given=None, **settings):
    model = model or stock_model()
    hf.set_seed(seed)
    settings = {
        **{"optim": "adamw_torch", "learning_rate": 5e-3, "max_grad_norm": 1.0, "max_steps": -1},
        **{"num_train_epochs": 1, "per_device_train_batch_size": 16, "logging_steps": 10, "seed": seed},
        **settings,
    }
    return DiagnosticTrainer(
        model=model,
        args=runs.arguments(folder, **settings),
        train_dataset=data,
        data_collator=collator,
        processing_class=tokenizer(),
        concepts=VOCABULARY,
        **{"diagnostic_config": DiagnosticLossConfig(), **(given or {})},
    )


def _batches(data):
    return [DiagnosticDataCollator(collate, tokenizer(), VOCABULARY)([row]) for row in data]


def apparent_auroc(model, data):
    """How well the masses at the grounding position tell each finding's rows, however that was learnt."""
    masses = [runs.hand_masses(model.eval(), "llava", batch) for batch in _batches(data)]
    sides = [
        [
            [
                (math.log(own[index]), 1)
                for own, row in zip(masses, data, strict=True)
                if (name in row["report"]) == side
            ]
            for side in (True, False)
        ]
        for index, name in enumerate(FINDINGS)
    ]
    return min(reading_twin.auroc(*pair) for pair in sides)


def _grounded_model(data):
    """After a few steps of Adam, since a random model's masses are too small to weigh any clause."""
    model, batch = families.build("llava"), DiagnosticDataCollator(collate, tokenizer(), VOCABULARY)(data)
    targets, optimizer = batch.pop("dloss_targets"), torch.optim.Adam(model.parameters(), lr=0.02)
    for _ in range(15):
        outputs = model(**batch)
        (outputs.loss + diagnostic_loss(outputs.logits, batch["labels"], targets)).backward()
        optimizer.step()
        optimizer.zero_grad()
    return model


def assert_trains_as_by_hand(folder, head="auto", leaks=False, weights_of=runs.weights, **settings):
    """Three steps of 8 rows, with a fixed judgement of what is read and a usual mass that moves."""
    data, push, usual = rows(24, ["nodule"], leaks=leaks, seed=1), [1.0, 0.5, 0.0, 0.0], [0.0] * 4
    loss = runs.config(clause_weighting="evidence", lambda_clause=0.1, head=head)
    expected = _grounded_model(data)
    model = copy.deepcopy(expected)
    twin, table, clauses = reading_twin.ReadingTwin(push, usual), [], []
    for start in (0, 8, 16):
        batches = _batches(data[start : start + 8])
        table += [runs.hand_table_row(expected, "llava", batch) for batch in batches]
        terms = runs.terms_of_batches(expected, batches, "llava", loss, twin)
        runs.descend(expected, terms["loss"])
        twin.end_step()
        clauses.append(terms["clause"].item())

    given = {
        "train_dataset": data,
        "data_collator": collate,
        "processing_class": tokenizer(),
        "concepts": VOCABULARY,
    }
    trained = runs.trainer(model, folder, loss=loss, given=given, max_steps=3, **settings)
    gate = runs.open_gate(trained, push, usual)
    trained.train()
    assert all(clauses)
    assert [entry["dloss_clause"] for entry in trained.state.log_history[:3]] == pytest.approx(
        clauses, rel=1e-3
    )
    runs.assert_same_weights(weights_of(model), expected, gradient_tolerance=1e-4)
    runs.assert_same_table(gate, table)
