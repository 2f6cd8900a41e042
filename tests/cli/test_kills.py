"""A command that is killed at seeded moments and run again ends as if it had never been."""

import json
import random
import shutil
import signal

import pytest

from dloss_hf import FeatureStore
from tests.workflows import kills, tiny_runs
from tests.workflows.tiny_runs import ENCODER, train_words, words

pytestmark = pytest.mark.skipif(not hasattr(signal, "SIGKILL"), reason="needs SIGKILL")
MOMENTS = 4
ADAPTER = "adapter_model.safetensors"


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return tiny_runs.vision_language_model(tmp_path_factory.mktemp("model"))


def killed_copies(start, command):
    """Yields a copy of the folder `start` after a whole run, and then one for each kill."""
    folder = start.with_name("work")
    status, uses = kills.run(command(shutil.copytree(start, folder)), folder)
    assert status == 0
    yield folder
    for part in range(MOMENTS):
        moment = random.Random(part).randint(part * uses // MOMENTS + 1, (part + 1) * uses // MOMENTS)
        shutil.rmtree(folder)
        assert kills.run(command(shutil.copytree(start, folder)), folder, moment)[0] == -signal.SIGKILL
        yield folder


def check_survives(start, command, result):
    results = []
    for folder in killed_copies(start, command):
        assert not results or kills.run(command(folder), folder)[0] == 0
        results.append(result(folder))
    assert results[1:] == results[:1] * MOMENTS


def test_training(model, tmp_path):
    def command(folder):
        schedule = {
            "max_steps": 5,
            "save_strategy": "steps",
            "save_steps": 2,
            "resume_from_checkpoint": "last",
        }
        return train_words(model=model, data=folder / "reports.csv", output_dir=folder / "o", **schedule)

    def result(folder):
        step = json.loads((folder / "o" / "trainer_state.json").read_text())["global_step"]
        return (
            step,
            (folder / "o" / ADAPTER).read_bytes(),
            sorted(path.name for path in (folder / "o").iterdir()),
        )

    check_survives(tiny_runs.table(tmp_path / "start").parent, command, result)


def test_replacing_a_run(model, tmp_path):
    """At each moment the folder holds one run or the other, or the next command completes the exchange."""
    table = tiny_runs.table(tmp_path / "start")
    flags = {"model": model, "data": table, "save_strategy": "steps", "save_steps": 1}
    assert tiny_runs.train(**flags, output_dir=table.parent / "o") == 0
    assert tiny_runs.train(**flags, output_dir=tmp_path / "new", learning_rate=0.1) == 0
    either = [(folder / ADAPTER).read_bytes() for folder in (table.parent / "o", tmp_path / "new")]

    def command(folder, **how):
        return train_words(**flags, output_dir=folder / "o", learning_rate=0.1, **how or {"overwrite": True})

    for folder in killed_copies(table.parent, command):
        assert kills.run(command(folder, resume_from_checkpoint="last"), folder)[0] == 0
        assert (folder / "o" / ADAPTER).read_bytes() in either


def test_embedding(tmp_path):
    def result(folder):
        store = FeatureStore(folder / "store")
        return {key: store.features(*key).tolist() for key in store.scans}

    def command(folder):
        return words("embed", data=folder / "reports.csv", encoder=ENCODER, out=folder / "store")

    check_survives(tiny_runs.table(tmp_path / "start").parent, command, result)


@pytest.mark.parametrize("reads_features", [False, True])
def test_generating(reads_features, model, tmp_path):
    table, run = tiny_runs.table(tmp_path / "start"), tmp_path / "run"
    assert tiny_runs.train(model=None if reads_features else model, data=table, output_dir=run) == 0

    def command(folder):
        flags = {"split": "all", "batch_size": 2, "max_new_tokens": 4, "trust_remote_code": True}
        return words(
            "generate", model=run, data=folder / "reports.csv", out=folder / "g" / "p.jsonl", **flags
        )

    check_survives(table.parent, command, lambda at: {p.name: p.read_text() for p in (at / "g").iterdir()})
