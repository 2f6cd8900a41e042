import csv
import json
import random

import pytest

from dloss_hf import DlossError, compare_reports, evaluate_reports
from dloss_hf.evaluation.predictions import MAX_CHARACTERS, read_run
from tests.evaluation.samples import QUICK, noisy_rows, write_rows

GOOD = {"id": "a", "prediction": "Private words.", "reference": "Private words."}
OTHER = GOOD | {"id": "b"}


def without(key):
    return {name: value for name, value in OTHER.items() if name != key}


@pytest.mark.parametrize(
    ("second", "cause"),
    [
        (GOOD, "id 'a' is a duplicate of row 1"),
        (without("id"), "no 'id'"),
        (without("prediction"), "no 'prediction'"),
        (without("reference"), "'reference' is missing"),
        (OTHER | {"prediction": ["Private words."]}, "one piece of text, not a list"),
        (OTHER | {"prediction": "x" * (MAX_CHARACTERS + 1)}, "over the limit"),
        (OTHER | {"organ": "gizzard"}, "no organ 'gizzard'"),
        (json.dumps(OTHER)[:-9], "JSON"),
        ('["Private words."]', "object"),
    ],
)
def test_a_bad_row_is_named_without_its_text(tmp_path, second, cause):
    path = tmp_path / "run.jsonl"
    path.write_text(f"{json.dumps(GOOD)}\n{second if isinstance(second, str) else json.dumps(second)}\n")
    with pytest.raises(DlossError, match=rf"run\.jsonl, (row|line) 2\b.*{cause}") as error:
        evaluate_reports(path, concepts="chest-xray", metrics="none")
    assert "Private" not in str(error.value)


def test_a_whole_report_among_the_organ_rows_of_its_study_is_refused():
    with pytest.raises(DlossError, match="row 1: id 'a' has no 'organ'"):
        read_run([GOOD, GOOD | {"organ": "lungs"}])


def test_a_missing_group_is_refused():
    with pytest.raises(DlossError, match="row 2: there is no 'site'"):
        read_run([GOOD | {"site": "x"}, OTHER], group_by="site")


def test_rows_with_no_reference_can_be_left_out():
    assert evaluate_reports([GOOD, without("reference")], metrics=QUICK, skip_unreferenced=True)["rows"] == 1


@pytest.mark.parametrize(
    ("candidate", "message"),
    [
        ([GOOD], r"one\.jsonl, row 2: id 'b' is not in .*two\.jsonl"),
        ([GOOD, OTHER, GOOD | {"id": "c"}], r"two\.jsonl, row 3: id 'c' is not in .*one\.jsonl"),
        ([OTHER | {"reference": "Else."}, GOOD], r"two\.jsonl, row 1: the reference of id 'b' differs"),
    ],
)
def test_files_of_different_rows_are_not_compared(tmp_path, candidate, message):
    files = write_rows(tmp_path / "one.jsonl", [GOOD, OTHER]), write_rows(tmp_path / "two.jsonl", candidate)
    with pytest.raises(DlossError, match=message):
        compare_reports(*files, metrics=QUICK, page=tmp_path / "page.html")
    assert not (tmp_path / "page.html").exists()


def test_row_order_and_file_format_change_nothing(tmp_path):
    baseline, candidate = noisy_rows(40, 0.3, 0), noisy_rows(40, 0.8, 1)
    settings = {"metrics": QUICK, "concepts": "chest-xray", "resamples": 200}
    expected = compare_reports(baseline, candidate, **settings)
    for seed, rows in enumerate((baseline, candidate)):
        random.Random(seed).shuffle(rows)
    with (tmp_path / "run.csv").open("w", encoding="utf-8-sig", newline="") as stream:
        table = [["ID", "Prediction", "Reference", "Site"], *(row.values() for row in candidate)]
        csv.writer(stream, delimiter=";").writerows(table)
    assert compare_reports(baseline, tmp_path / "run.csv", **settings) == expected


@pytest.mark.parametrize(
    ("ids", "studies"), [(["7", "7#2", "70"], ["7", "7", "70"]), (["case#1", "case#2"], ["case#1", "case#2"])]
)
def test_only_numbered_repeats_of_an_id_join_its_study(ids, studies):
    assert read_run([GOOD | {"id": name} for name in ids]).study_names() == studies


def test_accents_and_the_letter_case_of_a_group_may_be_typed_either_way():
    row = {"prediction": "e\u0301panchement", "reference": "\u00e9panchement"}
    rows = [row | {"id": number, "site": site} for number, site in enumerate(["MIMIC", "Mimic", "MIMIC"])]
    result = evaluate_reports(rows, metrics="rouge_l", group_by="site")
    assert (result["rouge_l"], list(result["groups"])) == (1, ["MIMIC"])
