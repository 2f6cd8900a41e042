"""Version 2 of `dloss_run.json` and version 1 of `dloss_training.json`, from a run on the four organ rows."""

import shutil
from pathlib import Path

import pytest

from dloss_hf.cli.main import main
from dloss_hf.files.tables import write_jsonl
from tests.released.test_run import LEARNT
from tests.workflows.tiny_runs import read_jsonl

HERE = Path(__file__).parent


@pytest.fixture
def flags(tmp_path):
    """Those files beside the weights of `run-v1`."""
    shutil.copytree(HERE / "run-v2", shutil.copytree(HERE / "run-v1", tmp_path / "run"), dirs_exist_ok=True)
    store = shutil.copytree(HERE / "feature-store-v1", tmp_path / "store")
    rows = [
        {key: row[key] for key in row if key != "split"} for row in read_jsonl(HERE / "organ-rows-v1.jsonl")
    ]
    write_jsonl(tmp_path / "rows.jsonl", rows)
    return ["--data", str(tmp_path / "rows.jsonl"), "--features", str(store)]


def test_generate_knows_the_training_rows_and_needs_only_the_shared_file(flags, tmp_path, capsys):
    words = ["generate", "--model", str(tmp_path / "run"), "--out", str(tmp_path / "p.jsonl"), *flags]
    assert main(words) == 1
    assert "Every row is a training row" in capsys.readouterr().err
    (tmp_path / "run" / "dloss_training.json").unlink()
    assert main(words) == 0
    assert [row["prediction"] for row in read_jsonl(tmp_path / "p.jsonl")] == LEARNT


def test_a_resume_knows_the_rows_again(flags, tmp_path, capsys):
    flags += ["--concepts", "abdominal-ct", "--prompt", "Describe the {organ}.", "--max-steps", "1"]
    flags += ["--projector", "mlp", "--small-width", "32", "--small-layers", "1"]
    flags += ["--output-dir", str(tmp_path / "run"), "--resume-from-checkpoint", "last"]
    assert main(["train", *flags, "--seed", "1"]) == 1
    assert "seed 42, not 1" in capsys.readouterr().err
    assert main(["train", *flags]) == 0
    assert "is left as it is" in capsys.readouterr().out


def test_weights_of_another_shape_are_one_message_where_no_settings_were_recorded(flags, tmp_path, capsys):
    (tmp_path / "run" / "dloss_training.json").unlink()
    flags += ["--concepts", "abdominal-ct", "--prompt", "Describe the {organ}.", "--max-steps", "1"]
    flags += ["--output-dir", str(tmp_path / "run"), "--resume-from-checkpoint", "last"]
    assert main(["train", *flags, "--projector", "mlp"]) == 1
    assert "does not fit this run's model" in capsys.readouterr().err
