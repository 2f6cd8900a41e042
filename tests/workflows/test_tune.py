import json
import shutil
import sys

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from transformers import TrainerCallback

from dloss_hf import DlossError, evaluate_reports
from dloss_hf.cli.main import main
from dloss_hf.cli.run_flags import read_config
from dloss_hf.cli.tune import parse_grid
from dloss_hf.loss.config import DiagnosticLossConfig
from dloss_hf.models.tiny import save_tiny_model
from dloss_hf.workflows.demo.drawings import IMAGE_SIZE, SENTENCES, draw_studies
from dloss_hf.workflows.train.config import RunConfig
from dloss_hf.workflows.tune import search as tune
from dloss_hf.workflows.tune.grid import baseline_trial, default_grid, grid_trials
from tests.evaluation.samples import write_rows
from tests.evaluation.two_processes import run_on_two_processes

SEARCH = ["--grid", "lambda_clause=0.01,3", "--seeds", "0", "1", "--metric", "rouge_l"]
LOW, HIGH = "lambda_clause=0.01", "lambda_clause=3.0"


@pytest.fixture(scope="module")
def config(tmp_path_factory):
    """16 rows to train on, 6 for validation, and 2 test rows whose images do not exist."""
    folder = tmp_path_factory.mktemp("inputs")
    table, rows = folder / "reports.jsonl", draw_studies(folder, train=16, test=8, seed=1)
    for row in rows[16:22]:
        row["split"] = "validation"
    for row in rows[22:]:
        (folder / row["image"]).unlink()
    write_rows(table, rows)
    save_tiny_model(folder / "model", SENTENCES, image_size=IMAGE_SIZE, seed=0)
    settings = {"data": table, "model": folder / "model", "concepts": "chest-xray", "lora_r": 0}
    settings["clause_weighting"] = "flat"  # These runs are too short for the clause term to wait.
    training = {"num_train_epochs": 2, "learning_rate": 0.005, "disable_tqdm": True}
    RunConfig(settings | training).save(folder / "run.yaml")
    return folder / "run.yaml"


def command(config, folder, *flags):
    quick = ["--max-new-tokens", "12", "--metrics", "none"]
    return ["tune", "--config", str(config), "--output-dir", str(folder), *quick, *flags]


@pytest.fixture(scope="module")
def finished(config, tmp_path_factory):
    folder = tmp_path_factory.mktemp("search")
    assert main(command(config, folder, *SEARCH)) == 0
    return folder


@pytest.fixture
def copy(finished, tmp_path):
    return shutil.copytree(finished, tmp_path / "search")


def weights(folder):
    return load_file(folder / "model.safetensors")


def test_the_best_mean_on_the_validation_rows_wins(finished):
    results = json.loads((finished / "results.json").read_text())
    means = {}
    for name in (LOW, HIGH):
        files = [finished / "runs" / name / f"seed-{seed}" / "validation.jsonl" for seed in (0, 1)]
        assert [json.loads(line)["id"] for line in files[0].open()] == list(map(str, range(16, 22)))
        means[name] = sum(evaluate_reports(file, metrics="rouge_l")["rouge_l"] for file in files) / 2
    assert means[LOW] != means[HIGH]
    best = max(means, key=means.get)
    assert results["trials"][0]["name"] == best
    assert results["comparison"]["metrics"]["rouge_l"]["candidate"] == pytest.approx(means[best])
    assert f"lambda_clause={read_config(finished / 'best.yaml').loss.lambda_clause}" == best
    assert "optimistic" in (finished / "comparison.html").read_text()
    assert not list(finished.rglob("checkpoint-*"))


@pytest.mark.parametrize("is_baseline", [False, True])
def test_train_repeats_a_run_from_the_best_config(finished, tmp_path, is_baseline):
    flags = ["--seed", "1", "--output-dir", str(tmp_path), *["--recipe", "cross-entropy"] * is_baseline]
    assert main(["train", "--config", str(finished / "best.yaml"), *flags]) == 0
    results = json.loads((finished / "results.json").read_text())
    name = (results["baseline"] if is_baseline else results["trials"][0])["name"]
    torch.testing.assert_close(weights(tmp_path), weights(finished / "runs" / name / "seed-1"))


