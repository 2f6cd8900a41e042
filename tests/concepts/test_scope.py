import textwrap

import pytest

from dloss_hf import ConceptVocabulary
from tests.concepts.reading import bundled, findings

COMMON_FAILURES = [
    ("No edema, effusion or pneumothorax.", "-edema, -pleural effusion, -pneumothorax"),
    ("Pneumonia cannot be excluded.", "?pneumonia"),
    ("No change in the left effusion.", "+pleural effusion"),
    ("The effusion has resolved.", "-pleural effusion"),
    ("The effusion has partially resolved.", "+pleural effusion"),
    ("The effusion has not resolved.", "+pleural effusion"),
    ("Pneumothorax: none", "-pneumothorax"),
    ('"pneumothorax": false', "-pneumothorax"),
    ("No pneumothorax, but a small effusion remains.", "-pneumothorax, +pleural effusion"),
]
LISTS = [
    ("No mass, large effusion, or pneumothorax is seen.", "-mass, -pleural effusion, -pneumothorax"),
    ("No mass, effusion, pneumothorax.", "-mass, -pleural effusion, -pneumothorax"),
    ("No mass, large effusion, pneumothorax identified.", "-mass, -pleural effusion, -pneumothorax"),
    ("No effusion/pneumothorax.", "-pleural effusion, -pneumothorax"),
    ("Neither edema nor effusion.", "-edema, -pleural effusion"),
    ("No edema is seen, nor is there an effusion.", "-edema, -pleural effusion"),
    ("Negative for: edema, effusion.", "-edema, -pleural effusion"),
    ("The lungs are free of edema and consolidation.", "-edema, -consolidation"),
    ("The film does not show edema, nodules and masses.", "-edema, -nodule, -mass"),
    ("No opacity (such as pneumonia) or effusion.", "-opacity, -pneumonia, -pleural effusion"),
    ("No opacity to suggest pneumonia.", "-opacity, -pneumonia"),
    ("No opacity is seen that is concerning for pneumonia.", "-opacity, -pneumonia"),
    ("No opacity consistent with pneumonia.", "-opacity, -pneumonia"),
    ("No 5 mm or larger nodule.", "-nodule"),
    ("No left or right pneumothorax.", "-pneumothorax"),
    ("No acute, displaced rib fracture.", "-fracture"),
    ("No right-sided effusion and no edema.", "-pleural effusion, -edema"),
    ("Effusion and pneumothorax are not seen.", "-pleural effusion, -pneumothorax"),
    ("Edema, effusion, or pneumothorax is not identified.", "-edema, -pleural effusion, -pneumothorax"),
]
SCOPE_ENDS = [
    ("No pneumothorax; effusion on the left.", "-pneumothorax, +pleural effusion"),
    ("No pneumothorax, however edema persists.", "-pneumothorax, +edema"),
    ("No pneumothorax, small left effusion.", "-pneumothorax, +pleural effusion"),
    ("No pneumothorax, large left effusion.", "-pneumothorax, +pleural effusion"),
    ("No pneumothorax, effusion unchanged.", "-pneumothorax, +pleural effusion"),
    ("No pneumothorax, heart enlarged.", "-pneumothorax, +cardiomegaly"),
    ("There is no pneumothorax and the heart is enlarged.", "-pneumothorax, +cardiomegaly"),
    ("No pneumothorax and there is edema.", "-pneumothorax, +edema"),
    ("No pneumothorax and no change in the effusion.", "-pneumothorax, +pleural effusion"),
    ("No pneumothorax after removal of the drain.", "-pneumothorax, -support devices"),
    ("No mass other than the known granuloma.", "-mass, +granuloma"),
    ("No cause for the effusion is found.", "+pleural effusion"),
    ("No effusion, possible edema.", "-pleural effusion, ?edema"),
    ("Cardiomegaly without edema.", "+cardiomegaly, -edema"),
    ("Cardiomegaly (no edema) and effusion.", "+cardiomegaly, -edema, +pleural effusion"),
    ("An opacity without cavitation is consistent with pneumonia.", "+opacity, -cavity, +pneumonia"),
    ("An opacity without cavitation may be pneumonia.", "+opacity, -cavity, ?pneumonia"),
    ("Atelectasis, not pneumonia, and scarring.", "+atelectasis, -pneumonia, +scarring"),
    ("Small effusion, pneumothorax not seen.", "+pleural effusion, -pneumothorax"),
    ("The effusion is stable and the edema has resolved.", "+pleural effusion, -edema"),
    ("Stable effusion with resolved edema.", "+pleural effusion, -edema"),
    ("Stable effusion and the edema has resolved.", "+pleural effusion, -edema"),
    ("Resolved edema and new effusion.", "-edema, +pleural effusion"),
    ("No effusion. Edema.", "-pleural effusion, +edema"),
    ("No effusion.Edema.", "-pleural effusion, +edema"),
    ("no effusion . edema .", "-pleural effusion, +edema"),
    ("No effusion IMPRESSION: edema", "-pleural effusion, +edema"),
    ("Pleura: no effusion Lungs: edema", "-pleural effusion, +edema"),
    ("No 1.5 cm nodule.", "-nodule"),
    ("No lesion, e.g. a nodule or mass.", "-nodule, -mass"),
]
FALSE_NEGATIONS = [
    ("No significant interval change in edema or effusion.", "+edema, +pleural effusion"),
    ("No increase in the pneumothorax.", "+pneumothorax"),
    ("The nodule has not changed.", "+nodule"),
    ("The nodule is not calcified.", "+nodule"),
    ("The nodule was not seen on the prior film.", "+nodule"),
    ("Not only edema but also effusion.", "+edema, +pleural effusion"),
    ("Non-displaced rib fracture.", "+fracture"),
    ("Near complete resolution of the edema.", "+edema"),
    ("The edema has almost completely resolved.", "+edema"),
    ("The edema has not yet fully resolved.", "+edema"),
    ("No resolution of the effusion.", "+pleural effusion"),
    ("Resolving pneumonia.", "+pneumonia"),
]
RESOLVED = [
    ("Interval resolution of the effusion.", "-pleural effusion"),
    ("The edema has now completely resolved.", "-edema"),
    ("The edema has since resolved.", "-edema"),
    ("The effusion, seen last week, has resolved.", "-pleural effusion"),
    ("The effusion which was seen last week has resolved.", "-pleural effusion"),
    ("The nodule is no longer visible.", "-nodule"),
    ("The chest tube has been removed.", "-support devices"),
    ("Pneumothorax is absent.", "-pneumothorax"),
    ("Pneumonia has been ruled out.", "-pneumonia"),
]
HEDGES = [
    ("Cannot exclude a small effusion.", "?pleural effusion"),
    ("Pneumonia cannot be entirely ruled out.", "?pneumonia"),
    ("Pneumonia can't be excluded.", "?pneumonia"),
    ("Pneumonia is not excluded.", "?pneumonia"),
    ("Rule out pneumonia.", "?pneumonia"),
    ("Opacity, pneumonia not excluded.", "+opacity, ?pneumonia"),
    ("The opacity may represent atelectasis or pneumonia.", "+opacity, ?atelectasis, ?pneumonia"),
    ("The opacity may be due to edema.", "+opacity, ?edema"),
    (
        "The opacity could reflect scar, atelectasis, or a small effusion.",
        "+opacity, ?scarring, ?atelectasis, ?pleural effusion",
    ),
    ("An opacity from atelectasis vs. pneumonia.", "+opacity, ?atelectasis, ?pneumonia"),
    ("Opacity concerning for pneumonia.", "+opacity, ?pneumonia"),
    ("Opacity, likely atelectasis.", "+opacity, +atelectasis"),
    ("An effusion may be present.", "?pleural effusion"),
    ("?pneumonia", "?pneumonia"),
    ("Is there an effusion?", "?pleural effusion"),
    ("Possible edema, no effusion.", "?edema, -pleural effusion"),
    ("Compared with May 2020 the effusion is larger.", "+pleural effusion"),
]
FORMS = [
    ("Pneumothorax: No\nEffusion: Yes", "-pneumothorax, +pleural effusion"),
    ("Pneumothorax: no, effusion: yes, edema: possible", "-pneumothorax, +pleural effusion, ?edema"),
    ("Pneumothorax: None Effusion: Small", "-pneumothorax, +pleural effusion"),
    ("Pneumothorax:\n  none seen", "-pneumothorax"),
    ("Pneumothorax - absent", "-pneumothorax"),
    ("Pneumothorax (-)", "-pneumothorax"),
    ("**Effusion/pneumothorax:** None.", "-pleural effusion, -pneumothorax"),
    ("Pneumothorax: No pneumothorax is seen.", "-pneumothorax"),
    ("Effusion: no change.", "+pleural effusion"),
    ("Effusion: small, no pneumothorax.", "+pleural effusion, -pneumothorax"),
    (
        '{"pneumothorax": false, "pleural_effusion": true, "edema": 0}',
        "-pneumothorax, +pleural effusion, -edema",
    ),
    ('{"pneumothorax":false,"edema":true}', "-pneumothorax, +edema"),
    ("| Pneumothorax | No |\n| Edema | Yes |", "-pneumothorax, +edema"),
    ("- no pneumothorax\n- edema", "-pneumothorax, +edema"),
    ("No pneumothorax\nEdema", "-pneumothorax, +edema"),
    ("No evidence of:\n- pneumothorax\n- edema", "-pneumothorax, -edema"),
]
SECTIONS = [
    ("Indication: fall. Chest pain: pneumothorax. Findings: edema.", "?pneumothorax, +edema"),
    ("INDICATION: Pneumonia. No edema. FINDINGS: Effusion.", "?pneumonia, -edema, +pleural effusion"),
    ("Clinical history:\nCough. Known emphysema.\n\nThere is edema.", "?emphysema, +edema"),
    ("HISTORY\nPneumonia\nFINDINGS\nEdema", "?pneumonia, +edema"),
    ("History: emphysema. PORTABLE AP CHEST: Edema.", "?emphysema, +edema"),
    ("Comparison: CT for pneumonia. There is edema.", "?pneumonia, +edema"),
    ("History of pneumonia. Edema.", "?pneumonia, +edema"),
]
ACROSS_WORDS = [
    ("The heart is mildly enlarged.", "+cardiomegaly"),
    ("The heart is not enlarged.", "-cardiomegaly"),
    ("The heart may be enlarged.", "?cardiomegaly"),
    ("No enlargement of the cardiac silhouette.", "-cardiomegaly"),
    ("Heart size is moderately increased.", "+cardiomegaly"),
    ("Heart: mildly enlarged.", "+cardiomegaly"),
    ("The heart is stable. It is enlarged.", "+cardiomegaly"),
    ("The heart is normal and the hilar nodes are enlarged.", "+lymphadenopathy"),
    ("The heart is obscured by a large effusion.", "+pleural effusion"),
    ("Normal heart size with increased opacity.", "+opacity"),
    ("Heart size is normal, large hiatal hernia.", "+hiatal hernia"),
    ("Lung volumes remain low.", "+low lung volumes"),
    ("The aorta is calcified and tortuous.", "+atherosclerosis, +tortuous aorta"),
    ("Calcified and tortuous aorta.", "+atherosclerosis, +tortuous aorta"),
    ("A calcified granuloma lies next to the aorta.", "+granuloma"),
    ("No pleural or pericardial effusion.", "-pleural effusion, -pericardial effusion"),
    ("Pericardial effusion.", "+pericardial effusion"),
    ("Shoulder joint effusion.", ""),
    ("Subcutaneous emphysema.", "+subcutaneous emphysema"),
    ("Pulmonary oedema and haemothoraces.", "+edema, +pleural effusion"),
]
PROSE = COMMON_FAILURES + LISTS + FALSE_NEGATIONS + RESOLVED + HEDGES + ACROSS_WORDS


