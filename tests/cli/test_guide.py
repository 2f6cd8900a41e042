"""`generate --findings` and `--guide`, for a model whose projector holds the classifier."""

import random

import numpy as np
import pytest

from dloss_hf import ConceptVocabulary, ReportModel, evaluate_reports
from dloss_hf.cli.main import main
from dloss_hf.loss.calibration import CALIBRATION_FILE, Calibration
from tests.workflows.tiny_runs import read_jsonl, words, write_csv

SENTENCES = {
    "heart/cardiomegaly": ("The heart is enlarged.", "The heart is normal."),
    "lungs/nodule": ("There is a lung nodule.", "The lungs are clear."),
}


@pytest.fixture(scope="module")
def table(tmp_path_factory):
    folder, generator, rows = tmp_path_factory.mktemp("guide"), random.Random(0), []
    for number in range(440):
        found = [generator.random() < 0.3 for _ in SENTENCES]
        np.save(folder / f"{number}.npy", [[generator.gauss(3 * one, 1) for one in found]])
        text = " ".join(pair[not one] for pair, one in zip(SENTENCES.values(), found, strict=True))
        rows.append(
            {
                "id": number,
                "features": f"{number}.npy",
                "text": text,
                "split": "test" if number < 40 else "train",
            }
        )
    return write_csv(folder / "reports.csv", rows)


def train(table, folder, **flags):
    small = {"encoder": "features", "projector": "aligned", "small_width": 32, "small_layers": 1}
    quick = {"max_steps": 60, "learning_rate": 0.01, "save_strategy": "no", "disable_tqdm": True}
    assert (
        main(words("train", data=table, output_dir=folder, concepts="chest-xray", **small | quick | flags))
        == 0
    )


def generate(table, folder, out, **flags):
    return main(words("generate", model=folder, data=table, out=out, max_new_tokens=40, **flags))


@pytest.mark.parametrize(
    "flags",
    [
        {"recipe": "cross-entropy"},
        {"organ_rows": True},
        {"projector": "linear", "max_steps": 200, "fit_projector": True},
        {"projector": "linear", "max_steps": 200, "organ_rows": True},
    ],
    ids=str,
)
def test_the_reports_state_what_the_classifier_chose(table, flags, tmp_path):
    train(table, tmp_path / "run", **flags)
    for name, more in {
        "plain": {},
        "scored": {"findings": True},
        "guided": {"findings": True, "guide": "f1"},
    }.items():
        assert generate(table, tmp_path / "run", tmp_path / f"{name}.jsonl", **more) == 0
    whole = ".reports.jsonl" if "organ_rows" in flags else ".jsonl"
    plain, scored, guided = (
        read_jsonl(tmp_path / f"{name}{whole}") for name in ("plain", "scored", "guided")
    )
    assert [row.pop("probabilities") for row in scored] == [row["probabilities"] for row in guided]
    assert scored == plain
    vocabulary = ConceptVocabulary.from_pretrained("chest-xray")
    for row in guided:
        stated = {
            f"{m.organ}/{m.concept}" for m in vocabulary.tag(row["prediction"]) if m.status == "present"
        }
        assert {name for name in stated if "normal" not in name} == set(row["chosen"])
    for path in {tmp_path / "guided.jsonl", tmp_path / f"guided{whole}"}:
        scores = evaluate_reports(path, concepts=vocabulary, metrics="none")
        assert scores["finding_f1"] > 0.8
        assert scores["probabilities"]["auroc"] > 0.9


def test_an_aligned_projector_is_saved_with_its_calibration(table, tmp_path):
    train(table, tmp_path / "run", max_steps=1)
    loaded = ReportModel.from_pretrained(tmp_path / "run")
    loaded.save_pretrained(tmp_path / "again")
    assert Calibration.load(tmp_path / "again" / CALIBRATION_FILE) == loaded.calibration


def test_what_cannot_be_guided_is_refused_before_anything_is_written(table, tmp_path, capsys):
    train(table, tmp_path / "run", max_steps=1)
    for flags, cause in [
        ({"guide": "best"}, "must be f1"),
        ({"guide": "precision=1"}, "The best that it can is precision=0.9"),
        ({"findings": True, "format": "rexrank"}, "no place for --findings"),
        ({"findings": True, "keep_columns": "chosen"}, "a key of the output"),
    ]:
        assert generate(table, tmp_path / "run", tmp_path / "out.json", **flags) == 1
        assert cause in capsys.readouterr().err
    (tmp_path / "run" / CALIBRATION_FILE).unlink()
    assert generate(table, tmp_path / "run", tmp_path / "out.json", findings=True) == 1
    assert "Train it with this release" in capsys.readouterr().err
    assert [path.name for path in tmp_path.iterdir()] == ["run"]
