from xml.etree import ElementTree

import pytest

from dloss_hf import ConceptTokenizerMap, ConceptVocabulary, DiagnosticLossConfig, DlossError, show_targets
from dloss_hf.models.tiny_tokenizer import train_tokenizer
from dloss_hf.targets.report_view import COLOURS

REPORT = "The heart is enlarged. No pleural effusion. Pneumonia cannot be excluded."
MARKUP = '<img src="x"> & <b>$5</b>'
ODD = ConceptVocabulary({f"knee {MARKUP}": {f"tear {MARKUP}": ["torn", f"rip {MARKUP}"]}}, name=MARKUP)


def parsed(view):
    return ElementTree.fromstring(view._repr_html_().replace("<br>", "<br/>"))


def coloured(view):
    """The words of the report that have each role's colour."""
    roles = {colour: role for role, colour in COLOURS.items()}
    marks = parsed(view).find("p").iter("mark")
    return [(mark.text, roles[mark.get("style").split(";")[0].split(":")[1]]) for mark in marks]


def report_text(view):
    paragraph = parsed(view).find("p")
    for note in paragraph.iter("sub"):
        note.text = ""
    return "".join(paragraph.itertext())


@pytest.mark.parametrize(("rules", "denied"), [("reference", "no target"), ("paper", "unsupported")])
def test_mentions_take_the_colour_of_their_target(rules, denied):
    view = show_targets(REPORT, "chest-xray", DiagnosticLossConfig(target_rules=rules))
    assert coloured(view) == [
        ("heart is enlarged", "supported"),
        ("pleural effusion", denied),
        ("Pneumonia", denied),
    ]
    assert view.concepts["supported"] == ["heart/cardiomegaly"]
    assert "pleura/pleural effusion" in view.concepts[denied]
    assert "pleura/pneumothorax" in view.concepts["unsupported"]
    assert "enlarged [cardiomegaly: present]. No pleural effusion [absent]." in repr(view)


def test_normal_wording_outside_the_abnormal_sentence_has_no_target():
    view = show_targets("The lungs are clear. There is a nodule.", "chest-xray")
    assert coloured(view) == [("clear", "no target"), ("nodule", "supported")]


def test_an_organ_row_has_targets_in_its_organ_alone():
    view = show_targets("Simple cyst.", "abdominal-ct", DiagnosticLossConfig.paper(), organ="Kidney")
    assert view.concepts["supported"] == ["kidneys/cyst"]
    assert {name.split("/")[0] for name in view.concepts["unsupported"]} == {"kidneys"}


@pytest.mark.parametrize(("weight", "underlined"), [(0.1, "There is a nodule"), (0.0, "")])
def test_the_clause_is_underlined_if_it_has_a_weight(weight, underlined):
    config = DiagnosticLossConfig(lambda_clause=weight)
    paragraph = parsed(show_targets("No edema. There is a nodule today.", "chest-xray", config)).find("p")
    assert "".join(text for part in paragraph.iter("u") for text in part.itertext()) == underlined


@pytest.mark.parametrize(
    "text", ["", "Nothing.", "Hydropneumothorax.\n\n  Consolidation.", f"{MARKUP} edema"]
)
def test_the_report_is_shown_letter_for_letter(text):
    assert report_text(show_targets(text, "chest-xray")) == text


def test_names_from_a_vocabulary_stay_text():
    token_map = ConceptTokenizerMap(train_tokenizer([f"torn rip {MARKUP}"]), ODD)
    for view in (show_targets(f"It is torn. {MARKUP}", ODD), token_map):
        tree = parsed(view)
        assert not {"img", "b"} & {element.tag for element in tree.iter()}
        assert f"knee {MARKUP}/tear {MARKUP}" in "".join(tree.itertext())


def test_a_report_that_is_no_text_is_refused():
    with pytest.raises(DlossError, match="must be text"):
        show_targets(None, "chest-xray")


@pytest.mark.parametrize(("token_sets", "marked"), [("distinctive", [" cyst"]), ("all", [" renal", " cyst"])])
def test_the_audit_marks_the_pieces_that_count(token_sets, marked):
    organs = {"kidney": {"cyst": ["renal cyst"], "stone": ["renal stone"]}, "liver": {"mass": ["mass"]}}
    tokenizer = train_tokenizer(["renal cyst", "renal stone", "mass"])
    token_map = ConceptTokenizerMap(tokenizer, ConceptVocabulary(organs), token_sets)
    rows = {row.find("th").text: row for row in parsed(token_map.show("kidney")).iter("tr")}
    assert list(rows) == ["kidney/cyst", "kidney/stone"]
    assert [mark.text for mark in rows["kidney/cyst"].iter("mark")] == marked
    assert "".join(rows["kidney/cyst"][-1].itertext()).strip() == "renal| cyst"
    assert len(list(parsed(token_map).iter("tr"))) == 3
