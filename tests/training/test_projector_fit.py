"""The classifier that is written into a stock model's projector before step 1."""

import copy

import datasets
import numpy as np
import peft
import pytest
import torch

from dloss_hf import DiagnosticLossConfig, DlossError, generate_reports
from dloss_hf.generation.decoding import Decoding, write_batch
from dloss_hf.generation.findings import load_calibration
from dloss_hf.generation.guide import Guide
from dloss_hf.heads.image_tokens import ShownScores
from dloss_hf.heads.model_parts import VisionParts
from dloss_hf.loss.calibration import CalibratedFinding, Calibration
from dloss_hf.training import projector_fit
from dloss_hf.training.monitor import TRAINED_HERE
from tests.generation.test_guide import SHOWN, Prompts
from tests.training import drawn, families, runs

pytestmark = pytest.mark.filterwarnings("ignore:The clause term never started")
IN_FOURS = {"per_device_train_batch_size": 4}


def noisy_rows(count, seed=0):
    """Two rows in five have another row's picture."""
    rows, others = drawn.rows(count, SHOWN, seed=seed), drawn.rows(count, SHOWN, seed=seed + 100)
    return [row | {"pixels": others[n]["pixels"]} if n % 5 < 2 else row for n, row in enumerate(rows)]


def stock_model():
    model = drawn.stock_model()
    families.tower_of(model).requires_grad_(False)
    return model


def with_lora(model, **settings):
    targets = r".*language_model.*_proj"
    return peft.get_peft_model(model, peft.LoraConfig(r=8, target_modules=targets, **settings))


def projector_weights(model):
    return [weight.detach().clone() for part in VisionParts(model).projectors for weight in part.parameters()]


def are_equal(first, second):
    return all(torch.equal(*pair) for pair in zip(first, second, strict=True))


@torch.no_grad()
def image_tokens(model, data):
    """[rows, 4, width], from the projector itself."""
    caught = []
    with VisionParts(model).projectors[0].register_forward_hook(lambda *call: caught.append(call[-1])):
        model(**drawn.collate(data))
    return caught[0].double()


def scores_by_hand(model, data):
    """A ridge fit whose penalty follows the tokens' covariance, with the mean token's score held at 0."""
    tokens = image_tokens(model, data).numpy()
    means, width = tokens.mean(axis=1), tokens.shape[2]
    spread = np.mean([np.cov(own.T, ddof=0) for own in tokens], axis=0)
    spread += 0.1 * np.trace(spread + np.cov(means.T)) / width * np.eye(width)
    centre, inverse = means.mean(axis=0), np.linalg.inv(spread)
    inverse -= np.outer(inverse @ centre, inverse @ centre) / (centre @ inverse @ centre)
    kernel = means @ inverse @ means.T
    penalty = 24 * np.trace(kernel) / (len(data) - 1)
    labels = np.array([[name in row["report"] for name in SHOWN] for row in data], dtype=float)
    scores = kernel @ np.linalg.solve(kernel + penalty * np.eye(len(data)), labels - labels.mean(axis=0))
    return torch.tensor(scores / scores.std(axis=0, ddof=1))


def shown_scores(model, data):
    directions = torch.tensor([finding.direction for finding in TRAINED_HERE[model][1].read]).double()
    return image_tokens(model, data).mean(dim=1) @ torch.linalg.pinv(directions)


def write(model, rows, guide=None, target=None, **decoding):
    settings = Decoding(guide=target, **decoding)
    return write_batch(model, Prompts(), Prompts().prompts(rows), settings, None, guide, [None] * len(rows))


def states(reports):
    """[rows, findings] bool."""
    return np.array([[name in report.text.lower() for name in SHOWN] for report in reports])


def clear_rows():
    return drawn.rows(150, SHOWN, seed=7)


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    folder, model = tmp_path_factory.mktemp("fitted"), stock_model()
    trainer = drawn.trainer(noisy_rows(800), folder, model=model, **IN_FOURS)
    trainer.train()
    trainer.save_model()
    return model, folder


def test_the_projector_shows_a_ridge_fits_scores_throughout_training(trained):
    data = noisy_rows(800)
    assert [finding.concept for finding in TRAINED_HERE[trained[0]][1].read] == list(SHOWN)
    expected = scores_by_hand(stock_model(), data)
    torch.testing.assert_close(shown_scores(trained[0], data), expected, atol=2e-3, rtol=0)


