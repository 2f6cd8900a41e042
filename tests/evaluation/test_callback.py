import json
import sys

import pytest
import torch
from datasets import Dataset
from transformers import Trainer, TrainerCallback

import dloss_hf
from dloss_hf import DlossError, ReportScoresCallback, evaluate_reports
from tests.evaluation import toy_training
from tests.evaluation.toy_training import ROWS, generate, toy_trainer, train_until_no_better
from tests.evaluation.two_processes import run_on_two_processes


def copy_reference(model, rows):
    return [row["text"] for row in rows]


def add_scores(trainer, rows=ROWS, write=copy_reference, **settings):
    trainer.add_callback(ReportScoresCallback(trainer, rows, write, **{"concepts": "chest-xray"} | settings))
    return trainer


class Tracker(TrainerCallback):
    def __init__(self):
        self.seen = []

    def on_log(self, args, state, control, logs, **kwargs):
        self.seen += [(state.global_step, logs["eval_finding_f1"])] if "eval_finding_f1" in logs else []


@pytest.mark.parametrize("diagnostic", [False, True], ids=["Trainer", "DiagnosticTrainer"])
def test_trackers_best_model_and_early_stopping_see_the_scores(tmp_path, diagnostic):
    tracker = Tracker()
    trainer = train_until_no_better(
        tmp_path,
        kind=dloss_hf.DiagnosticTrainer if diagnostic else Trainer,
        keywords={"callbacks": [tracker]} | ({"concepts": "chest-xray"} if diagnostic else {}),
    )
    best_step = next(step for step, f1 in tracker.seen if f1 == 1)
    assert trainer.state.best_metric == 1
    assert trainer.state.best_model_checkpoint.endswith(f"checkpoint-{best_step}")
    assert trainer.state.global_step == best_step + 20 < 200
    assert [step for step, _ in tracker.seen] == list(range(10, best_step + 21, 10))


def test_scores_are_those_of_evaluate(tmp_path):
    written = ["Small effusion." if row["id"] % 2 else row["text"] for row in ROWS]
    trainer = add_scores(toy_trainer(tmp_path), write=lambda _, rows: [written[row["id"]] for row in rows])
    logged = trainer.evaluate()
    expected = evaluate_reports(
        written, [row["text"] for row in ROWS], concepts="chest-xray", metrics="bleu4,rouge_l,cider"
    )
    assert 0 < expected["finding_f1"] < 1
    for name in ("finding_f1", "finding_f1_shuffled", "finding_recall", "rouge_l", "cider", "distinct_share"):
        assert logged[f"eval_{name}"] == pytest.approx(expected[name])


def test_training_is_unchanged_even_when_generation_samples(tmp_path):
    def sample(model, rows):
        assert not model.training
        return [str(torch.rand(1)) for _ in rows]

    plain = toy_trainer(tmp_path)
    plain.train()
    watched = add_scores(toy_trainer(tmp_path), write=sample)
    watched.train()
    torch.testing.assert_close(watched.model.state_dict(), plain.model.state_dict(), rtol=0, atol=0)


def test_several_evaluation_sets_are_scored_once_and_other_prefixes_never(tmp_path):
    tracker = Tracker()
    sets = {"inside": ROWS[:4], "outside": ROWS[4:]}
    trainer = add_scores(toy_trainer(tmp_path, keywords={"eval_dataset": sets, "callbacks": [tracker]}))
    assert trainer.evaluate()["eval_finding_f1"] == 1
    assert "eval_finding_f1" not in trainer.evaluate(ROWS, metric_key_prefix="test")
    assert len(tracker.seen) == 1


def test_a_dataset_with_repeated_ids_and_a_reference_function(tmp_path):
    rows = Dataset.from_list([{"id": 1, "turns": ["Describe it.", row["text"]]} for row in ROWS])
    trainer = add_scores(
        toy_trainer(tmp_path),
        rows,
        lambda _, batch: ["Mild cardiomegaly."] * len(batch),
        reference=lambda row: row["turns"][-1],
    )
    assert trainer.evaluate()["eval_finding_precision"] == pytest.approx(3 / 11)


def test_collapse_is_said_once_without_the_text(tmp_path, caplog):
    add_scores(toy_trainer(tmp_path), write=lambda _, rows: ["Quite unremarkable."] * len(rows)).train()
    assert caplog.text.count("seems to have collapsed") == 1
    assert "unremarkable" not in caplog.text


def test_an_invented_finding_and_invented_comparisons_are_reported(tmp_path, caplog):
    rows = [{"text": "The lungs are clear."}] * 16
    trainer = add_scores(toy_trainer(tmp_path), rows, lambda _, batch: ["Stable pneumothorax."] * len(batch))
    assert trainer.evaluate()["eval_prior_study_share"] == 1
    assert "pneumothorax (pleura) in 16 reports against 0" in caplog.text


def test_the_deciding_text_metric_is_added(tmp_path):
    trainer = add_scores(toy_trainer(tmp_path, metric_for_best_model="eval_rouge_l"), metrics="none")
    assert trainer.evaluate()["eval_rouge_l"] == 1


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"metrics": ["green"]}, "GREEN was asked for, but cannot be computed.*--trust-remote-code"),
        ({"metrics": "green", "trust_remote_code": True}, "GREEN was asked for.*'clinical' extra"),
        ({"metrics": "radgraph_f1"}, "RadGraph-F1 was asked for.*'clinical' extra"),
        ({"reference": "report"}, "row 1: there is no 'report'"),
        ({"rows": [*ROWS, {"text": " "}]}, "row 12: the 'reference' is missing"),
        ({"rows": [{"text": "Clear.", "organ": "gizzard"}]}, "row 1: .*gizzard"),
        ({"rows": []}, "no rows"),
        ({"rows": iter(ROWS)}, "list or dataset"),
        ({"batch_size": 0}, "at least 1"),
        ({"write": lambda _, rows: torch.zeros(len(rows), 3)}, "one string for each row"),
        ({"write": lambda _, rows: "x"}, "one string for each row"),
    ],
)
def test_faults_are_found_before_the_first_step(tmp_path, monkeypatch, settings, message):
    monkeypatch.setitem(sys.modules, "radeval", None)
    trainer = toy_trainer(tmp_path)
    with pytest.raises(DlossError, match=message):
        add_scores(trainer, **settings).train()
    assert trainer.state.global_step == 0


@pytest.mark.parametrize(
    ("metric", "concepts", "message"),
    [("finding_f2", "chest-xray", "nearest valid name is 'finding_f1'"), ("finding_f1", None, "vocabulary")],
)
def test_a_deciding_metric_that_will_not_be_logged_is_refused(tmp_path, metric, concepts, message):
    with pytest.raises(DlossError, match=message):
        add_scores(toy_trainer(tmp_path, metric_for_best_model=metric), write=generate, concepts=concepts)


def test_two_processes_share_the_rows_and_stop_together(tmp_path):
    run_on_two_processes(toy_training.__file__, str(tmp_path))
    first, second = (json.loads((tmp_path / f"{rank}.json").read_text()) for rank in "01")
    assert first["steps"] == second["steps"] < 200
    assert first["seen"] == [[0, 1, 2, 3], [8, 9, 10]]
    assert second["seen"][0] == [4, 5, 6, 7]
    for result in (first, second):
        assert result["metrics"]["eval_finding_recall"] == pytest.approx(7 / 9)
        assert result["metrics"]["eval_empty_share"] == pytest.approx(2 / 11)
        assert "GREEN was asked for" in result["refusal"]
