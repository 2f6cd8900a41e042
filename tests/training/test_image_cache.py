import pytest
import torch
from transformers import Trainer, TrainerCallback

from dloss_hf import DiagnosticTrainerMixin, DlossError
from tests.training import families, runs

SEEING = families.sound([*(f for f in families.IMAGE_TOKENS if f != "splicing"), "vision_encoder_decoder"])


def cached(model, folder, family="llava", given=None, **settings):
    given = {"image_cache": folder / "cache", **(given or {})}
    return runs.trainer(model, folder / "run", family, given=given, **settings)


def entries(folder):
    return sorted((folder / "cache").glob("*.arrow"))


def tower_rows_after_the_first_batch(trainer):
    computed, passes = families.count_tower_rows(trainer.model), []

    class Forget(TrainerCallback):
        def on_substep_end(self, *args, **kwargs):
            if not passes:
                passes.append(computed.clear())

    trainer.add_callback(Forget())
    trainer.train()
    return computed


@pytest.mark.parametrize("trains_projector", [True, False], ids=["trained projector", "frozen projector"])
@pytest.mark.parametrize("family", SEEING)
def test_filling_the_cache_and_reading_it_take_the_hand_written_step(family, trains_projector, tmp_path):
    runs.hand_step(expected := families.with_frozen_tower(family, trains_projector), family)
    for rows, is_filled in ((families.ROWS, False), (families.ROWS[1:] + families.ROWS[:1], True)):
        model = families.with_frozen_tower(family, trains_projector)
        trainer = cached(model, tmp_path, family, {"train_dataset": rows}, **runs.IN_FOURS)
        assert bool(tower_rows_after_the_first_batch(trainer)) != is_filled
        runs.assert_same_weights(model, expected)


def tiles(rows):
    """One to three images a row, as Idefics3 pads them."""
    batch = families.Collator("idefics3")(rows)
    counts = [1 + row["seed"] % 3 for row in rows]
    pixels = torch.zeros(len(rows), max(counts), 3, 16, 16)
    for at, (row, count) in enumerate(zip(rows, counts, strict=True)):
        pixels[at, :count] = torch.randn(count, 3, 16, 16, generator=torch.manual_seed(row["seed"]))
        batch["input_ids"][at, 1 : 1 + count] = families.IMAGE
    return {**batch, "pixel_values": pixels}


def sizes(rows):
    """Images of one to three tokens, as Qwen-VL stacks their patches."""
    batch = tiles(rows)
    grid = torch.tensor([[1, 2, 2 * (1 + row["seed"] % 3)] for row in rows])
    patches = [
        torch.randn(int(own.prod()), 384, generator=torch.manual_seed(row["seed"]))
        for row, own in zip(rows, grid, strict=True)
    ]
    kinds = {} if families.IS_OLD else {"mm_token_type_ids": (batch["input_ids"] == families.IMAGE).long()}
    return {**batch, "pixel_values": torch.cat(patches), "image_grid_thw": grid, **kinds}


@pytest.mark.parametrize("trains_projector", [True, False])
@pytest.mark.parametrize(
    ("family", "collator"),
    [("idefics3", tiles), ("qwen2_5_vl", sizes), *[("qwen3_vl", sizes)] * (not families.IS_OLD)],
)
def test_rows_of_different_sizes_in_a_half_filled_cache(family, collator, trains_projector, tmp_path):
    for rows in (families.ROWS[::2], families.ROWS, families.ROWS[::-1]):
        model = families.with_frozen_tower(family, trains_projector)
        given = {"train_dataset": rows, "data_collator": collator}
        computed = tower_rows_after_the_first_batch(cached(model, tmp_path, family, given, **runs.IN_FOURS))
        uncached = families.with_frozen_tower(family, trains_projector)
        runs.trainer(uncached, tmp_path, family, given=given, **runs.IN_FOURS).train()
        runs.assert_same_weights(model, uncached)
    assert not computed


