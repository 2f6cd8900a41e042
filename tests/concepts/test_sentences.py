import pytest

from dloss_hf.concepts.headings import find_headings
from dloss_hf.concepts.sentences import sentence_spans


@pytest.mark.parametrize(
    "marked",
    [
        "A 1.5 cm cyst.| No stone.",
        "It measures 2 cm.| No stone.",
        "A 2 cm. cyst, e.g. a simple one.| Seen by Dr. Who.",
        "A cyst in segment 4.| No stone.",
        "no effusion .| heart normal .",
        "No effusion.|Heart normal.",
        "IMPRESSION: 1. Edema.| 2. No effusion.",
        "1. Edema|\n2. Effusion",
        "No pleural\neffusion or\nPneumothorax.",
        "THERE IS NO FOCAL CONSOLIDATION, PLEURAL\nEFFUSION OR PNEUMOTHORAX.",
        "NO PNEUMOTHORAX|\nSMALL EFFUSION",
        "no pneumothorax|\nsmall effusion",
        "No edema|\n\nsmall effusion",
        "Liver: normal|\r\nSpleen:\r\nnormal",
        "No edema| IMPRESSION: Normal.",
        "**Findings:** None.|\n- Liver: normal",
        "Taken at 10:30 today.",
        "Edema?| None.",
    ],
)
def test_sentences(marked):
    text = marked.replace("|", "")
    assert [text[start:end] for start, end in sentence_spans(text)] == [
        part.strip() for part in marked.split("|")
    ]


def test_blank_text_has_no_sentence():
    assert sentence_spans("") == sentence_spans(" \n\n ") == []


def test_headings():
    text = (
        "REASON FOR EXAM: Pain at 10:30. Comparison: none\n## Findings\n"
        "Liver and spleen: normal KIDNEYS: normal, and no other\nfindings\nhere. **Impression:** Normal."
    )
    assert [(heading.name, heading.section) for heading in find_headings(text)] == [
        ("REASON FOR EXAM", "history"),
        ("Comparison", "comparison"),
        ("Findings", "findings"),
        ("Liver and spleen", None),
        ("KIDNEYS", None),
        ("Impression", "impression"),
    ]
    assert text[find_headings(text)[0].end :].startswith(" Pain")
