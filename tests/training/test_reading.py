import re

import pytest
import torch

from dloss_hf import DiagnosticLossConfig, ReportCollator
from dloss_hf.loss import reading
from tests.training import families, runs, seeing


@pytest.fixture
def short_measurements(monkeypatch):
    monkeypatch.setattr(reading, "FINDINGS_PER_MEASUREMENT", seeing.FINDINGS_PER_MEASUREMENT)


def steps_of(trainer):
    return [entry for entry in trainer.state.log_history if "loss" in entry]


@pytest.mark.usefixtures("short_measurements")
@pytest.mark.parametrize(("batch", "head"), [(8, "fused"), (2, "dense"), (1, "fused")])
def test_clauses_are_weighed_by_the_evidence_as_by_hand(batch, head, tmp_path, capsys):
    data = seeing.rows()
    model, tokenizer = seeing.build(data)
    expected, history = seeing.by_hand(model, tokenizer, data)
    loss = DiagnosticLossConfig.from_dict({**seeing.LOSS.to_dict(), "head": head})
    window = {"per_device_train_batch_size": batch, "gradient_accumulation_steps": 8 // batch}
    trainer = seeing.trainer(model, tokenizer, data, tmp_path, loss, **window)
    trainer.train()

    assert history[0][1] == 0 < history[-1][1]
    for logged, (value, clause) in zip(steps_of(trainer), history, strict=True):
        assert (logged.get("dloss_reading"), logged["dloss_clause"]) == pytest.approx(
            (value, clause), abs=2e-3
        )
    runs.assert_same_weights(model, expected, gradient_tolerance=1e-3)
    said = capsys.readouterr().out
    assert "The clause term waits" in said
    assert said.count("The clause term is on") == 1


@pytest.mark.usefixtures("short_measurements")
@pytest.mark.parametrize("step", [3, 4])
def test_a_resumed_run_goes_on_with_its_reading(step, tmp_path):
    data, weights = seeing.rows(), []
    for checkpoint in (None, tmp_path / f"checkpoint-{step}"):
        model, tokenizer = seeing.build(data)
        seeing.trainer(model, tokenizer, data, tmp_path, save_strategy="steps", save_steps=1).train(
            checkpoint
        )
        weights.append(runs.weights(model))
    runs.assert_same_weights(*weights)


@pytest.mark.filterwarnings("ignore:The clause term never started")
def test_the_log_says_when_the_clause_term_stops(tmp_path, monkeypatch, capsys):
    values = iter([0.5, 0.1, 0.1, 0.5])
    monkeypatch.setattr(reading.Reading, "end_step", lambda self, _: self.value.fill_(next(values, 0.5)))
    data = seeing.rows()
    seeing.trainer(*seeing.build(data), data, tmp_path, max_steps=4).train()
    said = re.findall(r"By step (\d) .*The clause term (is on|waits again)", capsys.readouterr().out)
    assert said == [("1", "is on"), ("2", "waits again"), ("4", "is on")]


def test_a_model_that_cannot_see_the_findings_never_gets_the_clause_term(tmp_path):
    data = seeing.rows(1920, is_blind=True)
    trainer = seeing.trainer(
        *seeing.build(data), data, tmp_path, max_steps=30, per_device_train_batch_size=64
    )
    with pytest.warns(UserWarning, match="did not learn to read the image"):
        trainer.train()
    assert len({entry["dloss_reading"] for entry in steps_of(trainer) if "dloss_reading" in entry}) > 2
    assert not any(entry["dloss_clause"] for entry in steps_of(trainer))


def test_a_run_too_short_to_measure_says_so_and_evaluation_does_not_wait(tmp_path):
    data = seeing.rows()
    trainer = seeing.trainer(*seeing.build(data), data, tmp_path, max_steps=1)
    with pytest.warns(UserWarning, match="too short to tell"):
        trainer.train()
    assert steps_of(trainer)[0]["dloss_clause"] == 0 < trainer.evaluate(data)["eval_dloss_clause"]


@pytest.mark.filterwarnings("error:The clause term never started")
@pytest.mark.parametrize("family", ["llama", "t5"])
def test_without_a_grounding_position_clauses_are_flat_from_the_start(family, tmp_path, capsys):
    model, expected = families.build(family), families.build(family)
    runs.trainer(model, tmp_path, family, loss=runs.config(clause_weighting="evidence")).train()
    assert runs.hand_step(expected, family)["clause"] > 0
    runs.assert_same_weights(model, expected)
    assert "cannot wait for it" in capsys.readouterr().out


def test_the_log_counts_the_answers_whose_clauses_cannot_wait(tmp_path, capsys):
    data = seeing.rows(16)
    model, tokenizer = seeing.build(data)

    def two_turns(rows):
        batch = ReportCollator(tokenizer, model.config)(rows)
        for name in ("input_ids", "attention_mask", "labels"):
            batch[name] = batch[name].repeat(1, 2)
        batch["placeholder_mask"] = torch.cat([mask := batch["placeholder_mask"], torch.zeros_like(mask)], 1)
        return batch

    given = {"train_dataset": data, "processing_class": tokenizer, "concepts": seeing.VOCABULARY}
    given["data_collator"] = two_turns
    trainer = runs.trainer(
        model, tmp_path, loss=seeing.LOSS, given=given, max_steps=1, remove_unused_columns=False
    )
    with pytest.warns(UserWarning, match="too short to tell"):
        trainer.train()
    assert "It cannot wait in 16 of 32 sampled answers" in capsys.readouterr().out