def test_an_interrupted_search_resumes_to_the_same_result(config, finished, copy, monkeypatch, capsys):
    run = copy / "runs" / HIGH / "seed-1"
    shutil.rmtree(run)
    prepare, steps = tune.prepare_run, []

    class Stop(TrainerCallback):
        def on_step_end(self, args, state, control, **kwargs):
            steps.append(state.global_step)
            if steps == [1, 2, 3, 4, 5, 6]:
                raise KeyboardInterrupt

    monkeypatch.setattr(tune, "prepare_run", lambda config: prepare(config, callbacks=[Stop()]))
    assert main(command(config, copy, *SEARCH)) == 130
    assert main(command(config, copy, *SEARCH)) == 0
    assert steps == [1, 2, 3, 4, 5, 6, 5, 6, 7, 8]
    torch.testing.assert_close(weights(run), weights(finished / "runs" / HIGH / "seed-1"))
    assert (copy / "results.json").read_text() == (finished / "results.json").read_text()
    assert "lambda_clause=3.0" in capsys.readouterr().out


def test_the_page_holds_reports_only_when_asked(config, copy):
    assert "normal in size" not in (copy / "comparison.html").read_text()
    assert main(command(config, copy, *SEARCH, "--text")) == 0
    assert "normal in size" in (copy / "comparison.html").read_text()


def test_a_run_that_was_stopped_while_writing_is_not_trained_again(config, finished, copy):
    predictions = copy / "runs" / HIGH / "seed-1" / "validation.jsonl"
    written = predictions.read_text()
    predictions.unlink()
    # Without --max-new-tokens, the search keeps the limit that it had.
    assert main(["tune", "--config", str(config), "--output-dir", str(copy), *SEARCH]) == 0
    assert predictions.read_text() == written


def test_a_wider_grid_adds_only_its_new_runs(config, finished, capsys):
    wider = ["--grid", "lambda-clause=1e-2,3.0,1", "--seeds", "1", "--logging-steps", "3", "--dry-run"]
    assert main(command(config, finished, *wider)) == 0
    assert capsys.readouterr().out == "Runs to train: 1.\nlambda_clause=1.0, seed 1\n"


def test_other_settings_or_data_are_refused_unless_overwritten(config, copy, capsys):
    assert main(command(config, copy, *SEARCH, "--learning-rate", "0.1")) == 1
    assert "another learning_rate" in capsys.readouterr().err
    table = config.with_name("reports.jsonl")
    shorter = config.with_name("shorter.jsonl")
    shorter.write_text(table.read_text().partition("\n")[2])
    assert main(command(config, copy, *SEARCH, "--data", str(shorter))) == 1
    assert "another data" in capsys.readouterr().err
    before = (copy / "results.json").read_text(), sorted(copy.glob("runs/*/*/*"))
    assert main(command(config, copy, "--overwrite", "--image-column", "id")) == 1
    assert ((copy / "results.json").read_text(), sorted(copy.glob("runs/*/*/*"))) == before
    assert main(command(config, copy, "--grid", "tau=4", "--data", str(shorter), "--overwrite")) == 0
    assert sorted(path.name for path in (copy / "runs").iterdir()) == ["cross-entropy", "tau=4.0"]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--grid", "lamda_pos=1"], "nearest valid name is 'lambda_pos'"),
        (["--grid", "learning_rate=1"], "no loss setting"),
        (["--grid", "lambda_pos"], "write a setting and its values"),
        (["--grid", "lambda_pos=1,-1"], "0 or more"),
        (["--grid", "pos_pooling=median"], "invalid choice: 'median'"),
        (["--grid", *(f"{name}={'1,' * 40}" for name in ("tau", "lambda_pos"))], "1,600 combinations"),
        (["--seeds", "1", "1"], "given twice"),
        (["--metric", "finding_f1_shuffled"], "cannot be picked by"),
        (["--metric", "green"], "GREEN was asked for"),
        (["--metrics", "radgraph"], "RadGraph-F1 was asked for"),
        (["--push-to-hub"], "pushes no model"),
        (["--recipe", "cross-entropy"], "no default grid"),
    ],
)
def test_a_bad_search_is_refused_before_anything_is_written(
    config, tmp_path, capsys, monkeypatch, flags, message
):
    monkeypatch.setitem(sys.modules, "radeval", None)
    assert main(command(config, tmp_path / "search", *flags)) == 1
    assert message in capsys.readouterr().err
    assert not (tmp_path / "search").exists()