def test_only_a_batchs_new_images_are_computed_also_under_gradient_checkpointing(tmp_path):
    cached(families.with_frozen_tower("llava"), tmp_path, given={"train_dataset": families.ROWS[::2]}).train()
    runs.hand_step(expected := families.with_frozen_tower("llava"), "llava")
    model = families.with_frozen_tower("llava")
    trainer = cached(model, tmp_path, gradient_checkpointing=True, **runs.IN_FOURS)
    assert tower_rows_after_the_first_batch(trainer) == [1, 1, 1]
    runs.assert_same_weights(model, expected)


def test_a_tower_whose_inputs_are_made_to_require_gradients_is_cached(tmp_path):
    runs.hand_step(expected := families.with_frozen_tower("idefics3"), "idefics3")
    (model := families.with_frozen_tower("idefics3")).enable_input_require_grads()
    settings = {"gradient_checkpointing": True, "gradient_checkpointing_kwargs": {"use_reentrant": True}}
    cached(model, tmp_path, "idefics3", **settings).train()
    runs.assert_same_weights(model, expected)
    assert entries(tmp_path)


def test_the_cut_is_before_a_trained_projector_and_after_a_frozen_one(tmp_path, capsys):
    sizes = []
    for trains_projector in (True, False):
        folder = tmp_path / str(trains_projector)
        cached(families.with_frozen_tower("idefics3", trains_projector), folder, "idefics3").train()
        sizes.append(entries(folder)[0].stat().st_size)
    assert sizes[0] - sizes[1] == (4 - 1) * 16 * 4  # Four patches become one token, 16 floats wide.
    assert "GB for all 8. It stops growing at image_cache_gb=50." in capsys.readouterr().out


def test_evaluation_reads_and_fills_it(tmp_path):
    model = families.with_frozen_tower("llava")
    expected = runs.hand_terms(model, "llava")["loss"].item()
    trainer = cached(model, tmp_path)
    assert trainer.evaluate(families.ROWS)["eval_loss"] == pytest.approx(expected, rel=1e-5)
    computed = families.count_tower_rows(model)
    assert trainer.evaluate(families.ROWS)["eval_loss"] == pytest.approx(expected, rel=1e-5)
    assert not computed


@pytest.mark.parametrize("change", ["weight", "precision", "layer"])
def test_no_entry_of_another_tower_is_used(change, tmp_path):
    trainer = cached(model := families.with_frozen_tower("llava"), tmp_path)
    trainer.evaluate(families.ROWS)
    before = len(entries(tmp_path))
    if change == "weight":
        next(families.tower_of(model).parameters()).add_(1.0)
    elif change == "layer":
        model.config.vision_feature_layer = -2
        trainer = cached(model, tmp_path)
    with torch.autocast("cpu", enabled=change == "precision"):
        loss = trainer.evaluate(families.ROWS)["eval_loss"]
        assert loss == pytest.approx(runs.hand_terms(model, "llava")["loss"].item(), rel=0.01)
    assert len(entries(tmp_path)) == 2 * before == 2 * (8 + 1)  # and the grey picture


def test_a_damaged_entry_is_computed_again(tmp_path):
    cached(families.with_frozen_tower("llava"), tmp_path).train()
    whole = [path.read_bytes() for path in entries(tmp_path)]
    for path, content, share in zip(entries(tmp_path), whole, (0, 0.3, 0.6, 0.9), strict=False):
        path.write_bytes(content[: int(share * len(content))])
    runs.hand_step(expected := families.with_frozen_tower("llava"), "llava")
    cached(model := families.with_frozen_tower("llava"), tmp_path).train()
    runs.assert_same_weights(model, expected)
    assert [path.read_bytes() for path in entries(tmp_path)] == whole


def with_dropout():
    model = families.with_frozen_tower("llava")
    next(part for part in families.tower_of(model).modules() if hasattr(part, "dropout")).dropout = 0.1
    return model


