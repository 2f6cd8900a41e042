import html

import pytest

from dloss_hf import split_report
from dloss_hf.concepts.markup import PlainText
from dloss_hf.concepts.sentences import sentence_spans
from tests.concepts.reading import bundled, findings

CLEAN = "INDICATION: Pneumonia\nFINDINGS: No effusion\nLarge pneumothorax\nEdema is not seen"
LINE_BREAKS = [
    *("<br>", "<BR />", "<br>\n", "</p><p class='a'>", "</div>\n<div>", "</li><li>", "</o:p>", "&#10;"),
    *("&lt;br&gt;", "&amp;lt;br/&amp;gt;", "\\n", "\\r\\n", "\\\\n", "\\u000a", "\\.br\\", "\\.sp2\\"),
    *("\\X0D\\", "\\X0D0A\\", "~", "_x000D_", "_x000D_\n", "_x000a_", "\v"),
]
SPACES = ["&nbsp;", "&NBSP;", "&nbsp", "&#160;", "&#xA0;", "&amp;nbsp;", "\\t", "\\xa0", "_x0020_", "\xa0"]
EMPHASES = [
    *("<b>{}</b>", "<U><i>{}</i></U>", '<span style="color: red">{}</span>', "&lt;b&gt;{}&lt;/b&gt;"),
    *("**{}**", "*{}*", "***{}***", "_{}_", "__{}__", "`{}`", "\\H\\{}\\N\\", "<!-- edema -->{}"),
]
MARKED = [
    *(CLEAN.replace("\n", mark) for mark in LINE_BREAKS),
    *(CLEAN.replace(" ", mark) for mark in SPACES),
    *(CLEAN.replace(word, mark.format(word)) for mark in EMPHASES for word in ("not", "Large", "FINDINGS:")),
    "{\\rtf1\\ansi{\\fonttbl{\\f0 Mass;}}\\f0 "
    + CLEAN.replace("\n", "\\par\n").replace("not", "\\b not\\b0 ")
    + "}",
    "<html><head><style>p {mass: 1}</style></head><body><p>" + CLEAN.replace("\n", "<br>") + "</p></body>",
]


@pytest.mark.parametrize("marked", MARKED)
def test_markup_reads_as_the_clean_text_with_offsets_into_the_marked_one(marked):
    chest = bundled("chest-xray")
    assert [(marked[found.start : found.end], found.status) for found in chest.tag(marked)] == [
        ("Pneumonia", "uncertain"),
        ("effusion", "absent"),
        ("pneumothorax", "present"),
        ("Edema", "absent"),
    ]
    last_words = ["Pneumonia", "effusion", "pneumothorax", "seen"]
    for (start, end), word in zip(sentence_spans(marked), last_words, strict=True):
        assert marked[start:end].endswith(word)
    assert [(row.supported, row.absent) for row in split_report(marked, chest)] == [
        (row.supported, row.absent) for row in split_report(CLEAN, chest)
    ]


@pytest.mark.parametrize(
    "text",
    [
        "A nodule <5 mm.",
        "Nodes <2 cm and >1 cm.",
        "Effusion, left<right, and edema, right>left.",
        "Opacity (L<R and upper>lower).",
        "A 3*4 cm mass, ~5 mm deep, of ___ and/or R&D; T1\\T2.",
        "* Edema\n* pleural_effusion",
    ],
)
def test_signs_that_are_no_markup_stay(text):
    assert PlainText(text).text == PlainText(html.escape(text)).text == text


def test_tables_section_tags_and_placeholders():
    chest = bundled("chest-xray")
    table = "<tr><td>Pneumothorax</td><td>None</td></tr><tr><td>Edema</td><td>Mild</td></tr>"
    assert findings(chest, table) == "-pneumothorax, +edema"
    assert findings(chest, "<indication>Edema</indication><findings>Mass</findings>") == "?edema, +mass"
    assert findings(chest, "Study [**Clip Number 12**]. No [**Name**] edema.") == "-edema"


def test_organ_spans_point_into_the_marked_text():
    text = "<p class='heart'>The&nbsp;<b>lungs</b></p>"
    assert [text[start:end] for _, start, end in bundled("chest-xray").organ_spans(text)] == ["lungs"]
