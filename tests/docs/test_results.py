import json
from importlib import import_module

from tests.docs.pages import ROOT


def test_the_tables_are_those_of_the_committed_scores(monkeypatch):
    study = ROOT / "benchmarks" / "openi"
    monkeypatch.syspath_prepend(study)
    means, changes = (
        import_module("scores").tables(json.loads((study / "scores.json").read_text())).split("\n\n")
    )
    page = (ROOT / "docs" / "results.md").read_text(encoding="utf-8")
    assert f"\n\n{means}\n\n" in page
    assert f"\n\n{changes}\n\n" in page
