"""Model-written sentences, by kind of wording. Each line of `kinds/` is `text => findings`."""

from pathlib import Path

import pytest

from tests.concepts.reading import bundled
from tests.concepts.test_report_sentences import expected_mentions, mentions

CASES = [
    (path.stem, *(part.strip().replace("\\n", "\n") for part in line.split("=>")))
    for path in sorted(Path(__file__).with_name("kinds").glob("*.txt"))
    for line in path.read_text(encoding="utf-8").splitlines()
    if not line.startswith("#")
]


@pytest.mark.parametrize(("name", "text", "listed"), CASES)
def test_findings_as_written_and_in_capitals(name, text, listed):
    vocabulary = bundled(name)
    for written in (text, text.upper()):
        found = {mention for mention in mentions(vocabulary, written) if mention[2] != "normal"}
        assert found == expected_mentions(vocabulary, listed)
