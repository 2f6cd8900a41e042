import datasets
import pytest
import torch
import transformers as hf
from accelerate.hooks import AlignDevicesHook, add_hook_to_module

from dloss_hf import DiagnosticLossConfig, DlossError
from tests.training import families, runs
from tests.training.runs import IN_FOURS


def tokenised(rows=families.ROWS):
    batches = [families.Collator("llama")([row]) for row in rows]
    return [{name: value[0].tolist() for name, value in batch.items()} for batch in batches]


def assert_takes_the_hand_step(folder, family="llama", rows=families.ROWS, loss=None, **settings):
    expected, model = families.build(family), families.build(family)
    runs.hand_step(expected, family, rows, loss)
    trainer = runs.trainer(model, folder, family, loss=loss, **{**IN_FOURS, **settings})
    trainer.train()
    runs.assert_same_weights(model, expected)
    return trainer


@pytest.mark.parametrize("family", ["llama", "llava"])
def test_left_padding(family, tmp_path):
    given = {"data_collator": families.Collator(family, left=True)}
    assert_takes_the_hand_step(tmp_path, family, given=given)


@pytest.mark.parametrize("head", ["fused", "dense"])
def test_padding_free_rows(head, tmp_path):
    given = {"data_collator": hf.DataCollatorWithFlattening(), "train_dataset": tokenised()}
    assert_takes_the_hand_step(tmp_path, loss=runs.config(head=head), given=given)


def test_shift_labels_override_labels(tmp_path):
    def collate(rows):
        batch = families.Collator("llama")(rows)
        shifted = torch.nn.functional.pad(batch["labels"][:, 1:], (0, 1), value=-100)
        return {**batch, "labels": batch["input_ids"], "shift_labels": shifted}

    assert_takes_the_hand_step(tmp_path, given={"data_collator": collate})


def test_a_short_last_window(tmp_path):
    rows = families.ROWS[:5]
    assert_takes_the_hand_step(tmp_path, rows=rows, given={"train_dataset": rows})


@pytest.mark.parametrize(
    "loss",
    [DiagnosticLossConfig.paper(0.7, 0.4), runs.config(abnormal_weight=3), runs.config(pos_pooling="max")],
    ids=["paper", "abnormal_weight", "max"],
)
def test_other_recipes(loss, tmp_path):
    assert_takes_the_hand_step(tmp_path, "llava", loss=loss)


class Stream(torch.utils.data.IterableDataset):
    def __init__(self, rows):
        self.rows = rows

    def __iter__(self):
        return iter(self.rows)


@pytest.mark.parametrize(
    "container",
    [list, datasets.Dataset.from_list, lambda r: datasets.Dataset.from_list(r).to_iterable_dataset(), Stream],
    ids=["list", "dataset", "streamed", "torch_stream"],
)
@pytest.mark.parametrize("is_tokenised", [False, True])
def test_target_columns_reach_the_collator(container, is_tokenised, tmp_path):
    columns = [{"supported": ["edema"], "sample_weight": 1.0 + i} for i in range(len(families.ROWS))]
    rows = [{**row, **own} for row, own in zip(families.ROWS, columns, strict=True)]
    given = {"train_dataset": container(rows)}
    if is_tokenised:
        encoded = [{**row, **own, "note": "unused"} for row, own in zip(tokenised(), columns, strict=True)]
        given = {
            "train_dataset": container(encoded),
            "data_collator": hf.DataCollatorForSeq2Seq(families.tokenizer()),
        }
    trainer = assert_takes_the_hand_step(tmp_path, rows=rows, given=given)
    assert trainer.state.log_history[0]["dloss_coverage"] == 1


def test_worker_processes(tmp_path):
    assert_takes_the_hand_step(tmp_path, dataloader_num_workers=1)


@pytest.mark.parametrize("reentrant", [False, True])
def test_gradient_checkpointing(reentrant, tmp_path):
    settings = {"gradient_checkpointing": True, "gradient_checkpointing_kwargs": {"use_reentrant": reentrant}}
    assert runs.is_fused(assert_takes_the_hand_step(tmp_path, "llava", **settings))


def test_a_model_with_the_hooks_of_a_device_map(tmp_path):
    expected, model = families.build("llama"), families.build("llama")
    runs.hand_step(expected)
    for module in (model, model.model.layers[0], model.lm_head):
        add_hook_to_module(module, AlignDevicesHook("cpu", io_same_device=module is model))
    trainer = runs.trainer(model, tmp_path)
    trainer.train()
    runs.assert_same_weights(model, expected)
    assert runs.is_fused(trainer)


