import pytest
import torch

from dloss_hf import ConceptTokenizerMap, DlossError, ReportCollator
from dloss_hf.models.report.reading_warmup import warm_up_reading
from tests.models.report.builders import FAMILIES, save_decoder
from tests.models.report.test_alignment import FINDINGS, VOCABULARY, build, row


def warmed_up(rows, steps, rate=3e-3, **settings):
    model, tokenizer = build(rows, **settings)
    collator = ReportCollator(tokenizer, model.config)
    return model, collator, warm_up_reading(model, collator, rows, VOCABULARY, steps=steps, rate=rate, seed=0)


@torch.no_grad()
def masses(model, collator, example):
    """Each finding's, at the position that predicts the prompt's last token."""
    probabilities = model(**collator.prompts([example])).logits[0, -2].softmax(dim=0)
    token_map = ConceptTokenizerMap(collator.tokenizer, VOCABULARY)
    return torch.stack([probabilities[list(token_map.token_ids("chest", name))].sum() for name in FINDINGS])


def test_the_loss_is_that_of_each_row_alone_without_feature_dropout():
    rows = [row(number, prompt="No " * (number + 1)) for number in range(8)]
    model, collator, losses = warmed_up(rows, steps=1, feature_dropout=0.5, standardize_features=False)
    classifier, expected = model.eval().projector.hidden[0], 0
    for example in rows:
        scores = classifier(torch.tensor(example["features"]).float().mean(dim=0)).clamp(min=0)
        expected -= scores / scores.sum() @ masses(model, collator, example).log() / len(rows)
    model.train()
    assert list(losses) == pytest.approx([expected.item()], rel=1e-4)
    assert model.projector.training


def test_the_decoder_learns_to_name_a_new_scans_finding_and_the_projector_stays():
    model, collator, losses = warmed_up([row(number) for number in range(90)], steps=150)
    fitted = {name: weight.clone() for name, weight in model.projector.state_dict().items()}
    assert len(list(losses)) == 150
    for number in range(300, 306):
        assert masses(model, collator, row(number))[number % 3] > 0.5
    torch.testing.assert_close(model.projector.state_dict(), fitted, rtol=0, atol=0)
    assert all(weight.grad is None for weight in model.parameters())


def test_a_finding_that_the_tokenizer_cannot_spell_is_left_out(monkeypatch):
    _, _, losses = warmed_up([row(number) for number in range(30)], steps=3)
    token_ids = ConceptTokenizerMap.token_ids
    monkeypatch.setattr(
        ConceptTokenizerMap, "token_ids", lambda *words: () if words[-1] == "nodule" else token_ids(*words)
    )
    assert all(0 < loss < 10 for loss in list(losses))


def test_a_warm_up_that_diverges_stops_the_run():
    _, _, losses = warmed_up([row(number) for number in range(30)], steps=9, rate=1e30)
    with pytest.raises(DlossError, match="Lower learning_rate"):
        list(losses)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("family", FAMILIES)
def test_a_pretrained_decoder_learns_in_its_lora_alone(family, dtype, tmp_path):
    decoder = save_decoder(tmp_path, family)
    model, _, losses = warmed_up([row(number) for number in range(30)], 20, decoder=decoder, dtype=dtype)
    before = {name: weight.clone() for name, weight in model.named_parameters()}
    assert len(list(losses)) == 20
    changed = {name for name, weight in model.named_parameters() if not torch.equal(weight, before[name])}
    assert changed == {name for name in before if "lora_" in name}
