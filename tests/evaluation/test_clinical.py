"""RadEval's real classes, with a stand-in wherever weights would load. Most tests skip without it."""

import logging
import multiprocessing
import sys
from functools import partial
from importlib import import_module
from importlib.util import find_spec
from types import SimpleNamespace

import pytest

import dloss_hf
from dloss_hf import DlossError
from dloss_hf.cli.main import main
from dloss_hf.evaluation import clinical, text_metrics
from tests.evaluation.samples import noisy_rows, write_rows

check_computable = partial(text_metrics.check_computable, trust_remote_code=True)
clinical_statistics = partial(clinical.clinical_statistics, trust_remote_code=True)
compare_reports = partial(dloss_hf.compare_reports, trust_remote_code=True)
evaluate_reports = partial(dloss_hf.evaluate_reports, trust_remote_code=True)

PAIRS = [(f"Reference {number}.", f"Matches {number}.") for number in (3, 1, 4, 0, 9)]
SCORES = [3 / 4, 1 / 2, 4 / 5, 0, 9 / 10]


@pytest.fixture
def radeval(monkeypatch, tmp_path):
    if find_spec("radeval") is None:
        pytest.skip("RadEval is not installed")
    monkeypatch.setattr("nltk.download", lambda *_, **__: True)
    monkeypatch.setattr("appdirs.user_cache_dir", lambda name: str(tmp_path / name))
    monkeypatch.setitem(sys.modules, "RadEval", import_module("radeval"))


@pytest.fixture
def green(radeval, monkeypatch):
    """The judge finds one error, and as many matches as the candidate says. Returns the batch sizes."""
    batches = []

    def respond(self, batch):
        batches.append(len(batch["prompt"]))
        counts = [prompt.split("Candidate Report:\n    Matches ")[1][0] for prompt in batch["prompt"]]
        errors = "[Clinically Significant Errors]:\n(a) False report: 1. x\n\n"
        return [f"{errors}[Matched Findings]:\n{count}. y" for count in counts]

    module = import_module("radeval.metrics.green_score.green")
    load = module.GREEN.__init__

    def load_without_weights(self, name, **settings):
        load(self, None, cpu=True, **settings)
        self.model_id, self.batch_size = name, 2

    monkeypatch.setattr(module.GREEN, "__init__", load_without_weights)
    monkeypatch.setattr(module.GREEN, "get_response", respond)
    return batches


def stub_radeval(monkeypatch, judge):
    module = SimpleNamespace(RadEval=lambda **_: judge)
    for name in ("radeval", "RadEval"):
        monkeypatch.setitem(sys.modules, name, module)


def test_green_gives_five_scores_in_order_at_batch_size_two(green):
    assert clinical_statistics("green", PAIRS)[:, 0].tolist() == pytest.approx(SCORES)
    assert green == [2, 2, 1]


def test_green_keeps_an_empty_output_in_the_mean_without_judging_it(green, capsys):
    assert evaluate_reports([".", "Matches 1."], ["One.", "Two."], metrics="green")["green"] == 0.25
    assert green == [1]
    assert capsys.readouterr().out == ""


def test_radgraph_f1_is_the_complete_score(radeval, monkeypatch):
    def annotation(text):
        place = text.split()[1]
        return {
            "entities": {
                "1": {"tokens": "nodule", "label": "OBS-DP", "relations": [["located_at", "2"]]},
                "2": {"tokens": place, "label": "ANAT-DP", "relations": []},
                "3": {"tokens": "lung", "label": "ANAT-DP", "relations": []},
            }
        }

    core = import_module("radeval.metrics.radgraph._vendor.core")
    annotate = lambda texts: {str(number): annotation(text) for number, text in enumerate(texts)}  # noqa: E731
    monkeypatch.setattr(core, "RadGraph", lambda **_: annotate)
    result = evaluate_reports(["Nodule apex", "Nodule base", ""], ["Nodule apex"] * 3, metrics="radgraph")
    # In the second row only "lung" is wholly right. The simple and partial scores give it 2 / 3.
    assert result["radgraph_f1"] == pytest.approx((1 + 1 / 3 + 0) / 3)


