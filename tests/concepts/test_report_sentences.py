"""Model-written sentences in the style of reports. Each line of `sentences/` is `text => mentions`.

A mention is "+", "-" or "?" and a concept's name. "=liver" is that organ's normal wording.
"""

from pathlib import Path

import pytest

from tests.concepts.reading import SIGNS, bundled

CASES = [
    (path.stem, *(part.strip().replace("\\n", "\n") for part in line.split("=>")))
    for path in sorted(Path(__file__).with_name("sentences").glob("*.txt"))
    for line in path.read_text(encoding="utf-8").splitlines()
]


def expected_mentions(vocabulary, listed):
    items = [f"+{item[1:]}/normal" if item[0] == "=" else item for item in listed.split(", ") if item]
    return {(item[0], *vocabulary.find_concept(item[1:])) for item in items}


def mentions(vocabulary, text):
    return {
        (SIGNS[found.status], found.organ, found.concept)
        for found in vocabulary.tag(text)
        if not found.implied
    }


@pytest.mark.parametrize(("name", "text", "listed"), CASES)
def test_sentence_as_written_and_in_capitals(name, text, listed):
    vocabulary = bundled(name)
    assert mentions(vocabulary, text) == expected_mentions(vocabulary, listed)
    assert mentions(vocabulary, text.upper()) == expected_mentions(vocabulary, listed)
