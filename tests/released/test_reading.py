"""`reading-v2` holds the clause term's files from step 15 of a run on 320 drawn pictures of nodules."""

import shutil
from pathlib import Path

import pytest
from safetensors.numpy import load_file

from tests.training import drawn

RELEASED = Path(__file__).with_name("reading-v2")


@pytest.mark.filterwarnings("ignore:The clause term never started")
def test_a_second_version_reading_resumes_whole(tmp_path, capsys):
    data, saving = drawn.rows(48, seed=1), {"save_strategy": "steps", "save_steps": 1}
    drawn.trainer(data, tmp_path, max_steps=1, **saving).train()
    shutil.copytree(RELEASED, tmp_path / "checkpoint-1", dirs_exist_ok=True)
    drawn.trainer(data, tmp_path, max_steps=3, **saving).train(tmp_path / "checkpoint-1")

    assert "By step 2 the model reads nodule. " in capsys.readouterr().out
    then, now = (load_file(f / "dloss_scores.safetensors") for f in (RELEASED, tmp_path / "checkpoint-2"))
    assert (then["count"], now["count"]) == (240, 256)
    for name in ("with_image", "without_image", "stated", "keys"):
        assert (now[name][:240] == then[name]).all()
