import json

import pytest

from dloss_hf import DlossError, LabelFile
from dloss_hf.targets.report_targets import report_targets
from dloss_hf.targets.row_columns import read_row_columns
from tests.concepts.reading import bundled
from tests.reports.builders import write_rows

HEART, EFFUSION, EDEMA = "heart/cardiomegaly", "pleura/pleural effusion", "lungs/edema"
HEADER = ["study_id", "Cardiomegaly", "Pleural Effusion", "Edema", "No Finding"]
CHEXPERT = (
    "No Finding,Enlarged Cardiomediastinum,Cardiomegaly,Lung Opacity,Lung Lesion,Edema,Consolidation,"
    "Pneumonia,Atelectasis,Pneumothorax,Pleural Effusion,Pleural Other,Fracture,Support Devices"
)
CT_RATE = (
    "Medical material,Arterial wall calcification,Cardiomegaly,Pericardial effusion,"
    "Coronary artery wall calcification,Hiatal hernia,Lymphadenopathy,Emphysema,Atelectasis,Lung nodule,"
    "Lung opacity,Pulmonary fibrotic sequela,Pleural effusion,Mosaic attenuation pattern,"
    "Peribronchial thickening,Consolidation,Bronchiectasis,Interlobular septal thickening"
)


def from_columns(tmp_path, *rows, concepts="chest-xray", **options):
    return LabelFile.from_columns(write_rows(tmp_path / "labels.csv", *rows), bundled(concepts), **options)


def sides(labels, *sample):
    keys = labels.for_row(*sample)
    return set(keys["supported"]), set(keys["unsupported"])


def spec(sample_id="007::liver", **changes):
    return {
        "schema_version": "diagnostic-loss-spec-v1",
        "sample_id": sample_id,
        "text_unit": "liver finding",
        "positive_concepts": [{"name": "cyst", "phrases": ["cyst", " cyst", "cysts"], "weight": 2}],
        "negative_concepts": [{"name": "normal", "phrases": ["normal"]}],
        **changes,
    }


def from_targets(tmp_path, *rows, concepts=None):
    path = tmp_path / "targets.jsonl"
    path.write_text("\n".join(map(json.dumps, rows)))
    return LabelFile.from_targets(path, concepts)


@pytest.mark.parametrize(
    "cells",
    [("1", "0", "-1"), ("1.0", "0.0", "-1.0"), ("1,0", "0,0", "\N{MINUS SIGN}1"), ("TRUE", "No", "-1.0E+00")],
)
def test_one_is_supported_zero_is_not_and_minus_one_is_neither(tmp_path, cells):
    assert sides(from_columns(tmp_path, HEADER, ["007", *cells, ""]), "007") == ({HEART}, {EFFUSION})


def test_what_a_blank_means(tmp_path):
    rows = (HEADER, ["a", "1", "", "0", ""], ["b", "", "", "", "1"], ["c", "", "", "", ""])
    labels = from_columns(tmp_path, *rows)
    assert sides(labels, "a") == ({HEART}, {EFFUSION, EDEMA})
    assert sides(labels, "b") == (set(), {HEART, EFFUSION, EDEMA})
    assert sides(labels, "c") == (set(), set())
    assert sides(from_columns(tmp_path, *rows, blank="ignore"), "a") == ({HEART}, {EDEMA})


def test_an_organ_row_gets_its_own_concepts_and_mimic_ids_match(tmp_path):
    labels = from_columns(tmp_path, HEADER, ["50000001", "1", "0", "0", ""])
    assert sides(labels, "s50000001", "heart") == ({"cardiomegaly"}, set())
    assert sides(labels, 50000001, "lungs") == (set(), {"edema"})


@pytest.mark.parametrize(
    ("concepts", "others", "cells", "findings", "count"),
    [
        ("chest-xray", "Path,Sex,Age,Frontal/Lateral,AP/PA", "a,Male,1,Frontal,AP", CHEXPERT, 13),
        ("chest-xray", "subject_id,study_id", "1,a", CHEXPERT, 13),
        ("chest-ct", "VolumeName", "a", CT_RATE, 18),
    ],
    ids=["CheXpert", "MIMIC-CXR", "CT-RATE"],
)
def test_public_label_tables_need_no_options(tmp_path, concepts, others, cells, findings, count):
    header = [*others.split(","), *findings.split(",")]
    labels = from_columns(
        tmp_path, header, cells.split(",") + ["1"] * len(findings.split(",")), concepts=concepts
    )
    assert len(labels.for_row("a")["supported"]) == count


def test_the_order_of_columns_changes_nothing(tmp_path):
    rows = (HEADER, ["a", "1", "1", "1", ""])
    assert from_columns(tmp_path, *rows).for_row("a") == from_columns(
        tmp_path, *(row[::-1] for row in rows)
    ).for_row("a")


