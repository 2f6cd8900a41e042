import re
from pathlib import Path

MANUAL = Path(__file__).parents[3] / "docs" / "report-model.md"


def test_the_example_trains_reloads_and_writes_each_row_s_report(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = {}
    exec(re.search(r"```python\n(.*?)```", MANUAL.read_text(encoding="utf-8"), re.DOTALL)[1], names)
    written = names["tokenizer"].batch_decode(names["written"], skip_special_tokens=True)
    assert [text.strip() for text in written] == [row["text"] for row in names["rows"]]