@pytest.mark.parametrize("head", ["fused", "dense"])
@pytest.mark.parametrize("precision", ["bf16_autocast", "bfloat16", "float16"])
def test_half_precision_follows_float32(precision, head, tmp_path):
    expected, model = families.build("llama", lora=True), families.build("llama")
    before = runs.weights(expected)
    terms = runs.hand_step(expected)
    if precision != "bf16_autocast":
        model.to(getattr(torch, precision))
    model = families.with_lora(model)
    model.load_state_dict({name: value for name, value in before.items() if "lora_" in name}, strict=False)
    trainer = runs.trainer(model, tmp_path, loss=runs.config(head=head), bf16=precision == "bf16_autocast")
    trainer.train()
    assert trainer.state.log_history[0]["loss"] == pytest.approx(terms["loss"], rel=0.01)
    ours, exact = (
        torch.cat(
            [(new - before[name]).flatten() for name, new in runs.weights(m).items() if "lora_" in name]
        )
        for m in (model, expected)
    )
    assert (ours - exact).norm() < 0.1 * exact.norm()


def test_compiling_happens_once_whatever_the_targets(tmp_path):
    expected, model = families.build("llama"), families.build("llama")
    runs.hand_step(expected)
    graphs, counts = [], []

    def backend(graph, inputs):
        graphs.append(graph)
        return graph.forward

    class CountGraphs(hf.TrainerCallback):
        def on_substep_end(self, *args, **kwargs):
            counts.append(len(graphs))

    torch._dynamo.register_backend(backend, name="counting")
    given = {"data_collator": families.Collator("llama", width=40), "callbacks": [CountGraphs()]}
    trainer = runs.trainer(model, tmp_path, given=given, **IN_FOURS)
    trainer.accelerator.state.dynamo_plugin.backend = type("Backend", (), {"value": "counting"})()
    trainer.train()
    runs.assert_same_weights(model, expected)
    assert runs.is_fused(trainer)
    assert 0 < counts[0] == len(graphs)


def cut_to(length):
    return lambda rows: {name: value[:, :length] for name, value in families.Collator("llama")(rows).items()}


def test_a_truncated_report_teaches_what_is_left_of_it(tmp_path):
    expected, model = families.build("llama"), families.build("llama")
    runs.hand_step(expected, collator=cut_to(14))
    with pytest.warns(UserWarning, match=r"\d of 8 sampled reports have no end token"):
        runs.trainer(model, tmp_path, given={"data_collator": cut_to(14)}, **IN_FOURS).train()
    runs.assert_same_weights(model, expected)


@pytest.mark.parametrize("family", ["llama", "t5"])
@pytest.mark.parametrize("head", ["fused", "dense"])
def test_a_batch_without_labels_adds_zero_and_is_counted(family, head, tmp_path):
    def collate(rows):
        batch = families.Collator(family)(rows)
        batch["labels"][torch.tensor([row["seed"] < 2 for row in rows])] = -100
        return batch

    with pytest.warns(UserWarning, match="2 of (the last )?8 (sampled )?rows hold no answer"):
        assert_takes_the_hand_step(
            tmp_path, family, families.ROWS[2:], runs.config(head=head), given={"data_collator": collate}
        )


def test_training_refuses_rows_that_are_all_cut_before_the_report(tmp_path):
    with pytest.raises(DlossError, match=r"None of 8 sampled rows holds an answer.*maximum length"):
        runs.trainer(families.build("llama"), tmp_path, given={"data_collator": cut_to(5)}).train()


@pytest.mark.parametrize("at_step", [0, 1])
def test_nan_logits_stop_training_and_suggest_bf16(at_step, tmp_path):
    class Overflow(hf.TrainerCallback):
        def on_step_begin(self, args, state, control, model, **kwargs):
            if state.global_step == at_step:
                model.model.norm.weight.data[0] = torch.nan

    trainer = runs.trainer(families.build("llama"), tmp_path, given={"callbacks": [Overflow()]}, max_steps=9)
    with pytest.raises(DlossError, match="bf16=True"):
        trainer.train()
    assert trainer.state.global_step <= at_step + 1
