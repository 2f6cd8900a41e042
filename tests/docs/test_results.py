import json
from statistics import fmean

from tests.docs.pages import ROOT


def test_the_quoted_ablations_are_those_of_the_committed_scores():
    scores = json.loads((ROOT / "benchmarks" / "openi" / "scores.json").read_text())
    page = " ".join((ROOT / "docs" / "results.md").read_text(encoding="utf-8").split())
    for set_up, arm, wording in [
        ("whole reports", "default", "The default earned {}"),
        ("whole reports", "CE", "(CE) {}"),
        ("whole reports", "default, no clause", "{} without clause"),
        ("whole reports", "default, no grounding", "{} without grounding"),
        ("whole reports", "default, no pos and neg", "{} without the paper's"),
        ("linear projector", "default", "the default loss earns {}"),
        ("linear projector", "CE", "and cross-entropy {}"),
        ("SmolLM2", "default", "{} against"),
        ("SmolLM2", "CE", "against {}"),
    ]:
        earned = fmean(seed["finding_f1_earned"] for seed in scores[set_up]["arms"][arm]["seeds"])
        assert wording.format(f"{earned:.1f}") in page