@pytest.mark.parametrize(
    ("build", "cause"),
    [
        (lambda: families.build("llava"), "the vision tower is not frozen. Freeze it"),
        (lambda: families.with_lora(families.build("llava"), target_modules="all-linear"), "has LoRA on it"),
        (with_dropout, "has active dropout"),
    ],
)
def test_a_tower_that_varies_gets_one_line(build, cause, tmp_path, capsys):
    cached(build(), tmp_path, **runs.IN_FOURS).train()
    assert capsys.readouterr().out.count(cause) == 1
    assert not entries(tmp_path)


def test_a_tower_that_is_unfrozen_during_the_run_is_trained(tmp_path):
    class Unfreeze(TrainerCallback):
        def on_step_end(self, *args, model, **kwargs):
            model.requires_grad_(True)

    results = []
    for folder in (None, tmp_path / "cache"):
        model = families.with_frozen_tower("llava")
        optimizers = (torch.optim.SGD(model.parameters(), lr=0.1), None)
        given = {"image_cache": folder, "callbacks": [Unfreeze()], "optimizers": optimizers}
        cached(model, tmp_path, given=given, max_steps=2).train()
        results.append(model)
    runs.assert_same_weights(*results)


def test_a_loss_that_reads_the_towers_inner_layers_is_not_cached(tmp_path):
    class Base(Trainer):
        def compute_loss(self, model, inputs, return_outputs=False, **kwargs):
            inner = families.tower_of(model)(inputs["pixel_values"]).last_hidden_state
            return model(**inputs).loss * inner.square().mean()

    kind, results = type("Mine", (DiagnosticTrainerMixin, Base), {}), []
    for folder in (None, tmp_path / "cache"):
        results.append(model := families.with_frozen_tower("llava"))
        cached(model, tmp_path, given={"image_cache": folder}, kind=kind).train()
    runs.assert_same_weights(*results)


def test_a_full_cache_carries_on(tmp_path, capsys):
    runs.hand_step(expected := families.with_frozen_tower("llava"), "llava")
    cached(model := families.with_frozen_tower("llava"), tmp_path, given={"image_cache_gb": 2e-6}).train()
    runs.assert_same_weights(model, expected)
    assert 0 < len(entries(tmp_path)) < 4
    assert capsys.readouterr().out.count("it has reached image_cache_gb=2e-06") == 1


def noisy(batch):
    return {**batch, "pixel_values": batch["pixel_values"] + torch.randn_like(batch["pixel_values"])}


def test_augmentation_in_the_collator_stores_nothing(tmp_path, capsys):
    given = {"data_collator": lambda rows: noisy(families.Collator("llava")(rows))}
    cached(None, tmp_path, given=given | {"model_init": lambda: families.with_frozen_tower("llava")}).train()
    assert not entries(tmp_path)
    assert capsys.readouterr().out.count("random augmentation") == 1


def test_augmentation_in_the_step_stops_the_storing_in_the_second_epoch(tmp_path, capsys):
    class Noisy(runs.DiagnosticTrainer):
        def training_step(self, model, inputs, *args):
            return super().training_step(model, noisy(inputs), *args)

    loss = runs.config(lambda_grounding=0)
    cached(families.with_frozen_tower("llava"), tmp_path, kind=Noisy, loss=loss, max_steps=12).train()
    assert len(entries(tmp_path)) == 8 + 64
    assert capsys.readouterr().out.count("random augmentation") == 1


@pytest.mark.parametrize("is_frozen", [True, False])
def test_the_summary_offers_it_only_where_it_would_help(is_frozen, tmp_path, capsys):
    model = families.with_frozen_tower("llava") if is_frozen else families.build("llava")
    runs.trainer(model, tmp_path, "llava").train()
    assert ("With image_cache=FOLDER" in capsys.readouterr().out) == is_frozen
    assert not list(tmp_path.rglob("*.arrow"))


def test_a_file_is_refused_as_the_folder(tmp_path):
    (tmp_path / "cache").touch()
    with pytest.raises(DlossError, match="cannot be made a folder"):
        cached(families.build("llava"), tmp_path)
