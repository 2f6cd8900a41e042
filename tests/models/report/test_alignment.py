import numpy as np
import pytest
import torch
from transformers import TrainingArguments

from dloss_hf import (
    ConceptTokenizerMap,
    ConceptVocabulary,
    DiagnosticLossConfig,
    DiagnosticTrainer,
    DlossError,
    ReportCollator,
    ReportModel,
    build_report_model,
)
from dloss_hf.models.report.config import ReportConfig

FINDINGS = ["effusion", "nodule", "fracture"]
VOCABULARY = ConceptVocabulary({"chest": {name: [name] for name in FINDINGS}})


def row(number, **columns):
    """Sets of uneven length, far from zero, whose channel `number % 3` gives the finding away."""
    features = 50 + np.random.default_rng(number).normal(size=(9 + number % 2, 6))
    features[:, number % 3] += 4
    stated, denied = FINDINGS[number % 3], FINDINGS[(number + 1) % 3]
    return {"features": features, "text": f"There is {stated}. No {denied}.", **columns}


def build(rows, **settings):
    torch.manual_seed(0)
    settings = {"projector": "aligned", "concepts": VOCABULARY, "small_width": 32, **settings}
    return build_report_model(rows, **settings)


def nearest_words(model, tokenizer):
    batch = ReportCollator(tokenizer, model.config).prompts([row(number) for number in (300, 301, 302)])
    projected = model.eval().projector(batch["features"], batch["feature_mask"])[::4]
    token_map = ConceptTokenizerMap(tokenizer, VOCABULARY)
    ids = [tokenizer.encode(name)[0] for name in FINDINGS]
    assert all(token in token_map.token_ids("chest", name) for token, name in zip(ids, FINDINGS, strict=True))
    words = model.get_input_embeddings().weight[ids]
    return torch.cosine_similarity(projected[:, None], words[None], dim=2).argmax(dim=1).tolist()


@pytest.mark.filterwarnings("error:The features do not predict")
@pytest.mark.parametrize("standardize", [True, False])
def test_a_new_scan_is_projected_onto_the_word_of_its_finding(standardize):
    rows = [row(number) for number in range(90)]
    assert nearest_words(*build(rows, standardize_features=standardize)) == [0, 1, 2]


def passed_scores(model, rows):
    pooled = torch.stack([torch.tensor(own["features"]).float().mean(dim=0) for own in rows])
    return model.projector.hidden(pooled) > 0


def test_twice_as_many_scores_pass_as_the_reports_state_findings():
    rows = [row(number) for number in range(90)]
    passed = passed_scores(build(rows, standardize_features=False)[0], rows)
    assert passed.sum().item() == pytest.approx(180, abs=1)  # one score lies on the threshold
    assert all(passed[number, number % 3] for number in range(90))


def test_an_organ_row_counts_only_its_own_organs_scores():
    vocabulary = ConceptVocabulary(
        {"chest": {name: [name] for name in FINDINGS}, "liver": {"cyst": ["cyst"], "mass": ["mass"]}}
    )
    rows = [row(number, organ="chest") for number in range(90)]
    model, _ = build(rows, concepts=vocabulary, standardize_features=False)
    assert passed_scores(model, rows)[:, :3].sum().item() == pytest.approx(180, abs=1)


@pytest.mark.parametrize("copies", [1, 2])
def test_features_that_can_only_be_memorised_draw_a_warning(copies):
    rows = [row(n, features=np.random.default_rng(n).normal(size=(2, 200))) for n in range(90)]
    with pytest.warns(UserWarning, match="do not predict the findings"):
        build(rows * copies)


@pytest.mark.parametrize("noise", [0, 1])
def test_features_that_tell_only_the_organ_draw_a_warning(noise):
    organs = {"chest": {name: [name] for name in FINDINGS}, "liver": {"cyst": ["cyst"]}}
    rows = [row(n, organ="chest") for n in range(90)]
    rows += [row(n, organ="liver", text="A cyst." if n % 2 else "No cyst.") for n in range(90)]
    for n, own in enumerate(rows):
        own["features"] = noise * np.random.default_rng(n).normal(size=(2, 50)) + (own["organ"] == "liver")
    with pytest.warns(UserWarning, match="do not predict the findings"):
        build(rows, concepts=ConceptVocabulary(organs))


@pytest.mark.parametrize("columns", [{"sample_weight": 0}, {"supported": [], "unsupported": []}])
def test_rows_that_the_loss_passes_over_are_not_fitted(columns):
    rows = [row(number) for number in range(90)]
    wrong = [row(number, features=row(number + 1)["features"], **columns) for number in range(200)]
    alone, mixed = (build(own, standardize_features=False)[0].projector for own in (rows, rows + wrong))
    torch.testing.assert_close(mixed.hidden.state_dict(), alone.hidden.state_dict())


