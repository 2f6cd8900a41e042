import re

import pytest

from tests.concepts.reading import bundled


@pytest.mark.parametrize(
    "marked",
    [
        "[Stable] cardiomegaly. The effusion is [grossly unchanged].",
        "[Again seen] is a nodule. [Redemonstration of] a [persistent] opacity.",
        "The heart is [again] enlarged, [as before].",
        "No [new] consolidation.",
        "[Slight interval increase in] the left effusion.",
        "[Compared to the prior exam dated 3/12/2011], edema has [improved].",
        "[Worsening] edema, with a [larger] effusion [than on the previous radiograph].",
        "The effusion [has decreased in size].",
        "[No significant change in] the 12 mm nodule [since the prior study].",
        "[Stable] increased interstitial markings.",
        "Lung volumes are decreased [when compared with the prior].",
        "<b>[Stable]</b>&nbsp;scar.",
        "Increased interstitial markings. Decreased lung volumes. Increased opacity.",
        "Degenerative change. Prior sternotomy. Changes from prior granulomatous disease.",
        "The left effusion is larger than the right, and dense compared to the heart.",
    ],
)
def test_comparing_words_and_never_the_findings_own(marked):
    text = re.sub(r"[][]", "", marked)
    spans = bundled("chest-xray").comparison_spans(text)
    assert [text[start:end] for start, end in spans] == re.findall(r"\[(.*?)\]", marked)


def test_rules_add_comparisons():
    chest = bundled("chest-xray").extend(rules={"comparisons": ["status quo"]})
    assert chest.comparison_spans("Edema, status quo.") == [(7, 17)]
