"""The classifier that is written into a stock model's projector before step 1."""

import copy
import re
from collections import defaultdict

import datasets
import numpy as np
import peft
import pytest
import torch

from dloss_hf import ConceptVocabulary, DiagnosticLossConfig, DlossError, generate_reports
from dloss_hf.generation.decoding import Decoding, write_batch
from dloss_hf.generation.findings import load_calibration
from dloss_hf.generation.guide import Guide
from dloss_hf.heads.image_tokens import ShownScores, mean_token
from dloss_hf.heads.model_parts import VisionParts
from dloss_hf.loss.calibration import CalibratedFinding, Calibration
from dloss_hf.training import projector_fit
from dloss_hf.training.monitor import TRAINED_HERE
from tests.generation.test_guide import SHOWN, Prompts
from tests.training import drawn, families, runs

pytestmark = pytest.mark.filterwarnings("ignore:The clause term never started")
REENTRANT = {"gradient_checkpointing": True, "gradient_checkpointing_kwargs": {"use_reentrant": True}}
TWO_EPOCHS = {"per_device_train_batch_size": 8, "num_train_epochs": 2}


def noisy_rows(count, seed=0):
    """Three reports in five call the picture normal whatever it shows, so that is always the safest."""
    rows = drawn.rows(count, SHOWN, seed=seed)
    return [row | {"report": drawn.report([])} if n % 5 < 3 else row for n, row in enumerate(rows)]


def stock_model():
    model = drawn.stock_model(num_hidden_layers=2)
    # A tower that sees colour. Each release of Transformers draws another random one, and some hardly do.
    embeddings = next(one for one in model.modules() if hasattr(one, "patch_embedding"))
    families.tower_of(model).requires_grad_(False)
    generator = torch.Generator().manual_seed(0)
    for _, weight in sorted(model.named_parameters()):
        if weight.ndim == 2:
            weight.data.normal_(std=0.05, generator=generator)
    embeddings.patch_embedding.weight.copy_(torch.randn(16, 3, 1, 1, generator=generator) / 64)
    embeddings.position_embedding.weight.normal_(generator=generator)
    return model


def with_lora(model, targets=r".*language_model.*_proj", **settings):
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
def trainer(tmp_path_factory):
    made = drawn.trainer(noisy_rows(800), tmp_path_factory.mktemp("fit"), model=stock_model(), **TWO_EPOCHS)
    made.train()
    made.save_model()
    return made


@pytest.fixture
def trained(trainer):
    return trainer.model, trainer.args.output_dir


def test_the_projector_shows_a_ridge_fits_scores_throughout_training(trained):
    data = noisy_rows(800)
    assert [finding.concept for finding in TRAINED_HERE[trained[0]][1].read] == list(SHOWN)
    expected = scores_by_hand(stock_model(), data)
    torch.testing.assert_close(shown_scores(trained[0], data), expected, atol=2e-3, rtol=0)


def test_plain_generation_follows_the_classifier_with_no_code_of_ours(trained, tmp_path):
    (model, folder), rows = trained, clear_rows()
    above = shown_scores(model, rows).numpy() - [one.stated_above for one in TRAINED_HERE[model][1].read]
    loaded = type(model).from_pretrained(folder)
    stated = states(write(loaded, rows))
    assert stated[above < -1].mean() < 0.02
    # Training shows no score within 1 of its threshold, where most drawn findings lie. So one is raised.
    for column, finding in enumerate(TRAINED_HERE[model][1].read):
        shift = torch.tensor(1.5 - above[:, column, None, None]).float() * torch.tensor(finding.direction)
        with loaded.model.multi_modal_projector.register_forward_hook(lambda *call, by=shift: call[-1] + by):
            assert states(write(loaded, rows))[:, column].mean() > 0.9

    given = {"diagnostic_config": DiagnosticLossConfig.cross_entropy_only()}
    plain = drawn.trainer(noisy_rows(800), tmp_path, model=stock_model(), given=given, **TWO_EPOCHS)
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


