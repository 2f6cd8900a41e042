"""What a store remembers of its scans' whole files, and of an encoder function."""

import json
import shutil
from pathlib import Path

import pytest

from dloss_hf import FeatureStore
from dloss_hf.cli.main import main
from tests.released.ready_features import write_table

HERE = Path(__file__).parent


@pytest.mark.parametrize("status", [0, 1], ids=["same files", "another checksum"])
def test_stored_checksums_are_still_compared(tmp_path, status):
    store = shutil.copytree(HERE / "feature-store-v1", tmp_path / "store")
    saved = json.loads((HERE / "checksums-v1.json").read_text())
    saved["scans"]["007::liver"][1] += "0" * status
    (store / "checksums.json").write_text(json.dumps(saved))
    assert main(["embed", str(write_table(tmp_path)), "--encoder", "features", "--out", str(store)]) == status


def test_a_function_keeps_the_digest_that_stores_and_models_have_recorded(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("huggingface_hub.constants.HF_HOME", str(tmp_path))
    Path("e.py").write_text('def encode(image):\n    return [image.width / 2, len(f"{image.height:03d}")]\n')
    Path("a.pgm").write_text("P2 1 1 255 0")
    Path("t.csv").write_text("id,image\na,a.pgm\n")
    assert main(["embed", "t.csv", "--encoder", "e.py:encode", "--out", "store"]) == 0
    assert FeatureStore("store").record["weights"] == "aa4bfe884fd31c68"
