"""The trainer fits a report model's linear projector, as it does a stock model's."""

import numpy as np
import pytest
import torch

from dloss_hf import ConceptVocabulary, DiagnosticTrainer, ReportCollator, ReportModel, build_report_model
from dloss_hf.training.monitor import TRAINED_HERE
from tests.training import runs

FINDINGS = {"liver": "cyst", "kidney": "stone"}
VOCABULARY = ConceptVocabulary(
    {organ: {name: [name], "normal": ["normal"]} for organ, name in FINDINGS.items()}
)


def organ_rows(count, seed=0):
    """Each organ has its own features. The kidney's vary far more in the channel that shows a cyst."""
    generator, rows = np.random.default_rng(seed), []
    for number in range(count):
        channel, is_found = number % 2, generator.random() < 0.2
        organ, features = list(FINDINGS)[channel], generator.normal(size=(9 + number % 3, 6))
        features[:, channel] += 3 * is_found
        features[:, 0] += channel * 3 * generator.normal()
        text = f"The {organ} has a {FINDINGS[organ]}." if is_found else f"The {organ} is normal."
        rows.append({"organ": organ, "features": features, "text": text})
    return rows


def train(folder, projector):
    torch.manual_seed(0)
    model, tokenizer = build_report_model(rows := organ_rows(600), projector=projector, small_width=32)
    collator = ReportCollator(tokenizer, model.config)
    args = runs.arguments(folder, max_steps=2, remove_unused_columns=False)
    trainer = DiagnosticTrainer(model, args, collator, rows, processing_class=tokenizer, concepts=VOCABULARY)
    trainer.train()
    trainer.save_model()
    return model, collator


def test_each_findings_threshold_is_set_among_the_rows_of_its_own_organ(tmp_path):
    model, collator = train(tmp_path, "linear")
    read, loaded = TRAINED_HERE[model][1].read, ReportModel.from_pretrained(tmp_path)
    assert [finding.concept for finding in read] == list(FINDINGS.values())
    for finding in read:
        rows = [row for row in organ_rows(400, seed=1) if row["organ"] == finding.organ]
        batches, direction = (collator([row]) for row in rows), torch.tensor(finding.direction)
        means = torch.stack(
            [loaded.projector(one["features"], one["feature_mask"]).mean(0) for one in batches]
        )
        scores = (means @ direction / direction.square().sum()).detach().numpy()
        assert scores.std() == pytest.approx(1, abs=0.15)
        assert np.mean((scores > finding.stated_above) == [finding.concept in r["text"] for r in rows]) > 0.9


@pytest.mark.filterwarnings("ignore:The clause term never started")
@pytest.mark.parametrize("projector", ["mlp", "resampler"])
def test_a_deeper_projector_is_left_to_train(projector, tmp_path, capsys):
    train(tmp_path, projector)
    assert "Fitting the projector" not in capsys.readouterr().out