def test_a_guided_decoder_is_shown_just_the_chosen_findings(trained):
    (model, folder), given = trained, []
    vocabulary, calibration = load_calibration(str(folder))
    first_layer = model.model.language_model.layers[0]
    with first_layer.register_forward_pre_hook(lambda _, args: given.append(args[0])):
        reports = write(model, clear_rows(), Guide(vocabulary, calibration, "recall=0.1"), "recall=0.1")
    directions = torch.tensor([finding.direction for finding in calibration.read])
    scores = given[0][:, 1:5].mean(dim=1) @ torch.linalg.pinv(directions)
    above = scores - torch.tensor([finding.stated_above for finding in calibration.read])
    chosen = [[f"chest/{name}" in report.findings["chosen"] for name in SHOWN] for report in reports]
    assert (above > 0).tolist() == chosen
    assert above.abs().min() == pytest.approx(1, abs=1e-3)


def test_a_guide_knows_its_model_in_half_precision_and_refuses_the_base(trained):
    guide = Guide(*load_calibration(str(trained[1])), "f1")
    assert len(write(copy.deepcopy(trained[0]).bfloat16(), clear_rows()[:2], guide, "f1")) == 2
    with pytest.raises(DlossError, match="another model's"):
        write(stock_model(), clear_rows()[:2], guide, "f1")


def test_a_score_is_corrected_only_as_far_as_its_report_disagrees():
    findings = [
        CalibratedFinding("a", name, 0.1, [0], [0.1], direction=direction, stated_above=1.5)
        for name, direction in (("b", [2.0, 0, 0]), ("c", [0, 0.5, 0]))
    ]
    shown, is_image = ShownScores(Calibration(findings)), torch.tensor([[False, True, True]] * 3)
    embeddings = torch.tensor([[[9.0, 9, 9], [1, 1, 5], [-1, 2, 7]]] * 3)
    assert shown.of_means(mean_token(embeddings, is_image)).tolist() == [[0, 3]] * 3
    corrected = shown.corrected(embeddings, is_image, torch.tensor([[1, 1], [0, 0], [-1, -1]]))
    assert shown.of_means(mean_token(corrected, is_image)).tolist() == [[2.5, 3], [0, 0.5], [0, 3]]
    assert torch.equal(corrected[:, 0], embeddings[:, 0])
    assert torch.equal(corrected[..., 2], embeddings[..., 2])


def unread_direction(directions):
    """A seeded random vector, less its least-squares fit by the `directions` [K, width]."""
    drawn_vector = torch.randn(32, generator=torch.Generator().manual_seed(0), dtype=torch.float64).float()
    rest = drawn_vector - drawn_vector @ torch.linalg.pinv(directions) @ directions
    return rest * directions[0].norm() / rest.norm()


def relay_by_hand(model, data, calibration):
    """The sums over each row alone, one token and one finding at a time: the model's, and a blind one's."""
    total, targets, decoder = 0.0, defaultdict(list), model.model.language_model
    shown = {one.concept: (torch.tensor(one.direction), one.stated_above) for one in calibration.read}
    shown["fracture"] = unread_direction(torch.stack([direction for direction, _ in shown.values()])), 2
    for row in data:
        batch, tokens = drawn.collate([row]), image_tokens(model, [row])[0].float()
        for name, (direction, bound) in shown.items():
            score = float(tokens.mean(dim=0) @ direction / direction.square().sum())
            wanted = max(score, bound + 1) if name in row["report"] else min(score, bound - 1)
            tokens += (wanted - score) * direction
        given = decoder.embed_tokens(batch["input_ids"]).detach()
        given[0, 1:5] = tokens
        states = decoder(inputs_embeds=given, output_hidden_states=True).hidden_states[1][0]
        for column in (batch["labels"][0] != -100).nonzero().flatten().tolist():
            written = drawn.tokenizer().decode(batch["input_ids"][0, :column])
            for name, (direction, _) in shown.items():
                wanted = 4 * (name in row["report"] and name not in written)
                cosine = torch.cosine_similarity(states[column - 1], direction, dim=0)
                total += (cosine.item() / 0.08 - wanted) ** 2 / len(shown)
                targets[name].append(wanted)
    return total, np.mean([len(own) * np.var(own) for own in targets.values()])


