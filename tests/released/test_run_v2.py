"""Version 2 of `dloss_run.json` and version 1 of `dloss_training.json`, from a run on the four organ rows."""

import shutil
from pathlib import Path

import pytest

from dloss_hf.cli.main import main
from tests.workflows.tiny_runs import read_jsonl

HERE = Path(__file__).parent


@pytest.fixture
def flags(tmp_path):
    """Those files beside the weights of `run-v1`."""
    shutil.copytree(HERE / "run-v2", shutil.copytree(HERE / "run-v1", tmp_path / "run"), dirs_exist_ok=True)
    store = shutil.copytree(HERE / "feature-store-v1", tmp_path / "store")
    return ["--data", str(HERE / "organ-rows-v1.jsonl"), "--features", str(store)]


@pytest.mark.parametrize("is_from_the_hub", [False, True])
def test_generate_reads_them(flags, tmp_path, is_from_the_hub):
    if is_from_the_hub:
        (tmp_path / "run" / "dloss_training.json").unlink()
    assert (
        main(["generate", "--model", str(tmp_path / "run"), "--out", str(tmp_path / "p.jsonl"), *flags]) == 0
    )
    written = [row["prediction"] for row in read_jsonl(tmp_path / "p.jsonl")]
    assert written == ["The liver is normal.", "There is splenomegaly."]


def test_a_resume_knows_the_rows_again(flags, tmp_path, capsys):
    flags += ["--concepts", "abdominal-ct", "--prompt", "Describe the {organ}.", "--max-steps", "1"]
    flags += ["--projector", "mlp", "--small-width", "32", "--small-layers", "1"]
    flags += ["--output-dir", str(tmp_path / "run"), "--resume-from-checkpoint", "last"]
    assert main(["train", *flags, "--seed", "1"]) == 1
    assert "seed 42, not 1" in capsys.readouterr().err
    assert main(["train", *flags]) == 0
    assert "is left as it is" in capsys.readouterr().out