def test_test_rows_never_stand_in_for_validation_rows(config, tmp_path, capsys):
    table = config.with_name("unvalidated.jsonl")
    table.write_text(config.with_name("reports.jsonl").read_text().replace('"validation"', '"test"'))
    flags = command(config, tmp_path, "--data", str(table), "--grid", "tau=4")
    assert main(flags) == 1
    assert "needs validation rows" in capsys.readouterr().err
    assert not list(tmp_path.rglob("*.safetensors"))
    assert main([*flags, "--validation-fraction", "0.25"]) == 0


def test_a_folder_of_other_runs_is_left_alone(config, tmp_path, capsys):
    (tmp_path / "runs").mkdir()
    assert main(command(config, tmp_path, "--overwrite")) == 1
    assert "not from a search" in capsys.readouterr().err


def test_organ_rows_on_features_share_one_store_and_the_best_alone_is_tested(config, tmp_path):
    rows = [json.loads(line) for line in config.with_name("reports.jsonl").read_text().splitlines()]
    for row in rows:
        row["features"] = row.pop("image").replace("images/", "").replace(".png", ".npy")
        np.save(tmp_path / row["features"], np.random.default_rng(row["id"]).random((2, 8), dtype="float32"))
    settings = {"encoder": "features", "organ_rows": True, "concepts": "chest-xray", "max_steps": 2}
    RunConfig(settings | {"data": write_rows(tmp_path / "rows.jsonl", rows)}).save(tmp_path / "run.yaml")
    folder = tmp_path / "search"
    search = command(tmp_path / "run.yaml", folder, "--grid", "tau=4,6")
    assert main([*search, "--test"]) == 0
    results = json.loads((folder / "results.json").read_text())
    assert (results["comparison"]["studies"], results["comparison"]["rows"]) == (6, 18)
    tested = {path.parts[-3]: path for path in folder.rglob("test.jsonl")}
    assert set(tested) == {"cross-entropy", results["trials"][0]["name"]}
    assert {json.loads(line)["id"] for path in tested.values() for line in path.open()} == {"22", "23"}
    assert "optimistic" not in (folder / "test-comparison.html").read_text()
    assert main(search) == 0
    assert not (folder / "test-comparison.html").exists()
    assert main(["train", "--config", str(folder / "best.yaml"), "--output-dir", str(tmp_path / "best")]) == 0
    assert list(tmp_path.rglob("features")) == [folder / "features"]


LEAVES_NO_GLOO_THREAD = """
from pathlib import Path
from dloss_hf.cli.main import main
assert main() == 0
assert not [name for name in Path("/proc/self/task").glob("*/comm") if "gloo_runloop" in name.read_text()]
"""


def test_two_processes_search_together(config, tmp_path):
    run_on_two_processes("-c", LEAVES_NO_GLOO_THREAD, *command(config, tmp_path, "--grid", "tau=4"))
    results = json.loads((tmp_path / "results.json").read_text())
    assert (results["comparison"]["studies"], len(results["trials"])) == (6, 1)
    state = json.loads((tmp_path / "runs" / "tau=4.0" / "seed-42" / "trainer_state.json").read_text())
    assert state["global_step"] == 4  # half of one process's steps


def test_the_default_grid_follows_the_recipe():
    assert default_grid(DiagnosticLossConfig.paper()) == {
        "lambda_pos": [0.0003, 0.001, 0.003],
        "lambda_neg": [0.000075, 0.00025, 0.00075],
    }


def test_a_fit_is_demanded_only_of_the_trials_that_can_have_one():
    config = RunConfig({"fit_projector": True})
    trials = [baseline_trial(config), *grid_trials(config, {"lambda_clause": [0, 4]})]
    assert [trial.config.model.fit_projector for trial in trials] == [False, False, True]


def test_repeats_and_plain_cross_entropy_leave_the_grid():
    paper = RunConfig({"recipe": "paper", "abnormal_weight": 1, "head": "dense"})
    trials = grid_trials(paper, parse_grid(["lambda_pos=0,1,1.0", "lambda_neg=0"]))
    assert [trial.settings for trial in trials] == [{"lambda_neg": 0, "lambda_pos": 1}]
    with pytest.raises(DlossError, match="plain cross-entropy"):
        grid_trials(paper, {"lambda_pos": [0], "lambda_neg": [0]})
    baseline = baseline_trial(paper.replace(abnormal_weight=5)).config.loss
    assert (baseline.needs_targets, baseline.head) == (False, "dense")