@pytest.mark.parametrize("settings", [{}, runs.IN_FOURS | REENTRANT])
def test_the_relay_term_is_the_one_written_by_hand(settings, tmp_path, capsys):
    data, model = noisy_rows(400), stock_model()
    data[1]["report"], data[2]["report"] = drawn.report(drawn.FINDINGS), drawn.report(["fracture", "nodule"])
    settings = {"per_device_train_batch_size": 8, "max_steps": 1, "logging_steps": 1, **settings}
    trainer = drawn.trainer(data, tmp_path, model=model, learning_rate=0.0, **settings)
    trainer._get_train_sampler = torch.utils.data.SequentialSampler
    trainer.train()
    logged, labels = trainer.state.log_history[0], int((drawn.collate(data[:8])["labels"] != -100).sum())
    total, if_blind = relay_by_hand(model.eval(), data[:8], TRAINED_HERE[model][1])
    assert logged["dloss_relay"] == pytest.approx(total / labels, rel=1e-3)
    said = re.search(r"hardly carries .* was (\S+) times", capsys.readouterr().out)
    assert float(said[1]) == pytest.approx(total / if_blind, rel=0.02)  # Earlier rows count a little less.
    others = 0.001 * logged["dloss_pos"] + 0.00025 * logged["dloss_neg"] + logged["ce_loss"]
    others += 4 * logged["dloss_clause"] + 5 * logged["dloss_grounding"]
    assert logged["loss"] == pytest.approx(others + 5 * total / labels, rel=1e-3)


def test_later_turns_and_rows_without_weight_are_not_in_the_relay_term(tmp_path):
    def with_a_second_turn(rows):
        first, second = drawn.collate(rows), drawn.collate([row | {"report": "Yes."} for row in rows])
        kept = second["input_ids"][0] != families.IMAGE
        names = ("input_ids", "attention_mask", "labels")
        return first | {name: torch.hstack([first[name], second[name][:, kept]]) for name in names}

    def relay_sum(collator, weight):
        data = [
            {**noisy_rows(1)[0], "report": drawn.report(SHOWN), "sample_weight": weight},
            *noisy_rows(400),
        ]
        settings = {"per_device_train_batch_size": 1, "max_steps": 2, "logging_steps": 1}
        trainer = drawn.trainer(data, tmp_path, 0, collator, stock_model(), learning_rate=0.0, **settings)
        trainer._get_train_sampler = torch.utils.data.SequentialSampler
        trainer.train()
        return trainer.state.log_history[0]["dloss_relay"] * int((collator(data[:1])["labels"] != -100).sum())

    assert relay_sum(with_a_second_turn, 1) == pytest.approx(relay_sum(drawn.collate, 1), rel=1e-3)
    assert relay_sum(drawn.collate, 0) == 0


def test_a_finding_that_is_too_rare_to_judge_is_not_shown(tmp_path):
    data = [row | {"report": row["report"].replace("There is a fracture.", "")} for row in noisy_rows(400)]
    data, model, given = [row for row in data if row["report"]], stock_model(), []
    data[0]["report"] = drawn.report(["fracture"])
    trainer = drawn.trainer(data, tmp_path, model=model, max_steps=1, learning_rate=0.0)
    trainer._get_train_sampler = torch.utils.data.SequentialSampler
    with model.model.language_model.layers[0].register_forward_pre_hook(
        lambda _, args: given.append(args[0])
    ):
        trainer.train()
    direction = unread_direction(torch.tensor([one.direction for one in TRAINED_HERE[model][1].read]))
    assert given[-1][0, 1:5].mean(dim=0) @ direction / direction.square().sum() < 1.001


def test_a_finding_that_the_images_do_not_show_is_not_invented(tmp_path, capsys):
    data = drawn.rows(800, SHOWN)
    for number, row in enumerate(data):  # Two reports in three state it, so a blind guess would too.
        found = [name for name in SHOWN if name in row["report"]]
        row["report"] = drawn.report(found + ["fracture"] * (number % 3 > 0))
    shares = []
    for fit_projector in (False, None):
        given = {"fit_projector": fit_projector}
        trainer = drawn.trainer(data, tmp_path, model=stock_model(), given=given, **TWO_EPOCHS)
        trainer.train()
        shares.append(np.mean(["fracture" in one.text for one in write(trainer.model, clear_rows())]))
    assert shares[0] > 0.5
    assert shares[1] < 0.05
    said = capsys.readouterr().out
    assert said.count("taught to leave the unread ones out") == 1
    assert "hardly carries" not in said


def test_evaluation_is_not_shown_the_reports(trainer):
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


