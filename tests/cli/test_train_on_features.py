"""`train` and `generate` on frozen features."""

import shutil
import socket
import subprocess
import sys

import huggingface_hub.constants
import numpy as np
import pytest
import torch
from safetensors.torch import load_file

from dloss_hf.cli.main import main
from dloss_hf.files.tables import write_jsonl
from dloss_hf.imaging.store import FeatureStore
from dloss_hf.workflows.phantom import write_phantoms
from dloss_hf.workflows.presets import PRESET_NAMES
from tests.loopback_hub import loopback_hub
from tests.training import families
from tests.workflows import tiny_runs
from tests.workflows.tiny_runs import (
    ABNORMAL,
    ENCODER,
    NORMAL,
    generate,
    logged,
    read_jsonl,
    train,
    write_csv,
)

WEIGHTS = "model.safetensors"


@pytest.fixture(autouse=True)
def _own_list_of_trusted_encoders(tmp_path, monkeypatch):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HOME", str(tmp_path / "home"))


@pytest.fixture
def rows(tmp_path):
    return tiny_runs.rows(tmp_path)


@pytest.fixture
def table(tmp_path, rows):
    return write_csv(tmp_path / "reports.csv", rows)


def embed(table, out, encoder=ENCODER, *flags):
    assert main(["embed", str(table), "--encoder", encoder, "--out", str(out), *flags]) == 0
    return out


def without(rows, column):
    return [{name: cell for name, cell in row.items() if name != column} for row in rows]


def test_a_config_embeds_trains_and_then_reads_new_images(table, tmp_path):
    config = tmp_path / "run.yaml"
    config.write_text(
        f"encoder: {ENCODER}\nconcepts: chest-xray\norgan_rows: true\nundescribed_organs: empty\n"
    )
    flags = {"config": config, "encoder": None, "concepts": None, "max_steps": 100, "learning_rate": 1e-2}
    assert train(data=table, output_dir=tmp_path / "o", **flags) == 0
    assert {scan for scan, _ in FeatureStore(tmp_path / "o" / "features").scans} == {
        f"{n:03d}" for n in range(10)
    }
    shutil.rmtree(tmp_path / "o" / "features")
    new = write_csv(
        tmp_path / "new.csv", [{"id": "dark", "image": "10.png"}, {"id": "bright", "image": "11.png"}]
    )
    assert generate(model=tmp_path / "o", data=new, out=tmp_path / "p.jsonl", max_new_tokens=20) == 0
    assert len(read_jsonl(tmp_path / "p.jsonl")) == 6
    assert {row["id"]: row["prediction"] for row in read_jsonl(tmp_path / "p.reports.jsonl")} == {
        "dark": "The lungs are clear.\nThe heart is normal in size.",
        "bright": "The lungs are clear.\nThere is a small pleural effusion.\nThere is cardiomegaly.",
    }


def test_a_store_serves_a_table_of_ids_alone_and_gives_the_same_model(table, rows, tmp_path):
    assert train(data=table, output_dir=tmp_path / "a") == 0
    store, ids = embed(table, tmp_path / "store"), write_csv(tmp_path / "ids.csv", without(rows, "image"))
    assert train(data=ids, output_dir=tmp_path / "b", encoder=None, features=store) == 0
    torch.testing.assert_close(load_file(tmp_path / "a" / WEIGHTS), load_file(tmp_path / "b" / WEIGHTS))
    assert generate(model=tmp_path / "b", data=ids, features=store, out=tmp_path / "stored.jsonl") == 0
    assert generate(model=tmp_path / "b", data=table, out=tmp_path / "new.jsonl") == 0
    assert read_jsonl(tmp_path / "stored.jsonl") == read_jsonl(tmp_path / "new.jsonl")


def test_a_store_from_another_encoder_is_refused(table, rows, tmp_path, capsys):
    other = embed(table, tmp_path / "store", ENCODER, "--feature-dtype", "float16")
    ids = write_csv(tmp_path / "ids.csv", without(rows, "image"))
    assert train(data=table, output_dir=tmp_path / "o") == 0
    for data in (table, ids):
        assert train(data=data, output_dir=tmp_path / "x", features=other) == 1
        assert generate(model=tmp_path / "o", data=data, features=other, out=tmp_path / "p.jsonl") == 1
        assert capsys.readouterr().err.count("feature_dtype float16, not float32") == 2


