import pytest

from dloss_hf import ConceptVocabulary
from tests.concepts.reading import bundled, findings

ENGLISH = [
    "No pneumothorax.",
    "Cardiomegaly.",
    "Normal chest",
    "De novo effusion in the left base, PE unlikely.",
]
TERSE = [
    "ET tube ok",
    "LA DILATED. PAS STAIN +VE.",
    "ETT 4 cm, NGT ok, R IJ CVC, sm L eff, bibas atx, s/p Roux-en-Y",
    "Sjögren ILD, 5 µg",
]


@pytest.mark.parametrize(
    "report",
    [
        "Kein Pneumothorax.",
        "KEIN PNEUMOTHORAX. HERZ NORMAL GROSS.",
        "Pas de pneumothorax.",
        "Sin derrame pleural ni neumotórax.",
        "Geen pneumothorax.",
        "Herz normal. Lunge frei.",
        "Pleuraerguss links.",
        "No hay derrame pleural.",
        "No se observa neumotórax.",
        "Cardiomegalia.",
        "Absence de pneumothorax.",
        "Cardiomégalie.",
        "Sem pneumotórax.",
        "Non pneumotorace.",
        "Non versamento pleurico.",
        "Hart en longen normaal.",
        "无气胸",
        "Пневмоторакса нет.",
        "未见气胸。",
    ],
)
def test_another_language_draws_a_warning_without_report_text(report):
    warning = bundled("chest-xray").language_warning([*ENGLISH, report])
    assert warning.startswith("1 of 5 sampled reports do not seem to be in English")
    assert report not in warning
    assert "label columns" in warning
    assert '"rules" for that language' in warning


def test_english_and_empty_reports_draw_none():
    assert bundled("chest-xray").language_warning([*ENGLISH, *TERSE, "", None]) is None
    assert bundled("chest-xray").language_warning([]) is None


def test_rules_for_another_language_replace_the_english_ones():
    german = ConceptVocabulary(
        {"Pleura": {"Erguss": ["Erguss", "Ergüsse"], "Pneumothorax": ["Pneumothorax"]}},
        rules={
            "language": "German",
            "negation_before": ["{kein|keine}", "ohne"],
            "negation_after": ["nicht nachweisbar"],
            "uncertainty_before": ["V.a."],
            "scope_ends": ["aber"],
            "or_words": ["oder"],
            "abbreviations": ["V.a."],
            "sections": {"history": ["Anamnese"], "findings": ["Befund"]},
        },
    )
    assert findings(german, "Kein Pneumothorax oder Erguss.") == "-Pneumothorax, -Erguss"
    assert findings(german, "Kein Pneumothorax, aber ERGÜSSE.") == "-Pneumothorax, +Erguss"
    assert findings(german, "V.a. Erguss.") == "?Erguss"
    assert findings(german, "Anamnese: Erguss. Befund: Erguss nicht nachweisbar.") == "?Erguss, -Erguss"
    assert findings(german, "No Erguss.") == "+Erguss"
    assert german.language_warning(["Kein Pneumothorax."]) is None


def test_a_language_without_spaces():
    chinese = ConceptVocabulary(
        {"胸膜": {"气胸": ["气胸"], "积液": ["胸腔积液"]}},
        rules={"language": "Chinese", "negation_before": ["未见"]},
    )
    assert findings(chinese, "未见气胸。左侧胸腔积液。") == "-气胸, +积液"


def test_added_rules_keep_the_english_ones():
    chest = bundled("chest-xray").extend(rules={"negation_before": ["nil"], "false_triggers": ["possible"]})
    assert findings(chest, "Nil effusion. No mass. Possible edema.") == "-pleural effusion, -mass, +edema"
    assert findings(bundled("chest-xray"), "Possible edema.") == "?edema"