@pytest.mark.parametrize(("text", "expected"), PROSE + SCOPE_ENDS + FORMS + SECTIONS)
def test_statuses(text, expected):
    assert findings(bundled("chest-xray"), text) == expected


@pytest.mark.parametrize("recase", [str.upper, str.lower, str.title])
def test_letter_case_changes_nothing(recase):
    chest = bundled("chest-xray")
    assert [findings(chest, recase(text)) for text, _ in PROSE] == [expected for _, expected in PROSE]


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\n "])
@pytest.mark.parametrize("recase", [str, str.upper, str.lower])
@pytest.mark.parametrize("width", [16, 24, 40, 72])
def test_hard_wrapping_changes_nothing(width, recase, newline):
    chest = bundled("chest-xray")
    report = recase(" ".join(text for text, _ in PROSE if text.endswith(".")))
    wrapped = newline.join(textwrap.wrap(report, width, break_long_words=False, break_on_hyphens=False))
    assert [(found.concept, found.status) for found in chest.tag(wrapped)] == [
        (found.concept, found.status) for found in chest.tag(report)
    ]


@pytest.mark.parametrize(
    ("phrase", "text", "expected"),
    [
        ("no  acute distress", "She is in NO ACUTE   DISTRESS and has a cough.", "+c"),
        ("pain without fever", "Denies pain without fever.", "-c"),
        ("non-tender", "The abdomen is soft, non tender.", "+c"),
        ("C. Difficile", "Negative for C. Difficile toxin.", "-c"),
        ("rales, rhonchi or wheezes", "No rales, rhonchi or wheezes.", "-c"),
        ("mass (solid)", "No mass (solid).", "-c"),
        ("free air", "There is free air.", "+c"),
        ("change", "No change.", "-c"),
        ("appendix", "The appendix is surgically absent.", "-c"),
        ("rash", "Heart rhythm is regular, with a rash.", "+c"),
        ("cyst", "No renal cyst.", "-c"),
        ("ash", "No rash.", ""),
        ("cough", "He denies fever or chills, nausea, and cough.", "-c"),
        ("cough", "He denies fever, and reports a cough.", "+c"),
        ("cough", "She doesn\u2019t have a cough.", "-c"),
    ],
)
def test_any_phrase_of_a_users_vocabulary(phrase, text, expected):
    assert findings(ConceptVocabulary({"x": {"c": [phrase]}}), text) == expected