def test_a_report_with_no_features_is_named_or_skipped_when_asked(rows, tmp_path, capsys):
    store = embed(write_csv(tmp_path / "some.csv", rows[1:]), tmp_path / "store")
    (tmp_path / "0.png").write_text("damaged")
    for name, content in (("scans", rows), ("ids", without(rows, "image"))):
        flags = {
            "data": write_csv(tmp_path / f"{name}.csv", content),
            "features": store,
            "output_dir": tmp_path / name,
        }
        assert train(**flags) == 1
        assert f"{name}.csv, row 2" in capsys.readouterr().err
        assert train(**flags, skip_bad_scans=True) == 0
        assert "7 to train on, 2 for validation. Test rows set aside: 2. Skipped: 1 without features." in (
            capsys.readouterr().err
        )


def test_pooled_tables_with_the_same_ids_keep_their_own_features(rows, tmp_path):
    first = write_csv(tmp_path / "first.csv", rows[:2])
    second = write_csv(tmp_path / "second.csv", [{**rows[3], "id": "000"}])
    assert train(data=[first, second], output_dir=tmp_path / "o") == 0
    store = FeatureStore(tmp_path / "o" / "features")
    assert store.features("first/000")[0, 0] < 0.5 < store.features("second/000")[0, 0]
    assert generate(model=tmp_path / "o", data=[first, second], out=tmp_path / "p.jsonl", split="all") == 0
    assert [(row["id"], row["source"], row["reference"]) for row in read_jsonl(tmp_path / "p.jsonl")] == [
        ("first/000", "first", NORMAL),
        ("first/001", "first", ABNORMAL),
        ("second/000", "second", ABNORMAL),
    ]


def test_an_organ_that_no_mask_has_is_counted_and_gets_no_text(tmp_path, capsys):
    pytest.importorskip("monai")
    scan = {"id": "a", "volume": "volumes/phantom-0000.nii.gz", "mask": "masks/phantom-0000.nii.gz"}
    folder = write_phantoms(tmp_path / "phantoms", 1).parent
    table = write_csv(folder / "t.csv", [{**scan, "text": "The liver is normal. The prostate is enlarged."}])
    flags = {"encoder": "dloss_hf.workflows.phantom:encode", "concepts": "abdominal-ct", "organ_rows": True}
    assert train(data=table, output_dir=tmp_path / "o", **flags) == 0
    assert "1 for an organ that no mask has" in capsys.readouterr().err
    assert generate(model=tmp_path / "o", data=table, out=tmp_path / "p.jsonl", split="all") == 0
    assert [row["organ"] for row in read_jsonl(tmp_path / "p.jsonl")] == ["liver"]


@pytest.mark.parametrize("preset", PRESET_NAMES)
def test_a_preset_trains_lora_on_a_file_of_features_for_each_organ(preset, tmp_path):
    families.build("llama").save_pretrained(tmp_path / "decoder")
    families.tokenizer().save_pretrained(tmp_path / "decoder")
    rows = []
    for organ, text in (("liver", "The liver has a cyst."), ("spleen", "The spleen is normal.")):
        np.save(tmp_path / f"{organ}.npy", np.random.default_rng(len(organ)).normal(size=(3, 8)))
        rows.append({"id": "a", "organ": organ, "features": f"{organ}.npy", "text": text})
    write_jsonl(table := tmp_path / "rows.jsonl", rows)
    flags = {"preset": preset, "encoder": "features", "decoder": tmp_path / "decoder", "concepts": None}
    assert train(data=table, output_dir=tmp_path / "o", max_steps=1, **flags) == 0
    assert logged(tmp_path / "o")[0]["dloss_pos"] > 0
    assert {name.split(".")[0] for name in load_file(tmp_path / "o" / WEIGHTS) if "lora_" not in name} == {
        "projector"
    }
    assert generate(model=tmp_path / "o", data=table, out=tmp_path / "p.jsonl", split="all") == 0
    assert [(row["id"], row["organ"]) for row in read_jsonl(tmp_path / "p.jsonl")] == [
        ("a", "liver"),
        ("a", "spleen"),
    ]


def test_a_resumed_run_ends_as_the_straight_one_did(table, tmp_path):
    run = {"data": table, "max_steps": 4, "per_device_train_batch_size": 3, "feature_dropout": 0.3}
    assert train(**run, output_dir=tmp_path / "a", save_strategy="steps", save_steps=2) == 0
    shutil.copytree(tmp_path / "a" / "checkpoint-2", tmp_path / "b" / "checkpoint-2")
    assert train(**run, output_dir=tmp_path / "b", resume_from_checkpoint="last") == 0
    torch.testing.assert_close(load_file(tmp_path / "a" / WEIGHTS), load_file(tmp_path / "b" / WEIGHTS))


