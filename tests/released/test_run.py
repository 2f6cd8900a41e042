"""The output of `dloss-hf train` on `feature-store-v1` and the four organ rows, less `training_args.bin`."""

import shutil
from pathlib import Path

import pytest
from transformers import AutoTokenizer

from dloss_hf import ConceptVocabulary, DiagnosticLossConfig, ReportCollator, ReportModel
from dloss_hf.cli.main import main
from tests.released.ready_features import KEYS, vectors, write_table
from tests.workflows.tiny_runs import read_jsonl, write_csv

HERE = Path(__file__).parent
RUN = HERE / "run-v1"
LEARNT = [
    "The liver contains a cyst.",
    "The spleen is normal.",
    "The liver is normal.",
    "There is splenomegaly.",
]


@pytest.mark.parametrize("source", ["files", "store"])
def test_it_writes_the_reports_that_it_learnt(source, tmp_path):
    if source == "files":
        inputs = ["--data", write_table(tmp_path)]
    else:
        store = shutil.copytree(HERE / "feature-store-v1", tmp_path / "store")
        inputs = [
            "--data",
            write_csv(tmp_path / "ids.csv", [{"id": "007"}, {"id": "008"}]),
            "--features",
            store,
        ]
    out = tmp_path / "written.jsonl"
    assert main(list(map(str, ["generate", "--model", RUN, "--out", out, *inputs]))) == 0
    written = {(row["id"], row["organ"]): row["prediction"] for row in read_jsonl(out)}
    assert written == dict(zip(KEYS, LEARNT, strict=True))


def test_its_model_gives_the_loss_that_the_release_computed():
    model, tokenizer = ReportModel.from_pretrained(RUN), AutoTokenizer.from_pretrained(RUN)
    # Unseen features, so that the loss is far from 0 and depends on every weight.
    rows = [{"features": vectors(4), "prompt": "Describe the liver.", "text": text} for text in LEARNT]
    assert model(**ReportCollator(tokenizer, model.config)(rows)).loss.item() == pytest.approx(
        0.91082, rel=1e-4
    )


def test_its_settings_and_vocabulary_open():
    config = DiagnosticLossConfig.from_pretrained(RUN)
    assert (config.tau, config.lambda_pos, config.token_sets) == (4, 0.002, "distinctive")
    (mention,) = ConceptVocabulary.from_pretrained(RUN).tag("No splenomegaly.")
    assert (mention.organ, mention.concept, mention.status) == ("spleen", "splenomegaly", "absent")
