from itertools import combinations, permutations

import numpy as np
import pytest

from dloss_hf import DlossError, evaluate_reports
from tests.evaluation.samples import FINDINGS, QUICK, noisy_rows, report

TRUE = [{"nodule", "cardiomegaly"}, {"nodule"}, {"pneumothorax"}, set(), {"nodule"}]
SAID = [{"nodule"}, {"nodule", "pleural effusion"}, set(), {"cardiomegaly"}, {"nodule"}]


def scored(rows, **settings):
    return evaluate_reports(rows, **{"concepts": "chest-xray", "metrics": "none"} | settings)


def whole_reports(said, true):
    return [
        {"id": number, "prediction": report(one), "reference": report(other)}
        for number, (one, other) in enumerate(zip(said, true, strict=True))
    ]


def set_f1(said, true):
    correct = sum(len(one & other) for one, other in zip(said, true, strict=True))
    return 2 * correct / sum(map(len, [*said, *true]))


def test_micro_macro_concept_and_organ_scores():
    result = scored(whole_reports(SAID, TRUE))
    assert (result["finding_precision"], result["finding_recall"]) == (3 / 5, 3 / 5)
    # Three findings occur in the truth, and only the nodule is ever right.
    assert result["finding_macro_f1"] == pytest.approx(1 / 3)
    concepts = {row["concept"]: (row["support"], row["stated"], row["f1"]) for row in result["per_concept"]}
    assert concepts == {
        "nodule": (3, 3, 1),
        "cardiomegaly": (1, 1, 0),
        "pneumothorax": (1, 0, 0),
        "pleural effusion": (0, 1, 0),
    }
    assert {row["organ"]: row["recall"] for row in result["per_organ"]} == {
        "lungs": 1,
        "heart": 0,
        "pleura": 0,
    }


def test_shuffled_f1_is_the_mean_over_every_shuffle():
    result = scored(whole_reports(SAID, TRUE))
    expected = np.mean([set_f1(order, TRUE) for order in permutations(SAID)])
    assert result["finding_f1_shuffled"] == pytest.approx(expected)
    assert result["finding_f1_earned"] == pytest.approx(set_f1(SAID, TRUE) - expected)


def test_constant_f1_is_that_of_the_best_fixed_list_which_earns_nothing():
    lists = [set(names) for size in range(5) for names in combinations(FINDINGS, size)]
    best = max(lists, key=lambda names: set_f1([names] * 5, TRUE))
    result = scored(whole_reports([best] * 5, TRUE))
    assert result["constant"]["finding_f1"] == result["finding_f1"] == set_f1([best] * 5, TRUE)
    assert result["finding_f1_earned"] == pytest.approx(0)


def test_organ_rows_are_shuffled_within_their_organ_and_state_only_its_findings():
    cells = [
        (1, "Heart", "Cardiomegaly. Small nodule.", "Cardiomegaly."),
        (2, "heart", "Normal.", "Normal."),
        (1, "lungs", "Clear.", "Clear."),
        (3, "lungs", "Clear.", "Clear."),
    ]
    result = scored(
        [dict(zip(("id", "organ", "prediction", "reference"), row, strict=True)) for row in cells]
    )
    assert (result["rows"], result["studies"]) == (4, 3)
    assert (result["finding_f1"], result["finding_f1_shuffled"]) == (1, 0.5)


@pytest.mark.parametrize(("policy", "recall"), [("absent", 0), ("present", 1)])
def test_hedged_findings_follow_the_policy(policy, recall):
    rows = [{"id": 1, "prediction": "Pneumothorax cannot be excluded.", "reference": "Pneumothorax."}]
    assert scored(rows, uncertain=policy)["finding_recall"] == recall


def test_a_label_table_is_the_truth_for_its_own_columns(tmp_path):
    labels = tmp_path / "labels.csv"
    labels.write_text("uid;Nodule;Pneumothorax\n0;1;0\n1;0;\n2;-1;1.0\n3;0;0\n4;1;0\nunused;1;1\n")
    rows = [{"id": number, "prediction": report(said)} for number, said in enumerate(SAID)]
    result = scored(rows, labels=labels, metrics="bleu4")
    assert (result["finding_precision"], result["finding_recall"]) == (2 / 3, 2 / 3)
    assert result["bleu4"] is None
    assert "no reference" in result["not_computed"]["bleu4"]
    assert scored(rows, labels=labels, uncertain="present")["finding_recall"] == 2 / 4
    with pytest.raises(DlossError, match="row 6: id '9' is not in the label table"):
        scored([*rows, {"id": 9, "prediction": ""}], labels=labels)
    with pytest.raises(DlossError, match="Give --concepts too"):
        scored(rows, labels=labels, concepts=None)


def test_further_scans_of_a_study_take_its_labels(tmp_path):
    labels = tmp_path / "labels.csv"
    labels.write_text("study_id,nodule\n7,1\n50000001,0\n")
    ids = [{"id": 7}, {"id": "7#2"}, {"id": "frontal", "study_id": "s50000001"}]
    result = scored([row | {"prediction": "Small nodule."} for row in ids], labels=labels)
    assert (result["studies"], result["finding_precision"]) == (2, 2 / 3)


def test_nine_identical_outputs_of_ten_are_called_collapsed():
    rows = noisy_rows(10, 1, 0)
    for row in rows[1:]:
        row["prediction"] = "No acute disease."
    result = scored(rows)
    assert (result["distinct_reports"], result["distinct_share"], result["commonest_share"]) == (2, 0.2, 0.9)
    assert any("collapsed: 90%" in warning for warning in result["warnings"])
    assert all("recall" in row for row in result["per_concept"])


def test_one_sentence_for_each_organ_is_called_collapsed():
    organs = ["lungs", "heart", "pleura", "bones"]
    rows = [
        {"id": study, "organ": organ, "prediction": "Normal.", "reference": f"Note {study}."}
        for study in range(12)
        for organ in organs
        if organ != organs[study % 4]
    ]
    assert any("collapsed: it wrote 4 distinct texts" in warning for warning in scored(rows)["warnings"])


def test_a_good_model_on_enough_rows_draws_no_warning():
    assert scored(noisy_rows(60, 0.9, 0), metrics=QUICK)["warnings"] == []


def test_few_rows_draw_a_warning_and_still_give_numbers():
    result = scored(noisy_rows(1, 1, 0), metrics=QUICK)
    assert (result["rouge_l"], result["cider"]) == (1, 0)
    assert "Too few studies (1)" in result["warnings"][0]
    assert "CIDEr" in result["warnings"][0]


def test_a_group_scores_as_it_would_alone():
    rows = noisy_rows(60, 0.6, 0)
    groups = scored(rows, metrics=QUICK, group_by="site")["groups"]
    assert list(groups) == ["external", "internal"]
    for site, group in groups.items():
        alone = scored([row for row in rows if row["site"] == site], metrics=QUICK)
        assert group == {name: alone[name] for name in group}


def test_a_scan_that_was_never_labelled_counts_as_if_it_were_not_there(tmp_path):
    labels = tmp_path / "labels.csv"
    labels.write_text("id,No Finding,Nodule\n0,,1\n1,,\n2,1,\n3,,-1\n4,,1\n")
    rows = [{"id": number, "prediction": report(said)} for number, said in enumerate(SAID)]
    result, without = scored(rows, labels=labels), scored([rows[0], *rows[2:]], labels=labels)
    assert result["finding_precision"] == 1
    for key in ("finding_f1_shuffled", "constant", "per_concept"):
        assert result[key] == without[key]
    assert any("all blank (1)" in warning for warning in result["warnings"])
