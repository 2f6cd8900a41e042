"""Run by `torchrun`. Each scenario takes one step; the first process saves its weights and its log."""

import sys
from pathlib import Path

import datasets
import pytest
import torch
import transformers
from accelerate import DistributedType, FullyShardedDataParallelPlugin, PartialState
from torch.distributed.tensor import DTensor

from dloss_hf import DiagnosticLossConfig, DiagnosticTrainer, DiagnosticTrainerMixin, DlossError
from dloss_hf.cli.main import _leave_process_group
from tests.training import drawn, families, runs
from tests.training.test_image_cache import tower_rows_after_the_first_batch
from tests.training.test_projector_fit import noisy_rows, scores_by_hand, shown_scores, stock_model

# With two rows a batch, the second process starts with no target, and the last window is short.
WINDOW = {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 3, "per_device_eval_batch_size": 4}
SCENARIOS = {
    "llama": {},
    "tied": {"family": "qwen2"},
    "lora": {"family": "llava", "lora": True},
    "dense": {"family": "llava", "head": "dense"},
    "t5": {"family": "t5"},
    "longer_logits": {"family": "git"},
    "no_target_on_one_rank": {"rows": families.ROWS[:4]},
    "short_last_batch": {"rows": families.ROWS[:7], "accelerator_config": {"even_batches": False}},
    "streamed": {"streamed": True, "gradient_accumulation_steps": 2},
    "streamed_dispatched": {
        "streamed": True,
        "gradient_accumulation_steps": 2,
        "accelerator_config": {"dispatch_batches": True},
    },
    "own_token_counts": {"rows": [families.ROWS[0]] * 4, "average_tokens_across_devices": False},
}


def evaluated(rows):
    """Eight rows, so that the two processes get one whole batch each."""
    return (rows * 2)[:8]


def scenarios(strategy):
    # FSDP2 refuses T5's three-way tied embeddings, under the stock Trainer too.
    left_out = [*families.SHIFT_TWICE, *["t5"] * (strategy == "fsdp2")]
    return {name: scenario for name, scenario in SCENARIOS.items() if scenario.get("family") not in left_out}


class ShardedTrainer(DiagnosticTrainer):
    """Accelerate picks FSDP only for accelerators. This makes it do so over gloo too."""

    def create_accelerator_and_postprocess(self):
        super().create_accelerator_and_postprocess()
        state = self.accelerator.state
        # Each new AcceleratorState copies the partial state again.
        state.distributed_type = PartialState().distributed_type = DistributedType.FSDP
        state.fsdp_plugin = FullyShardedDataParallelPlugin(**self.args.fsdp_plugin_args)
        self.is_fsdp_enabled = True


SHARDED = {"fsdp": True, "fsdp_config": {"version": 2}, "kind": ShardedTrainer}


def whole_weights(model, is_sharded):
    return {name: w.full_tensor() if is_sharded else w for name, w in runs.weights(model).items()}


def step(
    folder,
    is_sharded,
    family="llama",
    lora=False,
    head="auto",
    rows=families.ROWS,
    streamed=False,
    **settings,
):
    data = datasets.Dataset.from_list(rows).to_iterable_dataset() if streamed else rows
    # Dispatch joins the processes' batches, so they must be equally wide, as for the stock Trainer.
    width = 40 * settings.get("accelerator_config", {}).get("dispatch_batches", False)
    given = {"train_dataset": data, "data_collator": families.Collator(family, width=width)}
    if is_sharded:
        settings |= SHARDED
    model = families.build(family, lora)
    trainer = runs.trainer(
        model,
        folder,
        family,
        loss=runs.config(head=head),
        given=given,
        ddp_backend="gloo",
        **{**WINDOW, **settings},
    )
    trainer.train()
    assert all(isinstance(weight, DTensor) == is_sharded for weight in model.parameters())
    assert runs.is_fused(trainer) == (head == "auto" and family != "git")
    weights = whole_weights(model, is_sharded)
    return {
        "weights": weights,
        "log": trainer.state.log_history[0],
        "eval": trainer.evaluate(evaluated(rows)),
    }