def test_a_vocabulary_of_one_finding_still_passes_the_image_on():
    rows = [row(number) for number in range(90)]
    model, tokenizer = build(rows, concepts=ConceptVocabulary({"chest": {"effusion": ["effusion"]}}))
    batch = ReportCollator(tokenizer, model.config).prompts([row(300), row(301)])
    stated, unstated = model.eval().projector(batch["features"], batch["feature_mask"])[::4]
    assert (stated - unstated) @ model.get_input_embeddings().weight[tokenizer.encode("effusion")[0]] > 0


def test_a_finding_that_the_projector_could_only_memorise_is_never_pushed(tmp_path, capsys):
    rows = [row(number) for number in range(300)]
    for number, own in enumerate(rows):
        noise = np.random.default_rng(1000 + number).normal(size=(1, 300))
        own["features"] = np.concatenate([own["features"].mean(axis=0, keepdims=True) * 3, noise], axis=1)
        own["text"] += " There is a cyst." * (number % 7 == 0)
    vocabulary = ConceptVocabulary({"chest": {name: [name] for name in (*FINDINGS, "cyst")}})
    built, tokenizer = build(rows, concepts=vocabulary, standardize_features=False)
    built.save_pretrained(tmp_path)
    model = ReportModel.from_pretrained(tmp_path)
    classifier = model.projector.hidden[0]
    cyst = classifier(torch.tensor(np.stack([own["features"][0] for own in rows])).float())[:, 3]
    assert cyst[::7].median() > cyst.quantile(0.8)  # On the rows of its fit, it does seem to read the cyst.
    args = TrainingArguments(
        tmp_path, max_steps=1, remove_unused_columns=False, use_cpu=True, report_to="none"
    )
    collator = ReportCollator(tokenizer, model.config)
    DiagnosticTrainer(model, args, collator, rows, processing_class=tokenizer, concepts=vocabulary).train()
    assert "the aligned projector reads effusion, nodule, fracture. " in capsys.readouterr().out


def test_a_rows_own_labels_override_its_text():
    rows = [row(number, supported=[FINDINGS[(number + 2) % 3]]) for number in range(90)]
    assert nearest_words(*build(rows)) == [2, 0, 1]


def test_the_fitted_weights_are_frozen_and_still_saved(tmp_path):
    rows = [row(number) for number in range(30)]
    model, tokenizer = build(rows)
    fitted = {name: weight.clone() for name, weight in model.projector.state_dict().items()}
    trainer = DiagnosticTrainer(
        model=model,
        args=TrainingArguments(
            tmp_path, max_steps=2, remove_unused_columns=False, use_cpu=True, report_to="none"
        ),
        train_dataset=rows,
        data_collator=ReportCollator(tokenizer, model.config),
        processing_class=tokenizer,
        concepts=VOCABULARY,
        diagnostic_config=DiagnosticLossConfig.cross_entropy_only(),
    )
    trainer.train()
    trainer.save_model()
    loaded = ReportModel.from_pretrained(tmp_path).projector.state_dict()
    assert [name for name in fitted if not torch.equal(loaded[name], fitted[name])] == ["output.bias"]


def test_a_saved_projector_of_one_linear_layer_still_opens(tmp_path):
    model, _ = build([row(number) for number in range(30)])
    settings = model.config.to_dict()
    del settings["aligned_findings"]
    linear = ReportModel(ReportConfig.from_dict(settings))
    linear.save_pretrained(tmp_path)
    features, output = torch.randn(1, 5, 6), linear.projector.output
    projected = ReportModel.from_pretrained(tmp_path).projector(features, torch.ones(1, 5, dtype=torch.bool))
    assert torch.allclose(projected[0], output.weight @ features[0].mean(dim=0) + output.bias, atol=1e-6)


@pytest.mark.parametrize(
    ("rows", "settings", "message"),
    [
        ([row(0), row(1)], {"concepts": None}, "Add concepts="),
        ([row(0, sample_weight=0)], {}, "no row to be fitted on"),
        ([row(0)], {}, "only some reports state"),
        ([row(0), row(3)], {}, "only some reports state"),
        ([row(number, features=np.ones((2, 6))) for number in range(3)], {}, "features that vary"),
    ],
)
def test_what_cannot_be_fitted_is_refused(rows, settings, message):
    with pytest.raises(DlossError, match=message):
        build(rows, **settings)
