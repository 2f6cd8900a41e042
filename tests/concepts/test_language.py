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


OWN_RULES = {
    "Spanish": (["derrame pleural", "neumotórax"], {"negation_before": ["no", "sin"]}),
    "German": (["Erguss", "Infiltrat"], {"negation_before": ["kein"]}),
    "French": (["épanchement", "opacité"], {"negation_before": ["pas d'", "pas de"]}),
    "Italian": (["versamento pleurico", "nodulo"], {"negation_before": ["non"]}),
    "Russian": (["выпот", "пневмоторакс"], {"negation_before": ["без"], "negation_after": ["нет"]}),
    "Chinese": (["胸腔积液", "气胸"], {"negation_before": ["未见", "无"]}),
    "Japanese": (["胸水", "気胸"], {"negation_after": ["なし", "認めない"]}),
    "Korean": (["흉수", "기흉"], {"negation_after": ["없"]}),
    "Thai": (["น้ำในปอด", "ก้อน"], {"negation_before": ["ไม่พบ"]}),
    "Hindi": (["बहाव", "गांठ"], {"negation_after": ["नहीं"]}),
    "Arabic": (["انصباب", "استرواح"], {"negation_before": ["لا يوجد"]}),
}


@pytest.mark.parametrize(
    ("language", "text", "expected"),
    [
        ("Spanish", "Derrames pleurales bilaterales. Neumotorax derecho.", "+a, +b"),
        ("Spanish", "SIN DERRAME PLEURAL NI NEUMOTO\u0301RAX.", "-a, -b"),
        ("Spanish", "Sin derrame pleural, pequeño neumotórax.", "-a, +b"),
        ("Spanish", "No hay masas, gran derrame pleural ni neumotórax.", "-a, -b"),
        ("German", "Keine Ergüsse, Infiltrate.", "-a, -b"),
        ("German", "Keinen Erguss, deutliche Infiltrate links.", "-a, +b"),
        ("French", "Pas d'épanchement. L\u2019opacite persiste.", "-a, +b"),
        ("Italian", "Versamenti pleurici. Non noduli.", "+a, -b"),
        ("Russian", "С выпотом. Пневмоторакса нет.", "+a, -b"),  # noqa: RUF001
        ("Chinese", "未见气胸\uff0c右侧可见胸腔积液。", "-b, +a"),
        ("Chinese", "未见气胸,胸腔积液。", "-b, +a"),
        ("Chinese", "未见气胸、胸腔积液。", "-b, -a"),
        ("Chinese", "无气胸\uff01胸腔积液", "-b, +a"),
        ("Japanese", "胸水あり。気胸は認めない。", "+a, -b"),
        ("Korean", "흉수가 있음. 기흉은 없음.", "+a, -b"),
        ("Thai", "พบน้ำในปอด. ไม่พบก้อน", "+a, -b"),
        ("Hindi", "बहाव है। गांठ नहीं है।", "+a, -b"),
        ("Arabic", "لا يوجد انصباب\u060c يوجد استرواح", "-a, +b"),
    ],
)
def test_a_negation_is_all_that_another_language_needs(language, text, expected):
    (a, b), rules = OWN_RULES[language]
    vocabulary = ConceptVocabulary({"x": {"a": [a], "b": [b]}}, rules={"language": language, **rules})
    assert findings(vocabulary, text) == expected
    assert vocabulary.language_warning([text]) is None


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("(+) drusen, (-) DME", "+drusen, -DME"),
        ("OD: (-) diffuse DME (+) soft drusen", "-DME, +drusen"),
        ("Macula (\u2212) DME, drusen", "-DME, +drusen"),
        ("Drusen (-) DME (+)", "-drusen, +DME"),
        ("No DME, (+) drusen", "-DME, +drusen"),
        ("HER2-", "-HER2"),
        ("ER+/HER2- carcinoma", "+ER, -HER2, +carcinoma"),
        ("ER- HER2+", "-ER, +HER2"),
        ("ER-, HER2-.", "-ER, -HER2"),
        ("ER positive and HER2 negative", "+ER, -HER2"),
        ("HER2-negative carcinoma", "-HER2, +carcinoma"),
        ("ER +ve, HER2 -ve", "+ER, -HER2"),
        ("HER2-positive", "+HER2"),
        ("Drusen- large", "+drusen"),
        ("The margins are uninvolved by carcinoma.", "-carcinoma"),
        ("The margin is not involved by carcinoma.", "-carcinoma"),
        ("The nodes are carcinoma-free.", "-carcinoma"),
    ],
)
def test_the_signs_and_wording_of_other_fields(text, expected):
    names = ("drusen", "DME", "ER", "HER2", "carcinoma")
    assert findings(ConceptVocabulary({"x": {name: [name] for name in names}}), text) == expected