def test_plain_generation_follows_the_classifier_with_no_code_of_ours(trained, tmp_path):
    (model, folder), rows = trained, clear_rows()
    above = shown_scores(model, rows).numpy() - [one.stated_above for one in TRAINED_HERE[model][1].read]
    stated = states(write(type(model).from_pretrained(folder), rows))
    assert stated[above > 1].mean() > 0.9
    assert stated[above < -1].mean() < 0.1

    given = {"diagnostic_config": DiagnosticLossConfig.cross_entropy_only()}
    plain = drawn.trainer(noisy_rows(800), tmp_path, model=stock_model(), given=given, **IN_FOURS)
    plain.train()
    truth = np.array([[name in row["report"] for name in SHOWN] for row in rows])
    ours, theirs = (
        own[truth].mean() - own[~truth].mean() for own in (stated, states(write(plain.model, rows)))
    )
    assert ours > theirs + 0.2


def test_the_guide_reads_the_classifier_and_turns_the_dial(trained):
    (model, folder), rows, counts = trained, clear_rows(), []
    measured = load_calibration(str(folder))
    for target in ("recall=0.1", "f1"):
        reports = write(model, rows, Guide(*measured, target), target)
        for report in reports:
            stated = {f"chest/{name}" for name in drawn.FINDINGS if name in report.text.lower()}
            assert stated == set(report.findings["chosen"])
        counts.append(sum(len(report.findings["chosen"]) for report in reports))
    assert 0 < counts[0] < counts[1]
    assert generate_reports(model, Prompts(), rows, guide="f1") == [report.text for report in reports]

    nodule, scores = measured[1].read[1], shown_scores(model, rows)[:, 1]
    for beams in (1, 2):
        reports = write(model, rows, Guide(*measured, None), num_beams=beams)
        assert [report.text for report in reports] == [
            one.text for one in write(model, rows, num_beams=beams)
        ]
        given = [report.findings["probabilities"]["chest/nodule"] for report in reports]
        assert given == pytest.approx(np.interp(scores, nodule.scores, nodule.probabilities), abs=1e-3)


def test_a_score_is_corrected_only_as_far_as_its_report_disagrees():
    findings = [
        CalibratedFinding("a", name, 0.1, [0], [0.1], direction=direction, stated_above=1.5)
        for name, direction in (("b", [2.0, 0, 0]), ("c", [0, 0.5, 0]))
    ]
    shown, is_image = ShownScores(Calibration(findings)), torch.tensor([[False, True, True]] * 3)
    embeddings = torch.tensor([[[9.0, 9, 9], [1, 1, 5], [-1, 2, 7]]] * 3)
    assert shown.read(embeddings, is_image).tolist() == [[0, 3]] * 3
    corrected = shown.corrected(embeddings, is_image, torch.tensor([[1, 1], [0, 0], [-1, -1]]))
    assert shown.read(corrected, is_image).tolist() == [[2.5, 3], [0, 0.5], [0, 3]]
    assert torch.equal(corrected[:, 0], embeddings[:, 0])
    assert torch.equal(corrected[..., 2], embeddings[..., 2])


def test_evaluation_is_not_shown_the_reports(tmp_path):
    trainer = drawn.trainer(noisy_rows(800), tmp_path, model=stock_model(), **IN_FOURS)
    trainer.train()
    assert trainer.evaluate(drawn.rows(200, SHOWN, seed=3))["eval_dloss_auroc"] > 0.7
    assert trainer.evaluate(drawn.rows(200, seed=3))["eval_dloss_auroc"] < 0.6


@pytest.mark.parametrize(
    "family", ["llava", "llava_next", "idefics3", "paligemma", "gemma3", "qwen2_5_vl", "blip2"]
)
@pytest.mark.parametrize("is_cached", [False, True])
def test_every_family_is_fitted(family, is_cached, tmp_path):
    reports = ["The lungs are clear.", "Cardiomegaly."]
    data = [{"report": reports[n % 2], "seed": n, "redness": 2 * (n % 2)} for n in range(120)]
    model = families.with_frozen_tower(family)
    given = {"train_dataset": data, "image_cache": tmp_path / "images" if is_cached else None}
    before = projector_weights(model)
    runs.trainer(
        model, tmp_path, family, loss=DiagnosticLossConfig(), given=given | {"fit_projector": True}
    ).train()
    assert [finding.concept for finding in TRAINED_HERE[model][1].read] == ["cardiomegaly"]
    assert not are_equal(before, projector_weights(model))
    if is_cached:
        assert len(list((tmp_path / "images").iterdir())) == len(data)