WHAT_TRAINS = {
    "decoder and projector": stock_model,
    "LoRA and projector": lambda: with_lora(stock_model(), modules_to_save=["multi_modal_projector"]),
    "LoRA alone": lambda: with_lora(stock_model()),
    "LoRA on every linear layer": lambda: with_lora(stock_model(), "all-linear", lora_dropout=0.1),
    "everything": lambda: stock_model().requires_grad_(True),
}


@pytest.mark.parametrize("trains", WHAT_TRAINS)
def test_a_resumed_run_ends_with_the_same_weights(trains, tmp_path, capsys):
    models = []
    for checkpoint in (None, tmp_path / "checkpoint-3"):
        model = WHAT_TRAINS[trains]()
        settings = {"max_steps": 6, "save_strategy": "steps", "save_steps": 3, "weight_decay": 0.1}
        given = {"fit_projector": trains == "everything" or None}
        drawn.trainer(noisy_rows(400), tmp_path, model=model, given=given, **settings).train(checkpoint)
        models.append(model)
        said = capsys.readouterr().out
        assert ("Fitting the projector" in said) == (checkpoint is None)
        assert "the projector's classifier read: effusion, nodule." in said
        assert ("The vision tower is held still" in said) == ("every" in trains)
    assert are_equal(*(list(model.parameters()) for model in models))
    expected = scores_by_hand(stock_model(), noisy_rows(400))
    torch.testing.assert_close(shown_scores(models[0], noisy_rows(400)), expected, atol=2e-3, rtol=0)
    if "LoRA" in trains:
        models[0].save_pretrained(tmp_path / "by the user")
        rows = noisy_rows(4)
        for folder in ("checkpoint-6", "by the user"):
            loaded = peft.PeftModel.from_pretrained(stock_model(), tmp_path / folder)
            assert torch.equal(image_tokens(loaded, rows), image_tokens(models[0], rows))
        with models[0].disable_adapter():
            assert torch.equal(image_tokens(models[0], rows), image_tokens(stock_model(), rows))


def test_fitting_a_fitted_model_again_is_no_surer_of_itself(tmp_path):
    model, fits = stock_model(), []
    for _ in range(3):
        drawn.trainer(noisy_rows(400), tmp_path, model=model, max_steps=1, learning_rate=0.0).train()
        fits.append((TRAINED_HERE[model][1].read[0].probabilities[-1], shown_scores(model, noisy_rows(400))))
    assert fits[1][0] < fits[0][0] + 0.01
    assert np.corrcoef(fits[0][1][:, 0], fits[1][1][:, 0])[0, 1] > 0.95
    torch.testing.assert_close(fits[1], fits[2], atol=1e-3, rtol=0)


def test_lora_that_an_earlier_stage_trained_in_the_projector_is_kept():
    model, rows = with_lora(stock_model(), "all-linear", init_lora_weights=False), noisy_rows(4)
    before = image_tokens(model, rows)
    undo = projector_fit.make_projector_writable(model)
    torch.testing.assert_close(image_tokens(model, rows), before, atol=1e-5, rtol=0)
    with model.disable_adapter():
        assert torch.equal(image_tokens(model, rows), image_tokens(stock_model(), rows))
    undo()
    assert torch.equal(image_tokens(model, rows), before)


def test_a_fit_is_given_up_when_the_tower_is_unfrozen_and_renewed_for_other_rows(tmp_path, capsys):
    trainer = drawn.trainer(noisy_rows(400), tmp_path, model=stock_model(), max_steps=1)
    trainer.train()
    trainer.train_dataset = drawn.rows(400, ["fracture"])
    trainer.train()
    assert [finding.concept for finding in TRAINED_HERE[trainer.model][1].read] == ["fracture"]
    fitted = projector_weights(trainer.model.requires_grad_(True))
    trainer.train()
    assert "classifier is given up" in capsys.readouterr().out
    assert not TRAINED_HERE[trainer.model][1].projector_sample
    assert not are_equal(fitted, projector_weights(trainer.model))


