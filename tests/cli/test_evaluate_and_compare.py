import json
import re

import pytest

from dloss_hf.cli.main import main
from tests.evaluation.samples import QUICK, noisy_rows, write_rows

SCORING = ["--concepts", "chest-xray", "--metrics", QUICK]


@pytest.fixture
def files(tmp_path):
    skills = {"a0": 0.1, "a1": 0.2, "b0": 0.9, "b1": 1}
    return [
        write_rows(tmp_path / f"{name}.jsonl", noisy_rows(45, skill, 0)) for name, skill in skills.items()
    ]


def test_json_stands_alone_on_standard_output(tmp_path, capsys):
    assert main(["evaluate", write_rows(tmp_path / "f.jsonl", noisy_rows(1, 1, 0)), "--json", *SCORING]) == 0
    out, err = capsys.readouterr()
    assert json.loads(out)["bleu4"] == pytest.approx(1)
    assert "Warning: Too few studies" in err


def test_the_table_shows_controls_groups_and_what_was_not_computed(files, capsys, monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path))
    assert main(["evaluate", files[3], "--concepts", "chest-xray", "--group-by", "site"]) == 0
    out = capsys.readouterr().out
    assert re.search(r"Finding F1 +1\.0000 +0\.\d{4}", out)
    for words in ("Shuffled F1", "external. Studies: 15", "nodule (lungs)", "METEOR was not computed"):
        assert words in out


def test_compare_prints_the_verdict_and_writes_the_page(files, tmp_path, capsys):
    page = tmp_path / "new" / "page.html"
    pairs = ["compare", "--baseline", *files[:2], "--candidate", *files[2:], *SCORING]
    assert main([*pairs, "--out", str(page), "--names", "CE", "[DLoss]"]) == 0
    assert "[DLoss] reports findings better than CE." in capsys.readouterr().out
    assert "[DLoss] reports findings better than CE." in page.read_text()
    assert main([*pairs, "--json"]) == 0
    result = json.loads(capsys.readouterr().out)
    assert (result["resamples"], result["metrics"]["finding_f1"]["seeds_improved"]) == (5000, 2)


def test_compare_takes_unequal_sides_and_puts_reports_in_the_page_only_if_asked(files, tmp_path, capsys):
    page = tmp_path / "page.html"
    line = ["compare", "--baseline", files[0], "--candidate", *files[1:], "--out", str(page), *SCORING]
    for flags in ([], ["--no-text"], ["--text"]):
        assert main([*line, *flags]) == 0
        assert ("apical" in page.read_text()) == (flags == ["--text"])
    out = capsys.readouterr().out
    assert re.search(r"95%, seeds *\n", out)
    assert "not paired: 1 of Baseline, 3 of Candidate" in out


def test_the_page_never_replaces_an_input(files, capsys):
    assert main(["compare", "--baseline", files[0], "--candidate", files[2], "--out", files[2]]) == 1
    assert "one of this command's inputs" in capsys.readouterr().err


def test_a_missing_file_is_one_line(tmp_path, capsys):
    assert main(["evaluate", str(tmp_path / "none.jsonl"), "--json"]) == 1
    assert capsys.readouterr() == ("", f"dloss-hf evaluate: {tmp_path / 'none.jsonl'} does not exist.\n")


def test_a_groups_name_cannot_steer_the_terminal(tmp_path, capsys):
    path = write_rows(tmp_path / "f.jsonl", [row | {"site": "\x1b[2JA"} for row in noisy_rows(2, 1, 0)])
    assert main(["evaluate", path, "--metrics", "rouge_l", "--group-by", "site"]) == 0
    printed = "".join(capsys.readouterr())
    assert r"\x1b[2JA. Studies: 2" in printed
    assert "\x1b" not in printed