def resume(folder, is_sharded, lora):
    """Two steps with a checkpoint after each, then the second again from the first checkpoint."""
    settings = {"max_steps": 2, "save_strategy": "steps", "save_steps": 1, "per_device_train_batch_size": 2}
    if is_sharded:
        settings |= SHARDED
    results = []
    for checkpoint in (None, folder / "checkpoint-1"):
        model = families.build("llama", lora)
        runs.trainer(model, folder, ddp_backend="gloo", optim="adamw_torch", **settings).train(checkpoint)
        torch.distributed.barrier()
        results.append(whole_weights(model, is_sharded))
    runs.assert_same_weights(*results)
    assert DiagnosticLossConfig.from_pretrained(folder / "checkpoint-2") == runs.config()


def weigh_by_evidence(folder, is_sharded):
    """Each process sees half of the reports, and both must hold the table of all of them."""
    settings = {"per_device_train_batch_size": 4, "ddp_backend": "gloo", **(SHARDED if is_sharded else {})}
    drawn.assert_trains_as_by_hand(
        folder, weights_of=lambda model: whole_weights(model, is_sharded), **settings
    )


def share_an_image_cache(folder):
    """The first process fills a part of it, the second the rest, and each later reads the other's."""
    runs.hand_step(expected := families.with_frozen_tower("llava"), "llava")
    for rows, is_filled in ((families.ROWS, False), (families.ROWS[::-1], True)):
        model = families.with_frozen_tower("llava")
        given = {"image_cache": folder / "cache", "train_dataset": rows}
        settings = {"per_device_train_batch_size": 1, "gradient_accumulation_steps": 4}
        trainer = runs.trainer(model, folder, "llava", given=given, ddp_backend="gloo", **settings)
        assert tower_rows_after_the_first_batch(trainer) == ([] if is_filled else [1, 1, 1])
        runs.assert_same_weights(model, expected)
        torch.distributed.barrier()


def fit_the_projector(folder):
    """Each process looks at half of the images. Both write what a loop over all of them gives."""
    data, model = noisy_rows(400), stock_model()
    expected = scores_by_hand(model, data)
    drawn.trainer(data, folder, model=model, ddp_backend="gloo", max_steps=2).train()
    torch.testing.assert_close(shown_scores(model, data), expected, atol=2e-3, rtol=0)


def own_losses(folder):
    """A loss of the user's own is exact, or else refused on both processes."""

    def train(compute_loss):
        base = type("Base", (transformers.Trainer,), {"compute_loss": compute_loss})
        kind, model = type("Mine", (DiagnosticTrainerMixin, base), {}), families.build("llama")
        runs.trainer(model, folder, kind=kind, ddp_backend="gloo", per_device_train_batch_size=4).train()
        return model

    def inherited(self, model, inputs, **kwargs):
        return transformers.Trainer.compute_loss(self, model, inputs, **kwargs)

    def on_a_mean(self, model, inputs, **kwargs):
        """As with T5, which takes the count and ignores it."""
        return inherited(self, lambda num_items_in_batch, **rest: model(**rest), inputs, **kwargs)

    def divided(self, model, inputs, num_items_in_batch, **kwargs):
        return model(**inputs, num_items_in_batch=num_items_in_batch).loss

    def scaled(self, *args, **kwargs):
        return divided(self, *args, **kwargs) * self.accelerator.num_processes

    runs.hand_step(expected := families.build("llama"))
    for exact in (inherited, scaled):
        runs.assert_same_weights(train(exact), expected)
    with pytest.raises(DlossError, match="too large by the number of processes"):
        train(on_a_mean)
    with pytest.raises(DlossError, match="too small by the number of processes"):
        train(divided)


if __name__ == "__main__":
    output, strategy = Path(sys.argv[1]), sys.argv[2]
    for name, scenario in scenarios(strategy).items():
        result = step(output / name, strategy == "fsdp2", **scenario)
        if torch.distributed.get_rank() == 0:
            torch.save(result, output / f"{name}.pt")
    # On several CPU processes, these releases cannot load the optimizer's state, with any trainer.
    for lora in () if transformers.__version__.startswith(("4.", "5.17.")) else (False, True):
        resume(output / f"resume-{lora}", strategy == "fsdp2", lora)
    weigh_by_evidence(output / "evidence", strategy == "fsdp2")
    if strategy == "ddp":
        own_losses(output / "own")
        fit_the_projector(output / "fitted")
        share_an_image_cache(output / "cached")
    _leave_process_group()
