import random
import textwrap
from pathlib import Path

import pytest

from benchmarks.organ_rows import disagreements, openi_agreement
from dloss_hf import ConceptVocabulary, DlossError, split_report
from dloss_hf.reports.organ_rows import MAX_REPORT_CHARACTERS, OrganRow
from tests.concepts.reading import bundled

LINES = Path(__file__).with_name("flagged_reports.txt").read_text().splitlines()
FLAGGED = [line.replace("\\n", "\n").split(" => ") for line in LINES if not line.startswith("#")]


def rows(text, concepts="abdominal-ct"):
    return split_report(text, bundled(concepts))


def texts(text, concepts="abdominal-ct"):
    return {row.organ: row.text for row in rows(text, concepts)}


def flags(text):
    return {"-+"[row.abnormal] + row.organ.split()[0] for row in rows(text)}


@pytest.mark.parametrize(("text", "expected"), FLAGGED, ids=[text[:50] for text, _ in FLAGGED])
def test_every_described_organ_gets_its_flag(text, expected):
    assert flags(text) == set(expected.split())


def test_capitals_and_hard_wrapping_change_no_flag():
    for text, expected in FLAGGED:
        assert flags(text.upper()) == set(expected.split()), text
        if ":" not in text and "\n" not in text:
            wrapped = textwrap.fill(text, 72, break_on_hyphens=False)
            assert flags(wrapped.replace("\n", "\r\n")) == set(expected.split()), wrapped


def test_a_row_lists_its_concepts_by_status():
    assert rows("Liver: 2 cm cyst. No mass.\nSpleen: Normal.\nKidneys: Possible stone.") == [
        OrganRow("liver", "2 cm cyst. No mass.", True, ["cyst"], ["mass"], []),
        OrganRow("spleen", "Normal.", False, ["normal"], [], []),
        OrganRow("kidneys", "Possible stone.", True, [], [], ["stone"]),
    ]


def test_a_concept_on_one_side_is_supported_and_normal_is_not():
    (row,) = rows("The right kidney is normal, with no stone. The left kidney has a stone.")
    assert (row.supported, row.absent) == (["stone"], [])


def test_a_finding_outside_the_vocabulary_is_not_taught_as_normal():
    (row,) = rows("The liver is normal in size but shows capsular retraction.")
    assert (row.abnormal, row.supported) == (True, [])


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (
            "The liver, adrenal glands and pancreas are unremarkable.",
            {
                "liver": "The liver is unremarkable.",
                "pancreas": "The pancreas is unremarkable.",
                "adrenal glands": "The adrenal glands are unremarkable.",
            },
        ),
        (
            "The liver is fatty and the spleen is normal.",
            {"liver": "The liver is fatty.", "spleen": "The spleen is normal."},
        ),
        (
            "There is a 1.5 cm hepatic cyst. It is unchanged. The aorta is calcified.",
            {"liver": "There is a 1.5 cm hepatic cyst. It is unchanged."},
        ),
        (
            "The pancreas lies next to the colon but shows no mass.",
            {"pancreas": "The pancreas lies next to the colon but shows no mass."},
        ),
        (
            "There is a hepatic cyst, follow-up is advised. Findings were discussed with the surgeon.",
            {"liver": "There is a hepatic cyst."},
        ),
        (
            "HISTORY: Cirrhosis.\nCOMPARISON: Liver MRI.\nFINDINGS: Renal cyst.\nIMPRESSION: Renal cysts.",
            {"kidneys": "Renal cyst."},
        ),
        (
            "<p><b>FINDINGS:</b></p><p>The liver is&nbsp;normal.<br/>Renal cyst < 5 mm.</p>",
            {"liver": "The liver is normal.", "kidneys": "Renal cyst < 5 mm."},
        ),
        ("Liver: Normal\\.br\\Spleen: Enlarged", {"liver": "Normal.", "spleen": "Enlarged."}),
    ],
)
def test_a_row_holds_its_organs_words_about_this_study(text, expected):
    assert texts(text) == expected


def test_surgery_after_a_normal_statement_is_not_that_organs():
    found = rows("Heart size is normal status post sternotomy.", "chest-xray")
    assert {row.organ: row.abnormal for row in found} == {"heart": False, "devices": True}


def test_lines_in_the_lung_are_no_devices():
    assert "devices" not in texts("There are septal lines at both lung bases.", "chest-xray")


def test_a_users_vocabulary_splits_too():
    neck = ConceptVocabulary(
        {"thyroid": {"normal": ["normal"], "goiter": ["goiter"]}, "larynx": {"normal": ["normal"]}}
    )
    found = split_report("There is a goiter. The larynx is normal.", neck)
    assert [(row.organ, row.abnormal, row.supported) for row in found] == [
        ("thyroid", True, ["goiter"]),
        ("larynx", False, ["normal"]),
    ]


@pytest.mark.parametrize("concepts", ["abdominal-ct", "chest-xray", "chest-ct"])
def test_any_word_salad_gives_consistent_rows(concepts):
    words = [word for text, _ in FLAGGED for word in text.split(" ")]
    words += list("():;,.-/?*") * 60 + ["\n", "\n\n", "heart", "lungs", "but", "and", "with"] * 60
    chance = random.Random(0)
    for _ in range(400):
        text = " ".join(chance.choices(words, k=chance.randint(0, 14)))
        for row in rows(text, concepts):
            named = [*row.supported, *row.absent, *row.uncertain]
            assert row.text.strip(), text
            assert len(set(named)) == len(named), text
            assert set(named) <= set(bundled(concepts).organs[row.organ]), text
            assert not (row.abnormal and "normal" in named), text


def test_what_is_no_report_is_refused():
    with pytest.raises(DlossError, match="limit is 200,000"):
        rows("a" * (MAX_REPORT_CHARACTERS + 1))
    with pytest.raises(DlossError, match="must be text"):
        rows(None)


def test_flags_agree_with_the_labels_of_the_public_reports(public_data):
    wrong, total = disagreements(public_data / "abdominal_ct" / "reports.jsonl")
    assert len(wrong) <= 0.05 * total
    agreed, total = openi_agreement(public_data / "openi" / "reports.csv", "validation")
    assert agreed >= 0.95 * total
