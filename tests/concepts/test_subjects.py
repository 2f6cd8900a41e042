import pytest

from dloss_hf import ConceptVocabulary
from tests.concepts.reading import bundled, by_organ

SHARED_WORDS = [
    ("Simple renal cyst.", "+kidneys/cyst"),
    ("A cyst in the liver and a stone in the left kidney.", "+liver/cyst, +kidneys/stone"),
    ("Hepatic and renal cysts.", "+liver/cyst, +kidneys/cyst"),
    ("Cysts in the liver and both kidneys are unchanged.", "+liver/cyst, +kidneys/cyst"),
    ("The liver contains a cyst and the gallbladder a stone.", "+liver/cyst, +gallbladder/gallstones"),
    ("There is a cyst in the liver and the spleen is normal.", "+liver/cyst, +spleen/normal"),
    ("In the left kidney, there is a 2 cm cyst.", "+kidneys/cyst"),
    ("A pancreatic mass abuts the stomach.", "+pancreas/mass"),
    ("A mass in the pancreatic head compresses the duodenum.", "+pancreas/mass"),
    ("The liver shows a cyst adjacent to the gallbladder.", "+liver/cyst"),
    (
        "A stone in the distal ureter causes hydronephrosis.",
        "+kidneys/ureteral stone, +kidneys/hydronephrosis",
    ),
    ("A stone in the common bile duct.", "+liver/choledocholithiasis"),
    ("No stone in the kidneys or in the bladder.", "-kidneys/stone, -urinary bladder/stone"),
    ("Stones in the gall bladder.", "+gallbladder/gallstones"),
    ("Cholelithiasis without wall thickening.", "+gallbladder/gallstones, -gallbladder/wall thickening"),
    ("Gallstones. No wall thickening.", "+gallbladder/gallstones, -gallbladder/wall thickening"),
    ("Wall thickening at the hepatic flexure.", "+colon/wall thickening"),
    ("Small bowel obstruction.", "+small bowel/obstruction"),
    ("Liver: Enlarged. A cyst.\nKidneys: A cyst.", "+liver/hepatomegaly, +liver/cyst, +kidneys/cyst"),
    ("Liver: Normal.\nOther: A cyst.", "+liver/normal"),
    ("The liver is normal. Left ovarian cyst.", "+liver/normal"),
    ("The liver is normal. The ovary is seen. A cyst is noted.", "+liver/normal"),
    ("Simple cyst.", ""),
    ("Steatosis.", "+liver/steatosis"),
    ("The liver and spleen are enlarged.", "+liver/hepatomegaly, +spleen/splenomegaly"),
    ("Hepatosplenomegaly.", "+liver/hepatomegaly, +spleen/splenomegaly"),
    ("No intra- or extrahepatic ductal dilatation.", "-liver/biliary dilatation"),
    ("The pancreatic duct is not dilated.", "-pancreas/duct dilatation"),
    ("The gallbladder is surgically absent.", "+gallbladder/cholecystectomy"),
    ("Gallbladder: Surgically absent.", "+gallbladder/cholecystectomy"),
    ("The gallbladder has been removed.", "+gallbladder/cholecystectomy"),
    ("Gallbladder stones are absent.", "-gallbladder/gallstones"),
    ("Splenic enlargement is absent.", "-spleen/splenomegaly"),
    ("The kidney stone has been removed.", "-kidneys/stone"),
    ("Status post appendicectomy.", "+colon/appendectomy"),
]
NORMAL_WORDING = [
    ("The liver, spleen and pancreas are unremarkable.", "+liver/normal, +spleen/normal, +pancreas/normal"),
    ("Normal liver and adrenals.", "+liver/normal, +adrenal glands/normal"),
    ("The liver, IVC, bones and spleen are normal.", "+liver/normal, +spleen/normal"),
    ("Enlarged liver, spleen normal.", "+liver/hepatomegaly, +spleen/normal"),
    ("Normal liver, enlarged spleen.", "+liver/normal, +spleen/splenomegaly"),
    ("No hydronephrosis, bladder normal.", "-kidneys/hydronephrosis, +urinary bladder/normal"),
    ("No gallstones and normal liver.", "-gallbladder/gallstones, +liver/normal"),
    ("Spleen and pancreas: Unremarkable.", "+spleen/normal, +pancreas/normal"),
    ("No abnormality of the spleen.", "+spleen/normal"),
    ("The liver is not normal.", "-liver/normal"),
    ("The liver does not appear normal.", "-liver/normal"),
    ("The liver is abnormal.", ""),
    ("An abnormality of the spleen.", ""),
    ("The liver is denser than normal.", ""),
    ("The uterus is normal.", ""),
    ("Unremarkable.", ""),
    ("B. Axial", ""),
    ("An axial CT image of the liver.", ""),
    ("", ""),
]


