"""A store of two shards, from two runs of `dloss-hf embed`."""

import shutil
from pathlib import Path

import datasets

from dloss_hf import FeatureStore
from dloss_hf.cli.main import main
from tests.released.ready_features import KEYS, vectors, write_table

STORE = Path(__file__).with_name("feature-store-v1")


def expected(keys):
    return {key: vectors(number).tolist() for number, key in enumerate(keys)}


def test_it_opens_here_and_in_datasets():
    store = FeatureStore(STORE)
    assert {key: store.features(*key).tolist() for key in KEYS} == expected(KEYS)
    rows = datasets.load_from_disk(str(STORE))
    assert {(row["id"], row["organ"]): row["features"] for row in rows} == expected(KEYS)


def test_it_knows_its_scans_again_and_takes_a_new_one(tmp_path, capsys):
    copy, keys = shutil.copytree(STORE, tmp_path / "store"), [*KEYS, ("009", "liver")]
    assert main(["embed", str(write_table(tmp_path, keys)), "--encoder", "features", "--out", str(copy)]) == 0
    assert "Embedded 1 scans, and 4 were already done" in capsys.readouterr().out
    assert {key: FeatureStore(copy).features(*key).tolist() for key in keys} == expected(keys)