@pytest.mark.parametrize(
    ("metric", "module", "loader"),
    [
        ("green", "green_score.green", "AutoModelForCausalLM"),
        ("radgraph_f1", "radgraph._vendor.core", "download_model"),
    ],
)
def test_missing_weights_give_a_hint_and_no_score(radeval, monkeypatch, metric, module, loader):
    def offline(*_, **__):
        raise OSError("offline")

    offline.from_pretrained = offline
    monkeypatch.setattr(import_module(f"radeval.metrics.{module}"), loader, offline)
    result = evaluate_reports(["Clear."], ["Clear."], metrics=[metric, "rouge_l"])
    assert (result[metric], result["rouge_l"]) == (None, 1)
    assert "offline" in result["not_computed"][metric]
    with pytest.raises(DlossError, match="weights in StanfordAIMI/"):
        check_computable([metric])


def test_unequal_lists_are_refused_before_a_judge_loads(monkeypatch):
    monkeypatch.setitem(sys.modules, "radeval", SimpleNamespace(RadEval=lambda **_: pytest.fail("loaded")))
    with pytest.raises(DlossError, match="3 predictions for 2 references"):
        evaluate_reports(["a", "b", "c"], ["a", "b"], metrics="green")


def test_chunks_keep_their_order(monkeypatch):
    monkeypatch.setattr("dloss_hf.evaluation.clinical._PAIRS_PER_CALL", 2)
    stub_radeval(monkeypatch, lambda refs, hyps: {"green": [int(text[-2]) for text in hyps]})
    assert clinical_statistics("green", [("Some.", ""), *PAIRS])[:, 0].tolist() == [0, 3, 1, 4, 0, 9]


def test_a_pair_that_several_runs_share_is_judged_once(monkeypatch):
    judged = []
    stub_radeval(monkeypatch, lambda refs, hyps: judged.extend(hyps) or {"green": [0.5] * len(hyps)})
    rows = [{"id": true, "reference": true, "prediction": written} for true, written in PAIRS]
    result = compare_reports([rows] * 2, [rows] * 2, metrics="green", resamples=100)
    assert (len(judged), result["metrics"]["green"]["candidate"]) == (5, 0.5)


def quote_and_fail(refs, hyps):
    raise ValueError(refs[0])


@pytest.mark.parametrize(
    "judge", [quote_and_fail, lambda **_: {"green": [None]}, lambda **_: {"green": [1, 1]}]
)
def test_a_failing_judge_gives_no_score_and_quotes_no_report(monkeypatch, judge):
    stub_radeval(monkeypatch, judge)
    result = evaluate_reports(["Private."], ["Private."], metrics="green")
    assert result["green"] is None
    assert "Private" not in result["not_computed"]["green"]


def test_the_process_keeps_its_settings(monkeypatch):
    def meddle(refs, hyps):
        multiprocessing.set_start_method("forkserver", force=True)
        logging.getLogger("transformers").setLevel(logging.CRITICAL)
        return {"green": [1]}

    stub_radeval(monkeypatch, meddle)
    before = multiprocessing.get_start_method(allow_none=True)
    check_computable(["green"])
    assert multiprocessing.get_start_method(allow_none=True) == before
    assert logging.getLogger("transformers").level < logging.CRITICAL


def test_green_runs_only_if_its_code_is_trusted(monkeypatch, tmp_path, capsys):
    judged = []
    stub_radeval(monkeypatch, lambda refs, hyps: judged.extend(hyps) or {"green": [0.5] * len(hyps)})
    path = write_rows(tmp_path / "run.jsonl", noisy_rows(3, 1, 0))
    commands = ["evaluate", path], ["compare", "--baseline", path, "--candidate", path]
    for command in commands:
        assert main([*command, "--metrics", "green,rouge_l"]) == 0
        assert "add --trust-remote-code" in capsys.readouterr().out
    with pytest.raises(DlossError, match="--trust-remote-code"):
        text_metrics.check_computable(["green"])
    assert not judged
    for command in commands:
        assert main([*command, "--metrics", "green", "--trust-remote-code"]) == 0
        assert "GREEN was not computed" not in capsys.readouterr().out


def test_an_english_judge_is_not_given_chinese():
    result = evaluate_reports(["未见异常"], ["心影增大"], metrics="radgraph")
    assert "reads English" in result["not_computed"]["radgraph_f1"]