@pytest.mark.parametrize("lora", [False, True])
def test_a_resumed_run_ends_with_the_same_weights(lora, tmp_path, capsys):
    models = []
    for checkpoint in (None, tmp_path / "checkpoint-3"):
        model = with_lora(stock_model(), modules_to_save=["multi_modal_projector"]) if lora else stock_model()
        settings = {"max_steps": 6, "save_strategy": "steps", "save_steps": 3, "weight_decay": 0.1}
        drawn.trainer(noisy_rows(400), tmp_path, model=model, **settings).train(checkpoint)
        models.append(model)
        said = capsys.readouterr().out
        assert ("Fitting the projector" in said) == (checkpoint is None)
        assert "the projector's classifier read: effusion, nodule." in said
    assert are_equal(*(list(model.parameters()) for model in models))
    if lora:
        loaded = peft.PeftModel.from_pretrained(stock_model(), tmp_path / "checkpoint-6")
        assert torch.equal(*(image_tokens(one, noisy_rows(4)) for one in (loaded, models[0])))


def test_a_second_call_of_train_keeps_the_fit_and_a_new_model_gets_its_own(tmp_path, capsys):
    trainer = drawn.trainer(noisy_rows(400), tmp_path, model=stock_model(), max_steps=2)
    trainer.train()
    fitted = projector_weights(trainer.model)
    trainer.train()
    assert capsys.readouterr().out.count("Fitting the projector") == 1
    trainer.model_init = stock_model
    trainer.train()
    assert are_equal(fitted, projector_weights(trainer.model))


def test_shuffled_images_are_not_read_even_with_copies(tmp_path, capsys):
    data, models = drawn.rows(150) * 4, []
    for fit_projector in (None, False):
        given = {"fit_projector": fit_projector}
        trainer = drawn.trainer(data, tmp_path, model=stock_model(), given=given)
        with pytest.warns(UserWarning, match="The clause term never started"):
            trainer.train()
        models.append(list(trainer.model.parameters()))
    assert capsys.readouterr().out.count("a linear classifier reads no finding") == 1
    assert are_equal(*models)


def _frozen_decoder():
    model = stock_model().requires_grad_(False)
    model.model.multi_modal_projector.requires_grad_(True)
    return model


def _with_a_nonlinear_end():
    model = stock_model()
    model.model.multi_modal_projector.register_forward_hook(lambda *call: call[-1].sign())
    return model


def _streamed(data):
    return datasets.IterableDataset.from_generator(lambda: iter(copy.deepcopy(data)))


@pytest.mark.parametrize(
    ("build", "data", "cause"),
    [
        (lambda: with_lora(stock_model()), list, r"modules_to_save=\['model.multi_modal_projector'\]"),
        (drawn.stock_model, list, "the vision tower is trained. Freeze it"),
        (lambda: families.with_lora(stock_model()), list, "the vision tower has LoRA on it"),
        (_frozen_decoder, list, "the decoder is frozen"),
        (_with_a_nonlinear_end, list, "does not end in a linear layer"),
        (stock_model, lambda rows: rows[:50], "at least 100 rows"),
        (stock_model, lambda rows: rows[:50] * 4, "fewer than 100 different images"),
        (stock_model, _streamed, "streamed"),
    ],
)
def test_what_cannot_be_fitted_is_named_before_step_1(build, data, cause, tmp_path, capsys):
    model, rows = build(), data(noisy_rows(400))
    before = projector_weights(model)
    with pytest.raises(DlossError, match=cause):
        drawn.trainer(rows, tmp_path, model=model, max_steps=1, given={"fit_projector": True}).train()
    assert are_equal(before, projector_weights(model))
    drawn.trainer(rows, tmp_path, model=model, max_steps=1).train()
    assert "The projector is not fitted" in capsys.readouterr().out


def test_a_large_data_set_is_fitted_only_on_request_and_then_on_a_sample(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(projector_fit, "MOST_ROWS", 300)
    for wanted, said in ((None, "pass fit_projector=True"), (True, "over 300 rows")):
        given = {"fit_projector": wanted}
        drawn.trainer(noisy_rows(400), tmp_path, model=stock_model(), max_steps=1, given=given).train()
        assert said in capsys.readouterr().out


@pytest.mark.parametrize("loss", [DiagnosticLossConfig.paper(), DiagnosticLossConfig.cross_entropy_only()])
def test_the_published_loss_and_the_baseline_are_left_alone(loss, tmp_path, capsys):
    given = {"diagnostic_config": loss}
    drawn.trainer(noisy_rows(400), tmp_path, model=stock_model(), max_steps=1, given=given).train()
    assert "projector" not in capsys.readouterr().out
