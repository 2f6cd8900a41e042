import json
import re

import pytest

from dloss_hf import ConceptVocabulary
from tests.reports.builders import read_rows, run, write_reports, write_rows

SMALL = {
    "liver": {
        "normal": ["normal"],
        "cyst": ["cyst"],
        "metastasis": ["metastatic"],
        "mass": ["mass", "growth"],
    },
    "spleen": {"normal": ["normal"], "cyst": ["cyst"], "mass": ["growth"], "tumor": ["growth"]},
}


@pytest.fixture
def small(tmp_path):
    return ConceptVocabulary(SMALL, name="small").save_pretrained(tmp_path / "small")


def mine(table, concepts, *flags):
    out = table.with_name("more.json")
    assert run("concepts", "mine", table, "--concepts", concepts, "--out", out, *flags) == 0
    return out


def test_show_counts_reports_by_status_and_names_clashes(tmp_path, small, capsys):
    reports = ["Liver cyst. Another liver cyst.", "Liver cyst.", "No liver cyst.", "Possible splenic cyst."]
    assert run("concepts", "show", write_reports(tmp_path / "r.csv", reports), "--concepts", small) == 0
    printed = capsys.readouterr().out
    assert re.findall(r"cyst +(\d) +(\d) +(\d)", printed) == [("2", "1", "0"), ("0", "0", "1")]
    assert "Clashes: 1\n  spleen: the phrase 'growth' is in mass, tumor" in printed


def test_show_scores_the_tagger_against_labels_and_writes_sentences_only_when_asked(tmp_path, small, capsys):
    reports = [
        "Liver cyst.",
        "Quokka. Liver cyst.",
        "Wombat. No liver cyst.",
        "Numbat.",
        "Liver cyst.",
        "Liver cyst.",
    ]
    table = write_reports(tmp_path / "r.csv", reports)
    cysts = zip(["001", "002", "003", "004", "005"], [1, 0, 1, 1, -1], strict=True)
    labels = write_rows(tmp_path / "l.csv", ["id", "liver/cyst", "tumor"], *([*row, 0] for row in cysts))
    words = ["concepts", "show", table, "--concepts", small, "--labels", labels]
    assert run(*words) == 0
    printed = capsys.readouterr().out
    assert "labels of 5 reports, of 6" in printed
    assert re.search(r"liver/cyst +3 +50.0 +33.3 +40.0\n +spleen/tumor +- +- +- +-\n +all +3 +50.0", printed)
    assert not re.search("Quokka|Wombat|Numbat", printed)

    assert run(*words, "--disagreements", tmp_path / "d.jsonl") == 0
    assert read_rows(tmp_path / "d.jsonl", "id", "concept", "label", "tagger", "sentences") == [
        ("002", "liver/cyst", 0, "present", ["Liver cyst."]),
        ("003", "liver/cyst", 1, "absent", ["No liver cyst."]),
        ("004", "liver/cyst", 1, "not mentioned", ["Numbat."]),
    ]
    write_rows(labels, ["id", "tumor"], ["other", 1])
    assert run(*words) == 1
    assert "labels none of the reports" in capsys.readouterr().err


def test_show_names_frequent_wording_that_no_concept_covers(tmp_path, small, capsys):
    different = [f"The liver shows peliosis. No {finding}." for finding in ("mass", "tumor", "growth")]
    table = write_reports(tmp_path / "r.csv", different + ["The liver shows glimmer."] * 3)
    assert run("concepts", "show", table, "--concepts", small) == 0
    assert capsys.readouterr().out.endswith("  liver: peliosis (3)\n")


def test_mining_replaces_a_file_only_when_told_to(tmp_path, small, capsys):
    table = write_reports(tmp_path / "r.csv", ["The liver shows peliosis."] * 3)
    out = mine(table, small)
    out.write_text(edited := out.read_text().replace("peliosis", "edited"))
    assert run("concepts", "mine", table, "--concepts", small, "--out", out) == 1
    assert "may hold your edits" in capsys.readouterr().err
    assert out.read_text() == edited
    assert "peliosis" in mine(table, small, "--overwrite").read_text()


