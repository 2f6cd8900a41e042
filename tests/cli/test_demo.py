from functools import partial

import huggingface_hub.constants
import pytest

from dloss_hf import DiagnosticLossConfig
from dloss_hf.cli.main import main
from dloss_hf.concepts.vocabulary import ConceptVocabulary
from dloss_hf.workflows.demo import job as demo
from dloss_hf.workflows.demo.drawings import FINDINGS, draw_studies
from tests.workflows.tiny_runs import logged


def test_the_demo_trains_both_arms_alike_offline_and_ends_with_the_page(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(demo, "run_demo", partial(demo.run_demo, studies=60))
    assert main(["demo", "--out", str(tmp_path), "--steps", "3"]) == 0
    printed = capsys.readouterr().out
    assert printed.strip().startswith("GENERATED DATA: 12 drawn test images")
    assert printed.strip().endswith(str(tmp_path / "comparison.html"))
    assert "generated data" in (tmp_path / "comparison.html").read_text()
    baseline, candidate = tmp_path / "cross-entropy", tmp_path / "default"
    assert not DiagnosticLossConfig.from_pretrained(baseline).needs_targets
    assert DiagnosticLossConfig.from_pretrained(candidate) == DiagnosticLossConfig()
    # The same weights meet the same first batch.
    assert logged(baseline)[0]["ce_loss"] == pytest.approx(logged(candidate)[0]["ce_loss"])
    assert logged(baseline)[2]["ce_loss"] != logged(candidate)[2]["ce_loss"]


def test_findings_are_counted_against_what_was_drawn():
    def image(drawn, stated):
        return demo.DemoImage(set(drawn), "", {}, {"Cross-entropy": set(), "DLoss": set(stated)})

    images = [image([], ["nodule"]), image(["nodule"], []), image(["nodule", "pneumothorax"], FINDINGS)]
    images.append(image(["pneumothorax"], []))
    assert demo.count_findings(images, set(FINDINGS)) == [4, 0, 0, 2, 3]
    assert demo.count_findings(images, {"nodule"}) == [2, 0, 0, 1, 1]


def test_the_tagger_reads_in_each_generated_report_exactly_what_was_drawn(tmp_path):
    vocabulary = ConceptVocabulary.from_pretrained("chest-xray")
    rows = draw_studies(tmp_path, train=300, test=0, seed=0)
    for row in rows:
        assert demo._findings_in(row["text"], vocabulary) == {name for name in FINDINGS if row[name]}
    assert all(10 < sum(row[name] for row in rows) < 45 for name in FINDINGS)


def test_a_folder_with_other_files_is_left_alone(tmp_path, capsys):
    (tmp_path / "default").mkdir()
    assert main(["demo", "--out", str(tmp_path)]) == 1
    assert "not an earlier demo" in capsys.readouterr().err
    assert [path.name for path in tmp_path.iterdir()] == ["default"]
