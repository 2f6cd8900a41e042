"""The calibrated findings and the guide, on a vision-language model that a script trained."""

import json
import math
from dataclasses import replace
from functools import partial

import pytest
import torch
import transformers as hf

from dloss_hf import ConceptTokenizerMap, DiagnosticLossConfig, DlossError, generate_reports
from dloss_hf.generation.decoding import Decoding, write_batch
from dloss_hf.generation.findings import finding_scores, load_calibration
from dloss_hf.generation.guide import Guide
from dloss_hf.loss.calibration import CALIBRATION_FILE, CalibratedFinding, Calibration
from tests.generation.test_finished_rows import DECODERS
from tests.training import drawn, families

pytestmark = pytest.mark.filterwarnings("ignore:The clause term never started")
SHOWN = ("effusion", "nodule")


class Prompts:
    stop_token_id, max_report_tokens = families.END, 40

    def __init__(self, ending=()):
        self.tokenizer, self._ending = drawn.tokenizer(), list(ending)

    def __call__(self, rows):
        return drawn.collate(rows)

    def prompts(self, rows):
        batch = self(rows)
        length = int((batch.pop("labels")[0] != -100).int().argmax())
        ids = torch.tensor([row[:length] + self._ending for row in batch["input_ids"].tolist()])
        return batch | {"input_ids": ids, "attention_mask": torch.ones_like(ids)}


def faint_rows(count, seed):
    """A third of the findings are not drawn, and some are drawn without being reported."""
    rows, others = drawn.rows(count, SHOWN, seed=seed), drawn.rows(count, SHOWN, seed=seed + 100)
    return [row | {"pixels": others[n]["pixels"]} if n % 3 == 0 else row for n, row in enumerate(rows)]


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    folder = tmp_path_factory.mktemp("guide")
    trainer = drawn.trainer(faint_rows(2400, 0), folder, lr_scheduler_type="linear")
    trainer.train()
    trainer.save_model()
    return trainer.model, folder


def written(trained, rows, target, collator=None, **decoding):
    model, folder = trained
    collator, guide = collator or Prompts(), Guide(*load_calibration(str(folder)), target)
    settings = Decoding(guide=target, **decoding)
    return write_batch(model, collator, collator.prompts(rows), settings, None, guide, [None] * len(rows))


def test_probabilities_come_true_and_an_unread_finding_has_its_prevalence(trained):
    rows = faint_rows(600, 1)
    given = [report.findings["probabilities"] for report in written(trained, rows, None, max_new_tokens=1)]
    (constant,) = {own["chest/fracture"] for own in given}
    assert constant == pytest.approx(0.2, abs=0.03)
    for name in SHOWN:
        ranked = sorted(
            (own[f"chest/{name}"], name in row["report"]) for own, row in zip(given, rows, strict=True)
        )
        for part in (ranked[:480], ranked[480:]):
            claimed, true = (sum(column) / len(part) for column in zip(*part, strict=True))
            assert claimed == pytest.approx(true, abs=0.25)
        assert sum(p for p, _ in ranked[480:]) / 120 > 2 * sum(p for p, _ in ranked[:480]) / 480


@pytest.mark.parametrize("beams", [1, 2])
def test_a_probability_is_read_off_the_position_that_training_grounds(trained, beams):
    (model, folder), rows = trained, faint_rows(4, 2)
    batch = drawn.collate(rows)
    column = int((batch.pop("labels")[0] != -100).int().argmax()) - 2
    ids = ConceptTokenizerMap(drawn.tokenizer(), drawn.VOCABULARY).token_ids("chest", "nodule")
    masses = model.eval()(**batch).logits[:, column].softmax(dim=1)[:, ids].sum(dim=1).tolist()
    (nodule,) = (
        f for f in json.loads((folder / CALIBRATION_FILE).read_text())["findings"] if f["concept"] == "nodule"
    )
    reports = written(trained, rows, None, num_beams=beams)
    for mass, report in zip(masses, reports, strict=True):
        place = sum(score < math.log(mass) for score in nodule["scores"])
        low, high = (nodule["probabilities"][min(max(at, 0), 26)] for at in (place - 1, place))
        assert low - 1e-4 <= report.findings["probabilities"]["chest/nodule"] <= high + 1e-4
    assert [report.text for report in reports] == generate_reports(model, Prompts(), rows, num_beams=beams)


def test_along_the_dial_the_reports_state_what_was_chosen_and_nothing_else(trained):
    rows, counts = faint_rows(100, 3), []
    for target in ("recall=0.1", "f1", "recall=0.62"):
        reports = written(trained, rows, target)
        for report in reports:
            stated = {f"chest/{name}" for name in drawn.FINDINGS if name in report.text.lower()}
            assert stated == set(report.findings["chosen"]) <= {f"chest/{name}" for name in SHOWN}
            assert not (stated and "normal" in report.text)
            assert not report.is_cut
        counts.append(sum(len(report.findings["chosen"]) for report in reports))
    assert 0 < counts[0] < counts[1] < counts[2]