def test_a_title_above_the_labels_changes_nothing(tmp_path):
    labels = from_columns(
        tmp_path, ["Labels", "of", "the", "second", "reading"], HEADER, ["a", "1", "0", "-1", ""]
    )
    assert sides(labels, "a") == ({HEART}, {EFFUSION})


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        (
            [["id", "Edema", "Cardiomegally"], ["a", 1, 0]],
            "'Cardiomegally'.*nearest valid name is 'cardiomegaly'",
        ),
        ([["id", "Edema"], ["a", 1], ["b", 2]], "row 3: column 'Edema' holds '2'"),
        ([["id", "Edema"], ["a", 0.7]], "row 2: column 'Edema' holds '0.7'"),
        ([["id", "Edema"], ["a", 1], ["a", 0]], "row 3: duplicate id 'a'"),
        ([["id", "note"], ["a", "seen"]], "no column that names a concept"),
        ([["scan", "Edema"], ["a", 1]], "no column 'id'. Its columns are: 'scan', 'Edema'"),
        ([["id", "Edema"]], "no rows"),
    ],
)
def test_a_faulty_label_table_is_refused(tmp_path, rows, message):
    with pytest.raises(DlossError, match=message):
        from_columns(tmp_path, *rows)


def test_a_sample_with_no_row_is_an_error(tmp_path):
    with pytest.raises(DlossError, match=r"no labels for the id '7'.*look like '007'"):
        from_columns(tmp_path, HEADER, ["007", 1, 0, 0, ""]).for_row(7)


def test_the_authors_targets_bring_their_phrases_and_weights(tmp_path):
    labels = from_targets(tmp_path, spec(sample_weight=0.5))
    assert {name: list(phrases) for name, phrases in labels.vocabulary.organs["liver"].items()} == {
        "cyst": ["cyst", "cysts"],
        "normal": ["normal"],
    }
    columns = read_row_columns(labels.for_row("007", "liver"), labels.vocabulary)
    targets = report_targets("The liver is normal.", columns, labels.vocabulary, "paper")
    assert (targets.supported, targets.unsupported) == ({("liver", "cyst"): 2}, {("liver", "normal"): 1})
    assert columns.sample_weight == 0.5


def test_targets_that_name_no_organ_are_for_the_whole_report(tmp_path):
    labels = from_targets(tmp_path, spec("007", text_unit="report"))
    assert sides(labels, "007") == ({"report/cyst"}, {"report/normal"})


def test_targets_can_use_a_vocabulary_in_the_authors_format(tmp_path):
    path = tmp_path / "theirs.json"
    path.write_text(
        json.dumps({"name": "theirs", "organs": {"liver": {"normal": ["fine"], "cyst": ["bleb"]}}})
    )
    labels = from_targets(tmp_path, spec(), concepts=path)
    assert list(labels.vocabulary.organs["liver"]["cyst"]) == ["bleb"]
    assert sides(labels, "007::liver") == ({"cyst"}, {"normal"})


def test_phrases_that_differ_between_rows_are_pooled_with_a_warning(tmp_path):
    other = spec("008::liver", positive_concepts=[{"name": "cyst", "phrases": ["bleb"]}])
    with pytest.warns(UserWarning, match="'liver/cyst' differ"):
        labels = from_targets(tmp_path, spec(), other)
    assert list(labels.vocabulary.organs["liver"]["cyst"]) == ["cyst", "cysts", "bleb"]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"schema_version": "v2"}, "must be 'diagnostic-loss-spec-v1'"),
        ({"sample_id": "007::liver"}, "duplicate id"),
        ({"sample_weight": -1}, "a weight must be"),
        ({"positive_concepts": ["cyst"]}, "list of objects"),
        ({"positive_concepts": [{"name": "normal"}]}, "both positive and negative"),
        ({"positive_concepts": [{"name": "cist"}]}, "nearest valid name is 'cyst'"),
    ],
)
def test_a_faulty_target_names_its_row(tmp_path, changes, message):
    with pytest.raises(DlossError, match=f"row 2: .*{message}"):
        from_targets(tmp_path, spec(), spec("008::liver") | changes, concepts=bundled("abdominal-ct"))


@pytest.mark.parametrize(
    ("column", "cells", "is_refused"),
    [
        ("Pleural Efusion", "0?1", True),
        ("Pleural Efusion", "01??", True),
        ("Pleural Efusion", "   ", True),
        ("Gout", "0?1", True),
        ("Views", "11223", False),
        ("Nodule size", "1357", False),
        ("Comment", "  x", False),
    ],
)
def test_stray_cells_do_not_hide_an_unknown_label_column(tmp_path, column, cells, is_refused):
    rows = [["id", "Edema", column], *([number, 1, cell] for number, cell in enumerate(cells))]
    if is_refused:
        with pytest.raises(DlossError, match=f"column '{column}'"):
            from_columns(tmp_path, *rows)
    else:
        assert sides(from_columns(tmp_path, *rows), 0) == ({EDEMA}, set())