def test_the_reading_warm_up_changes_the_model_and_is_not_repeated_on_resuming(table, tmp_path, capsys):
    run = {"data": table, "projector": "aligned", "save_strategy": "steps", "save_steps": 1}
    assert train(**run, output_dir=tmp_path / "cold") == 0
    run |= {"reading_warmup_steps": 3, "resume_from_checkpoint": "last"}
    assert train(**run, output_dir=tmp_path / "a") == 0
    shutil.copytree(tmp_path / "a" / "checkpoint-1", tmp_path / "b" / "checkpoint-1")
    assert train(**run, output_dir=tmp_path / "b") == 0
    assert capsys.readouterr().err.count("The reading warm-up's loss went") == 1
    cold, straight, resumed = (load_file(tmp_path / name / WEIGHTS) for name in ("cold", "a", "b"))
    torch.testing.assert_close(straight, resumed)
    assert not all(torch.allclose(cold[name], straight[name]) for name in cold)


@pytest.mark.parametrize(
    ("steps", "projector", "message"),
    [(3, "linear", "Add --projector aligned"), (-1, "aligned", "0 or more")],
)
def test_a_reading_warm_up_that_cannot_run_is_refused(steps, projector, message, table, tmp_path, capsys):
    assert train(data=table, output_dir=tmp_path / "o", reading_warmup_steps=steps, projector=projector) == 1
    assert message in capsys.readouterr().err
    assert not (tmp_path / "o").exists()


@pytest.mark.parametrize("more", [{}, {"projector": "aligned", "reading_warmup_steps": 3}])
def test_two_processes_embed_and_print_once_and_train_as_one_does(more, table, tmp_path, monkeypatch):
    monkeypatch.setenv("HF_HOME", str(tmp_path / "home"))
    run = {"data": table, "optim": "sgd", "learning_rate": 0.1, "warmup_steps": 0, **more}
    run |= {"score_validation": True, "max_report_tokens": 24, "save_strategy": "epoch"}
    assert train(**run, output_dir=tmp_path / "one", per_device_train_batch_size=8) == 0
    words = tiny_runs.train_words(**run, output_dir=tmp_path / "two", per_device_train_batch_size=4)
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    # Without --multi_gpu, Accelerate starts one process unless it has MPI.
    launch = [sys.executable, "-m", "accelerate.commands.launch", "--multi_gpu", "--num_processes", "2"]
    launch += ["--main_process_port", str(port)]
    done = subprocess.run([*launch, "-m", "dloss_hf", *words], capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stderr
    output = done.stdout + done.stderr
    assert [output.count(line) for line in ("Embedded 10 scans", "8 to train on", "Saved to")] == [1, 1, 1]
    torch.testing.assert_close(load_file(tmp_path / "one" / WEIGHTS), load_file(tmp_path / "two" / WEIGHTS))
    assert (
        logged(tmp_path / "two")[2]["eval_distinct_share"]
        == logged(tmp_path / "one")[2]["eval_distinct_share"]
    )


def test_a_pushed_model_reads_new_images_by_its_id(table, tmp_path, monkeypatch):
    with loopback_hub(monkeypatch, tmp_path / "cache") as hub:
        assert train(data=table, output_dir=tmp_path / "o", push_to_hub=True) == 0
        assert generate(model="user/o", data=table, out=tmp_path / "hub.jsonl") == 0
    assert not any(
        "/" in name for name in hub.repositories["user/o"].files
    )  # The patients' features stay here.
    assert generate(model=tmp_path / "o", data=table, out=tmp_path / "local.jsonl") == 0
    assert read_jsonl(tmp_path / "hub.jsonl") == read_jsonl(tmp_path / "local.jsonl")


def test_early_stopping_ends_with_the_best_checkpoints_weights(rows, tmp_path):
    # Validation contradicts training, so its loss rises as the model learns.
    rows[8:10] = [{**row, "text": "Large right pneumothorax with a mass."} for row in rows[8:10]]
    flags = {
        "early_stopping_patience": 2,
        "eval_steps": 1,
        "save_strategy": None,
        "max_steps": 40,
        "learning_rate": 0.03,
    }
    assert train(data=write_csv(tmp_path / "t.csv", rows), output_dir=tmp_path / "o", **flags) == 0
    losses = {entry["step"]: entry["eval_loss"] for entry in logged(tmp_path / "o") if "eval_loss" in entry}
    best = min(losses, key=losses.get)
    assert max(losses) == best + 2 < 40
    torch.testing.assert_close(
        load_file(tmp_path / "o" / WEIGHTS), load_file(tmp_path / "o" / f"checkpoint-{best}" / WEIGHTS)
    )
