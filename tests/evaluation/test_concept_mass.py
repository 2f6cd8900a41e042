import io
import math

import numpy as np
import pytest
import torch
from transformers import default_data_collator

from dloss_hf import (
    ConceptVocabulary,
    DiagnosticDataCollator,
    DiagnosticLossConfig,
    DlossError,
    concept_mass,
    diagnostic_loss,
)
from tests.training import families

ROW = families.ROWS[0]  # states an effusion, and denies a pneumothorax


def collator_for(family, config=None, concepts="chest-xray"):
    return DiagnosticDataCollator(families.Collator(family), families.tokenizer(), concepts, config)


@pytest.mark.parametrize("family", ["llama", "llava", "splicing", "t5"])
def test_mass_and_poolings_equal_those_worked_out_from_the_logits(family):
    model, collator = families.build(family), collator_for(family, DiagnosticLossConfig(mass_floor=0, tau=3))
    mass = concept_mass(model, collator, ROW)

    batch = families.Collator(family)([ROW])
    probabilities = families.predicting_logits(family, model, batch)[batch["labels"][0] != -100].softmax(-1)
    ids = list(collator.token_map.token_ids("pleura", "pleural effusion"))
    expected = probabilities[:, ids].sum(dim=1).detach().double().numpy()
    name = "pleura/pleural effusion"
    assert "".join(mass.tokens).strip() == ROW["report"]
    assert mass.log_mass[name].exp().numpy() == pytest.approx(expected, rel=1e-4)
    by_hand = {
        "noisy_or": 1 - np.prod(1 - expected),
        "max": expected.max(),
        "mean": expected.mean(),
        "logsumexp": (expected**3).sum() ** (1 / 3),
    }
    assert {pooling: mass.pooled(pooling)[name] for pooling in by_hand} == pytest.approx(by_hand, rel=1e-4)


@pytest.mark.parametrize("rules", [{}, {"target_rules": "reference", "token_sets": "distinctive"}])
@pytest.mark.parametrize("row", [ROW, families.ROWS[4], {**ROW, "organ": "pleura"}])
def test_the_pooled_masses_add_up_to_the_loss(rules, row):
    config = DiagnosticLossConfig.paper(lambda_pos=1, lambda_neg=0.5, **rules)
    model, collator = families.build("llama"), collator_for("llama", config)
    mass = concept_mass(model, collator, row)

    def mean_log(role):
        return np.mean([math.log(value) for name, value in mass.pooled().items() if mass.roles[name] == role])

    batch = collator([row])
    targets = batch.pop("dloss_targets")
    loss = diagnostic_loss(model(**batch).logits, batch["labels"], targets, config)
    assert 0.5 * mean_log("unsupported") - mean_log("supported") == pytest.approx(loss.item(), rel=1e-4)


def test_the_heat_map_draws_the_masses_in_order_of_role():
    mass = concept_mass(families.build("llama"), collator_for("llama"), ROW)
    axes = mass.plot(unsupported=2).axes[0]
    names = [label.get_text() for label in axes.get_yticklabels()]
    unsupported = {name: value for name, value in mass.pooled().items() if mass.roles[name] == "unsupported"}
    likeliest = sorted(unsupported, key=unsupported.get, reverse=True)[:2]
    assert names == ["pleura/pleural effusion", "pleura/pneumothorax", *likeliest]
    assert [label.get_text() for label in axes.get_xticklabels() if label.get_bbox_patch()] == [
        *("pleural", "effusion", "pneumothorax")
    ]
    drawn = axes.collections[0].get_array().filled(np.nan)
    np.testing.assert_allclose(drawn, [mass.log_mass[name].exp().numpy() for name in names], rtol=1e-5)


def test_dollar_signs_start_no_formula():
    broken = r"$\nonsense{$"
    vocabulary = ConceptVocabulary({"pleura": {broken: ["effusion"]}})
    figure = concept_mass(families.build("llama"), collator_for("llama", concepts=vocabulary), ROW).plot(
        title=broken
    )
    figure.savefig(io.BytesIO())
    assert figure.axes[0].get_yticklabels()[0].get_text() == f"pleura/{broken}"


def test_the_first_token_of_a_bare_report_has_no_mass():
    ids = families.tokenizer().encode(f" {ROW['report']}")
    collator = DiagnosticDataCollator(default_data_collator, families.tokenizer(), "chest-xray")
    mass = concept_mass(families.build("llama"), collator, {"input_ids": ids, "labels": ids})
    assert "".join(mass.tokens) == ROW["report"].removeprefix("There")


def test_dropout_is_off_for_the_call_alone():
    model = families.with_lora(families.build("llama"), lora_dropout=0.5).train()
    first, second = (concept_mass(model, collator_for("llama"), ROW).pooled() for _ in range(2))
    assert first == second
    assert all(module.training for module in model.modules())


def test_bad_input_is_refused_with_its_fix():
    model, collator = families.build("llama"), collator_for("llama")
    with pytest.raises(DlossError, match="Wrap yours"):
        concept_mass(model, families.Collator("llama"), ROW)
    unlabelled = DiagnosticDataCollator(default_data_collator, families.tokenizer(), "chest-xray")
    with pytest.raises(DlossError, match="holds no answer"):
        concept_mass(model, unlabelled, {"input_ids": torch.arange(9, 12), "labels": torch.full((3,), -100)})
    mass = concept_mass(model, collator, ROW)
    with pytest.raises(DlossError, match="noisy_or, max"):
        mass.pooled("sum")
    with pytest.raises(DlossError, match="0 or more"):
        mass.plot(unsupported=-1)
    with pytest.raises(DlossError, match="no concept to draw"):
        concept_mass(model, collator, families.ROWS[2]).plot()
