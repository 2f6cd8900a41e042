import pytest
import torch
from transformers import Trainer

from dloss_hf import ConceptVocabulary, DiagnosticDataCollator, DiagnosticLossConfig, DlossError
from tests.loss.reading_twin import ReadingTwin
from tests.training import families, runs

# They change the length or, as BLIP-2 and Gemma3 used to, compute cross-entropy inline.
NEED_LOGITS = ["git", "splicing", *["blip2", "gemma3"] * families.IS_OLD]


@pytest.mark.parametrize("lora", [False, True], ids=["full", "lora"])
@pytest.mark.parametrize("family", families.sound(families.FAMILIES))
def test_both_heads_take_the_hand_written_step(family, lora, tmp_path):
    expected = families.build(family, lora)
    before = runs.weights(expected)
    terms = runs.hand_step(expected, family)
    assert max((before[name] - new).abs().max() for name, new in runs.weights(expected).items()) > 1e-3

    for head in ("auto", "dense"):
        model = families.build(family, lora)
        trainer = runs.trainer(
            model,
            tmp_path,
            family,
            loss=runs.config(head=head),
            per_device_train_batch_size=2,
            gradient_accumulation_steps=4,
        )
        trainer.train()
        runs.assert_same_weights(model, expected)
        assert trainer.state.log_history[0]["loss"] == pytest.approx(terms["loss"], abs=1e-4)
        assert runs.is_fused(trainer) == (head == "auto" and family not in NEED_LOGITS)


@pytest.mark.parametrize("family", families.sound(families.FAMILIES))
def test_the_default_weighting_takes_the_hand_written_step(family, tmp_path):
    count = sum(map(len, ConceptVocabulary.from_pretrained("chest-xray").organs.values()))
    push, usual = [(1 + index % 4) / 4 for index in range(count)], [0.0] * count
    loss, expected = runs.config(clause_weighting="evidence"), families.build(family, lora=True)
    collate = DiagnosticDataCollator(families.Collator(family), families.tokenizer(), "chest-xray", loss)
    table = [runs.hand_table_row(expected, family, collate([row])) for row in families.ROWS]
    terms = runs.hand_step(expected, family, loss=loss, reading=ReadingTwin(push, usual))
    assert (terms["clause"] > 0) == (family in set(families.IMAGE_TOKENS) - set(families.ENCODER_DECODERS))

    model = families.build(family, lora=True)
    trainer = runs.trainer(model, tmp_path, family, loss=loss, **runs.IN_FOURS)
    gate = runs.open_gate(trainer, push, usual)
    trainer.train()
    runs.assert_same_weights(model, expected)
    runs.assert_same_table(gate, table)


@pytest.mark.parametrize("family", families.SHIFT_TWICE)
def test_a_release_that_shifts_the_labels_twice_is_refused(family, tmp_path):
    with pytest.raises(DlossError, match="shifts its labels twice"):
        runs.trainer(families.build(family), tmp_path, family).train()


@pytest.mark.parametrize("accumulation", [1, 2, 4])
@pytest.mark.parametrize("family", ["llama", "llava", "t5"])
def test_accumulation_changes_neither_the_step_nor_the_log(family, accumulation, tmp_path):
    expected, model = families.build(family), families.build(family)
    terms = runs.hand_step(expected, family)
    split = {"per_device_train_batch_size": 8 // accumulation, "gradient_accumulation_steps": accumulation}
    trainer = runs.trainer(model, tmp_path, family, **split)
    trainer.train()
    runs.assert_same_weights(model, expected)
    log = trainer.state.log_history[0]
    assert log["ce_loss"] == pytest.approx(terms["ce"], abs=1e-4)
    for name in ("pos", "neg", "clause", "grounding"):
        assert log[f"dloss_{name}"] == pytest.approx(terms[name], abs=1e-4)
    assert log["dloss_coverage"] == 6 / 8
    assert (terms["grounding"] > 0) == (family == "llava")


@pytest.mark.parametrize("head", ["fused", "dense"])
@pytest.mark.parametrize("family", ["llama", "llava"])
def test_without_lambdas_it_is_the_stock_trainer(family, head, tmp_path):
    expected, model = families.build(family), families.build(family)
    settings = {"per_device_train_batch_size": 4, "gradient_accumulation_steps": 2, "max_steps": 2}
    args = runs.arguments(tmp_path, remove_unused_columns=False, **settings)
    Trainer(expected, args, families.Collator(family), families.ROWS).train()
    loss = DiagnosticLossConfig.cross_entropy_only(head=head)
    runs.trainer(model, tmp_path, family, loss=loss, **settings).train()
    runs.assert_same_weights(model, expected)


def test_the_heads_agree_over_fifty_steps(tmp_path):
    results = []
    for head in ("fused", "dense"):
        model = families.build("llava", lora=True)
        settings = {"max_steps": 50, "per_device_train_batch_size": 3, "learning_rate": 0.01}
        trainer = runs.trainer(model, tmp_path, "llava", loss=runs.config(head=head), **settings)
        trainer.train()
        results.append((runs.weights(model), [log["loss"] for log in trainer.state.log_history[:50]]))
    torch.testing.assert_close(results[0][0], results[1][0], rtol=0, atol=1e-5)
    assert results[0][1] == pytest.approx(results[1][1], rel=1e-5)