@pytest.mark.parametrize(("text", "expected"), SHARED_WORDS + NORMAL_WORDING)
def test_the_sentence_decides_the_organ(text, expected):
    assert by_organ(bundled("abdominal-ct"), text) == expected


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("Unremarkable.", "+kidneys/normal"),
        ("Simple cyst.", "+kidneys/cyst"),
        ("No acute abnormality.", "+kidneys/normal"),
        ("Mildly enlarged.", "+kidneys/enlargement"),
        ("Hepatic cyst.", "+liver/cyst"),
        ("B. Axial", ""),
    ],
)
def test_the_default_organ_owns_wording_that_names_none(text, expected):
    assert by_organ(bundled("abdominal-ct"), text, organ="Kidney") == expected


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("The lungs are clear.", "+lungs/normal"),
        ("The lungs are clear of edema.", "+lungs/normal, -lungs/edema"),
        ("No acute cardiopulmonary process.", "+heart/normal, +lungs/normal"),
        ("The cardiomediastinal silhouette is normal.", "+heart/normal, +mediastinum/normal"),
        ("Heart size and mediastinal contours are normal.", "+heart/normal, +mediastinum/normal"),
        ("The image is clear.", ""),
        ("Consolidation.", "+lungs/consolidation, +lungs/airspace disease"),
        ("No consolidation.", "-lungs/consolidation"),
    ],
)
def test_chest_wording(text, expected):
    assert by_organ(bundled("chest-xray"), text) == expected


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("Renal cysts.", "+kidney/cyst"),
        ("The hepatic parenchyma is unremarkable.", "+liver/normal"),
        ("The liver is markedly enlarged.", "+liver/big"),
        ("The kidney is enlarged.", ""),
        ("A stone.", "+kidney/stone"),
        ("A stone in the gallbladder.", ""),
        ("The gizzard has a cyst.", "+gizzard/cyst"),
        ("No acute findings.", "+gizzard/normal"),
    ],
)
def test_a_bare_vocabulary_needs_no_organ_names_or_patterns(text, expected):
    vocabulary = ConceptVocabulary(
        {
            "liver": {"normal": ["unremarkable"], "cyst": ["cyst"], "big": ["enlarged liver"]},
            "kidney": {"normal": ["unremarkable"], "cyst": ["cyst"], "stone": ["stone"]},
            "gizzard": {"Normal": ["no acute findings"], "cyst": ["cyst"]},
        }
    )
    assert by_organ(vocabulary, text) == expected


def test_spans_are_the_words_that_state_the_concept():
    text = "İİ ß ﬁ: the liver and spleen are UNREMARKABLE. The prostate is mildly enlarged. Calciﬁcation."
    spans = [text[found.start : found.end] for found in bundled("abdominal-ct").tag(text)]
    assert spans == ["UNREMARKABLE", "UNREMARKABLE", "prostate is mildly enlarged", "Calciﬁcation"]


def test_organ_spans():
    text = "Hepatic cyst, both kidneys, the ovary and the bowel."
    assert [(organ, text[start:end]) for organ, start, end in bundled("abdominal-ct").organ_spans(text)] == [
        ("liver", "Hepatic"),
        ("kidneys", "kidneys"),
        ("small bowel", "bowel"),
        ("colon", "bowel"),
    ]