def test_a_resume_with_another_vocabulary_is_fitted_again(tmp_path):
    settings = {"save_strategy": "steps", "save_steps": 1, "max_steps": 2}
    drawn.trainer(noisy_rows(400), tmp_path, model=with_lora(stock_model()), **settings).train()
    trainer = drawn.trainer(noisy_rows(400), tmp_path, model=with_lora(stock_model()), **settings)
    trainer.concepts = ConceptVocabulary({"chest": {name: [name] for name in ("nodule", "normal")}})
    with pytest.warns(UserWarning, match="another vocabulary"):
        trainer.train(tmp_path / "checkpoint-1")
    assert [finding.concept for finding in TRAINED_HERE[trainer.model][1].read] == ["nodule"]


@pytest.mark.parametrize(
    ("settings", "tolerance"),
    [({"gradient_accumulation_steps": 4, "gradient_checkpointing": True}, 2e-3), ({"bf16": True}, 0.15)],
)
def test_other_settings_and_rows_without_weight_leave_the_fit_as_it_is(settings, tolerance, tmp_path):
    data, model = noisy_rows(400), stock_model()
    expected = scores_by_hand(model, data)
    ignored = [row | {"sample_weight": 0} for row in drawn.rows(100, drawn.FINDINGS, seed=5)]
    drawn.trainer(data + ignored, tmp_path, model=model, max_steps=2, **settings).train()
    assert (shown_scores(model, data) - expected).abs().mean() < tolerance


def test_the_organ_rows_of_one_image_are_fitted_together(tmp_path):
    data, model = noisy_rows(400), stock_model()
    expected = scores_by_hand(model, data)
    rows = [
        row
        | {"organ": organ, "report": drawn.report([name] * (name in row["report"])).replace("chest", organ)}
        for row in data
        for organ, name in zip(("chest", "lung"), SHOWN, strict=True)
    ]
    trainer = drawn.trainer(rows, tmp_path, model=model, max_steps=1)
    organs = zip(("chest", "lung"), SHOWN, strict=True)
    trainer.concepts = ConceptVocabulary(
        {organ: {name: [name], "normal": ["normal"]} for organ, name in organs}
    )
    trainer.train()
    assert (shown_scores(model, data) - expected).abs().mean() < 0.02


def test_a_second_call_of_train_keeps_the_fit_and_a_new_model_gets_its_own(tmp_path, capsys):
    trainer = drawn.trainer(noisy_rows(400), tmp_path, model=stock_model(), max_steps=2)
    trainer.train()
    fitted = projector_weights(trainer.model)
    trainer.train()
    assert capsys.readouterr().out.count("Fitting the projector") == 1
    trainer.model_init = stock_model
    trainer.train()
    assert are_equal(fitted, projector_weights(trainer.model))


@pytest.mark.parametrize("trains", [name for name in WHAT_TRAINS if name != "everything"])
def test_shuffled_images_are_not_read_even_with_copies(trains, tmp_path, capsys):
    data, models = drawn.rows(150) * 4, []
    for fit_projector in (None, False):
        given = {"fit_projector": fit_projector}
        trainer = drawn.trainer(data, tmp_path, model=WHAT_TRAINS[trains](), given=given)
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
        (lambda: families.with_frozen_tower("llava", trains_projector=False), list, "it is frozen"),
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


def test_a_tower_that_is_trained_whole_is_not_held_still_unasked(tmp_path, capsys):
    model = WHAT_TRAINS["everything"]()
    before = [weight.clone() for weight in families.tower_of(model).parameters()]
    drawn.trainer(noisy_rows(400), tmp_path, model=model, max_steps=1).train()
    assert "would hold it still. To fit it anyway, pass fit_projector=True" in capsys.readouterr().out
    assert not are_equal(before, families.tower_of(model).parameters())


def test_a_large_data_set_is_fitted_only_on_request_and_then_on_a_sample(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(projector_fit, "MOST_ROWS", 300)
    for wanted, said in ((None, "pass fit_projector=True"), (True, "images of 300 rows")):
        given = {"fit_projector": wanted}
        drawn.trainer(noisy_rows(400), tmp_path, model=stock_model(), max_steps=1, given=given).train()
        assert said in capsys.readouterr().out


@pytest.mark.parametrize("loss", [DiagnosticLossConfig.paper(), DiagnosticLossConfig.cross_entropy_only()])
def test_the_published_loss_and_the_baseline_are_left_alone(loss, tmp_path, capsys):
    given = {"diagnostic_config": loss}
    drawn.trainer(noisy_rows(400), tmp_path, model=stock_model(), max_steps=1, given=given).train()
    assert "projector" not in capsys.readouterr().out