def test_show_prints_tokens_and_those_that_different_concepts_share(tmp_path, small, capsys):
    from tokenizers import Tokenizer, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast

    words = ["[UNK]", "normal", "cyst", "mass", "growth"]
    tokenizer = Tokenizer(models.WordLevel({word: at for at, word in enumerate(words)}, "[UNK]"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    PreTrainedTokenizerFast(tokenizer_object=tokenizer, unk_token="[UNK]").save_pretrained(tmp_path / "words")
    assert (
        run("concepts", "show", "--concepts", small, "--tokenizer", tmp_path / "words", "--token-sets", "all")
        == 0
    )
    printed = capsys.readouterr().out
    assert re.search(r"cyst +' ?cyst'\n", printed)
    assert re.search(r"metastasis +NONE", printed)
    assert re.findall(r"(\S.*) share the tokens", printed) == ["mass, tumor"]


def test_mining_gives_each_organ_its_stated_phrases_as_a_file_that_loads(tmp_path):
    reports = ["The liver shows peliosis. No hepatic glimmer.", "There is a duodenal web. Hepatic cyst."] * 3
    out = mine(write_reports(tmp_path / "r.csv", [*reports, "The liver shows rarities."]), "abdominal-ct")
    assert json.loads(out.read_text())["organs"] == {
        "liver": {"peliosis": ["peliosis"]},
        "small bowel": {"web": ["web"]},
    }
    found = ConceptVocabulary.from_pretrained(out).tag("Peliosis. Hydronephrosis.")
    assert [(mention.organ, mention.concept) for mention in found] == [
        ("liver", "peliosis"),
        ("kidneys", "hydronephrosis"),
    ]


def test_a_variant_spelling_joins_its_concept_in_a_users_vocabulary(tmp_path, small):
    out = mine(
        write_reports(
            tmp_path / "r.csv", ["The liver shows metastatics.", "The liver looks metastatical."] * 3
        ),
        small,
    )
    organs = ConceptVocabulary.from_pretrained(out).organs
    assert list(organs["liver"]["metastasis"]) == ["metastatic", "metastatical"]
    assert list(organs["spleen"]) == list(SMALL["spleen"])


def test_validation_and_test_reports_are_not_mined(tmp_path, capsys):
    rows = [
        ["train", "The liver shows peliosis."],
        ["Test", "The liver shows glimmer."],
        ["validate", "Splenic dazzle."],
    ]
    out = mine(write_rows(tmp_path / "r.csv", ["split", "text"], *rows), "abdominal-ct", "--min-reports", 1)
    assert json.loads(out.read_text())["organs"] == {"liver": {"peliosis": ["peliosis"]}}
    assert "left out 2" in capsys.readouterr().out


def test_mining_finds_concepts_that_were_taken_out_of_a_vocabulary(tmp_path, public_data):
    organs = {
        "lungs": {"normal": ["clear"]},
        "heart": {"normal": ["normal"]},
        "bones": {"normal": ["intact"]},
    }
    bare, out = ConceptVocabulary(organs).save_pretrained(tmp_path / "bare"), tmp_path / "more.json"
    assert (
        run("concepts", "mine", public_data / "openi" / "reports.csv", "--concepts", bare, "--out", out) == 0
    )
    found = ConceptVocabulary.from_pretrained(out).organs
    assert {"atelectasis", "granuloma"} <= set(found["lungs"])
    assert "enlarged" in found["heart"]
    assert "scoliosis" in found["bones"]
    assert "pleural effusion" in found["unplaced"]


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (("show", "--organ", "livver"), "nearest valid name is 'liver'"),
        (("show", "--splits"), "needs --tokenizer"),
        (("show", "r.csv", "--disagreements", "d.jsonl"), "need --labels"),
        (("show", "--labels", "r.csv"), "Give the reports"),
        (("mine", "--out", "more.json"), "Give the reports"),
        (("mine", "r.csv", "--out", "more.txt"), "End it in .json"),
        (("mine", "r.csv", "--out", "more.json", "--top", "0"), "1 or more"),
    ],
)
def test_bad_flags_are_named(tmp_path, monkeypatch, capsys, words, message):
    monkeypatch.chdir(write_reports(tmp_path / "r.csv", ["Hepatic cyst."]).parent)
    assert run("concepts", *words, "--concepts", "abdominal-ct") == 1
    assert message in capsys.readouterr().err