def test_a_script_needs_no_folder_until_it_loads_the_model_again(trained):
    (model, folder), rows = trained, faint_rows(8, 4)
    expected = [report.text for report in written(trained, rows, "recall=0.62")]
    assert generate_reports(model, Prompts(), rows, guide=" Recall = 0.62") == expected
    assert generate_reports(model, Prompts(), rows) != expected
    loaded = hf.AutoModelForImageTextToText.from_pretrained(folder)
    with pytest.raises(DlossError, match="as saved_in"):
        generate_reports(loaded, Prompts(), rows, guide="f1")
    assert generate_reports(loaded, Prompts(), rows, guide="recall=0.62", saved_in=folder) == expected


def test_a_target_out_of_reach_is_refused_with_the_best_that_is_not(trained):
    write = partial(generate_reports, trained[0], Prompts(), faint_rows(1, 5))
    with pytest.raises(DlossError, match=r"cannot reach a recall of 0\.9\. .* recall=0\.6\d?\.") as refusal:
        write(guide="recall=0.9")
    assert write(guide=str(refusal.value).split()[-1][:-1])


@pytest.mark.parametrize("guide", ["f2", "precision", "precision=40", "recall=0", "recall=nan", 0.4, ""])
def test_a_guide_that_means_nothing_is_refused(guide):
    with pytest.raises(DlossError, match="must be f1, precision=P or recall=R"):
        Decoding(guide=guide)


def test_beams_and_a_prompt_that_ends_elsewhere_are_refused(trained):
    with pytest.raises(DlossError, match="Leave out the beams"):
        Decoding(guide="f1", num_beams=2)
    with pytest.raises(DlossError, match="Use the training prompt"):
        written(trained, faint_rows(4, 6), None, Prompts(drawn.tokenizer().encode(" There is")))


def test_a_model_that_reads_nothing_has_prevalences_and_takes_no_guide(tmp_path):
    data = drawn.rows(64)
    trainer = drawn.trainer(data, tmp_path)
    trainer.train()
    trainer.save_model()
    (report,) = written((trainer.model, tmp_path), data[:1], None)
    shares = {f"chest/{name}": sum(name in row["report"] for row in data) / 64 for name in drawn.FINDINGS}
    assert report.findings == {"probabilities": pytest.approx(shares, abs=1e-5)}
    with pytest.raises(DlossError, match="read no finding"):
        generate_reports(trainer.model, Prompts(), data, guide="f1")

    # Its file must not outlive it.
    trainer.diagnostic_config = DiagnosticLossConfig.cross_entropy_only()
    trainer.train()
    trainer.save_model()
    for place in ({}, {"saved_in": tmp_path}):
        with pytest.raises(DlossError, match="grounding term"):
            generate_reports(trainer.model, Prompts(), data, guide="f1", **place)


def test_the_calibration_follows_the_weights_across_a_resume_and_to_the_best_checkpoint(tmp_path):
    data, saving = drawn.rows(320, ["nodule"]), {"max_steps": 28, "save_strategy": "steps", "save_steps": 25}
    drawn.trainer(data, tmp_path, **saving).train()
    early, last = (Calibration.load(tmp_path / f"checkpoint-{n}" / CALIBRATION_FILE) for n in (25, 28))
    assert early.read
    assert early != last
    resumed = drawn.trainer(data, tmp_path / "resumed", max_steps=28)
    resumed.train(tmp_path / "checkpoint-25")
    resumed.save_model()
    assert Calibration.load(tmp_path / "resumed" / CALIBRATION_FILE) == last
    resumed.state = replace(resumed.state, best_model_checkpoint=str(tmp_path / "checkpoint-25"))
    resumed._load_best_model()
    resumed.save_model()
    assert Calibration.load(tmp_path / "resumed" / CALIBRATION_FILE) == early


@pytest.mark.parametrize("family", DECODERS)
def test_the_prompts_pass_gives_the_mass_before_its_last_token(family):
    model = families.build(family).eval()
    batch = families.Collator(family.replace("qwen3", "qwen2_5"))(families.ROWS[:1])
    for name in ("labels", *["mm_token_type_ids"] * families.IS_OLD):
        batch.pop(name, None)
    with finding_scores(
        model,
        Calibration(
            [CalibratedFinding("a", "b", 0.1, [0], [0.1], [7, 9])], [*range(families.VOCABULARY_SIZE)]
        ),
        batch,
    ) as caught:
        model.generate(**batch, max_new_tokens=2, do_sample=False, pad_token_id=families.PAD)
    logp = model(**batch).logits[0, -2].log_softmax(dim=0)
    assert [own.tolist() for own in caught] == [
        [[pytest.approx(logp[7].logaddexp(logp[9]).item(), abs=1e-4)]]
    ]
