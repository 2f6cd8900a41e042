"""These also run on transformers 4.44, under `make test-oldest`."""

import pytest
import transformers

from dloss_hf import DiagnosticDataCollator, DlossError
from examples.compute_loss_recipe import RecipeTrainer
from tests.training import families, runs


def test_the_recipe_descends_the_mean_of_its_micro_batches(tmp_path):
    expected, model, rows = families.build("llama"), families.build("llama"), families.ROWS
    runs.descend(expected, sum(runs.hand_terms(expected, rows=[row])["loss"] for row in rows) / len(rows))
    split = {"per_device_train_batch_size": 1, "gradient_accumulation_steps": len(rows)}
    args = runs.arguments(tmp_path, remove_unused_columns=False, **split)
    collator = DiagnosticDataCollator(
        families.Collator("llama"), families.tokenizer(), "chest-xray", runs.config()
    )
    RecipeTrainer(model, args, collator, rows).train()
    runs.assert_same_weights(model, expected)


def test_below_their_floor_the_trainers_point_to_the_recipe(tmp_path, monkeypatch):
    monkeypatch.setattr(transformers, "__version__", min(transformers.__version__, "4.55.4"))
    monkeypatch.setattr("dloss_hf.training.setups.transformers", transformers)
    with pytest.raises(DlossError, match=r"4\.56 or later.*compute_loss recipe"):
        runs.trainer(families.build("llama"), tmp_path)
