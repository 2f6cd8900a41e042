import datasets
import numpy as np
import peft
import pytest
import torch
import transformers as hf
import trl
from PIL import Image

from dloss_hf import DiagnosticDataCollator, DiagnosticSFTTrainer, DlossError
from dloss_hf.models.tiny import save_tiny_model
from dloss_hf.models.tiny_tokenizer import train_tokenizer
from tests.loss import twin
from tests.training import families, runs
from tests.training.runs import IN_FOURS

TEMPLATE = (
    "{% for m in messages %}<{{ m.role }}> {{ m.content }}<end>{% endfor %}"
    "{% if add_generation_prompt %}<assistant>{% endif %}"
)


def turn(role, content):
    return [{"role": role, "content": content}]


def conversations(layout):
    rows = [
        {"prompt": turn("user", families.PROMPT), "completion": turn("assistant", r)}
        for r in families.REPORTS
    ]
    return rows if layout == "completion" else [{"messages": r["prompt"] + r["completion"]} for r in rows]


def sft(model, folder, rows, kind=DiagnosticSFTTrainer, given=None, **settings):
    tokenizer = train_tokenizer([families.PROMPT, *families.REPORTS])
    tokenizer.chat_template = TEMPLATE
    args = trl.SFTConfig(str(folder), **{**runs.PLAIN_SGD, "bf16": False, **settings})
    ours = (
        {"concepts": "chest-xray", "diagnostic_config": runs.config()} if kind is DiagnosticSFTTrainer else {}
    )
    given = {"processing_class": tokenizer, **ours, **(given or {})}
    return kind(model, args, train_dataset=datasets.Dataset.from_list(rows), **given)


@pytest.mark.parametrize(
    "settings",
    [IN_FOURS, {**IN_FOURS, "padding_free": True, "max_length": None}, {"packing": True, "max_length": 64}],
    ids=["padded", "padding_free", "packed"],
)
@pytest.mark.parametrize("head", ["fused", "dense"])
def test_prompt_and_completion_rows_take_the_hand_written_step(settings, head, tmp_path):
    expected, model = families.build("llama"), families.build("llama")
    runs.hand_step(expected)
    given = {"diagnostic_config": runs.config(head=head)}
    trainer = sft(model, tmp_path, conversations("completion"), given=given, **settings)
    trainer.train()
    assert trainer.state.log_history[0]["dloss_coverage"] == 6 / 8
    runs.assert_same_weights(model, expected)


def test_a_prompt_left_in_the_labels_counts_in_cross_entropy_alone(tmp_path):
    expected, model = families.build("llama"), families.build("llama")
    terms = runs.hand_terms(expected)
    batch = families.Collator("llama")(families.ROWS)
    report_labels = (batch["labels"] != -100).sum()
    batch["labels"] = batch["input_ids"].masked_fill(batch["attention_mask"] == 0, -100)
    # The clause term shares cross-entropy's divisor, so its weight against a report's token is unchanged.
    terms["clause"] *= report_labels / (batch["labels"][:, 1:] != -100).sum()
    del terms["loss"]
    runs.descend(expected, expected(**batch).loss + twin.added_loss(terms, runs.config()))
    sft(model, tmp_path, conversations("messages"), **IN_FOURS).train()
    runs.assert_same_weights(model, expected)


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("llama", IN_FOURS),
        ("llama", {"loss_type": "dft"}),
        ("gemma2", {}),
        ("mixtral", {"router_aux_loss_coef": 0.3} if hasattr(trl.SFTConfig, "router_aux_loss_coef") else {}),
    ],
)
def test_without_lambdas_it_is_trls_own_step_and_log(family, settings, tmp_path):
    given = {"diagnostic_config": runs.DiagnosticLossConfig.cross_entropy_only()}
    stock = sft(families.build(family), tmp_path, conversations("messages"), trl.SFTTrainer, **settings)
    ours = sft(families.build(family), tmp_path, conversations("messages"), given=given, **settings)
    stock.train()
    ours.train()
    runs.assert_same_weights(ours.model, stock.model)
    theirs = stock.state.log_history[0]
    assert {name: ours.state.log_history[0][name] for name in theirs} == pytest.approx(theirs, rel=1e-2)


@pytest.mark.parametrize("layout", ["messages", "completion"])
def test_rows_with_images(layout, tmp_path):
    save_tiny_model(tmp_path / "base", [families.PROMPT, *families.REPORTS], image_size=12, seed=0)
    processor = hf.AutoProcessor.from_pretrained(tmp_path / "base")
    expected, model = (hf.AutoModelForImageTextToText.from_pretrained(tmp_path / "base") for _ in range(2))
    pixels = np.random.default_rng(0).integers(256, size=(8, 12, 12, 3), dtype=np.uint8)
    rows = [
        {**row, "images": [Image.fromarray(p)]} for row, p in zip(conversations(layout), pixels, strict=True)
    ]
    trainer = sft(model, tmp_path, rows, given={"processing_class": processor}, max_length=None, **IN_FOURS)

    collate = DiagnosticDataCollator(trainer.data_collator.collator, processor, "chest-xray", runs.config())
    terms = runs.terms_of_batches(expected, [collate([row]) for row in trainer.train_dataset])
    runs.descend(expected, terms["loss"])
    trainer.train()
    runs.assert_same_weights(model, expected)
    assert trainer.state.log_history[0]["dloss_coverage"] == 6 / 8
    assert trainer.state.log_history[0]["dloss_grounding"] > 0


def test_lora_through_peft_config_gets_a_fitted_projector(tmp_path):
    reports = ["The lungs are clear.", "Cardiomegaly."]
    save_tiny_model(tmp_path / "base", [families.PROMPT, *reports], image_size=12, seed=0)
    pixels = np.random.default_rng(0).integers(128, size=(120, 12, 12, 3), dtype=np.uint8)
    pixels[1::2, :, :, 0] += 127
    asked = {"prompt": turn("user", families.PROMPT)}
    rows = [
        asked | {"completion": turn("assistant", reports[n % 2]), "images": [Image.fromarray(own)]}
        for n, own in enumerate(pixels)
    ]
    given = {
        "processing_class": hf.AutoProcessor.from_pretrained(tmp_path / "base"),
        "peft_config": peft.LoraConfig(r=2, target_modules=r".*(text|language)_model.*_proj"),
        "diagnostic_config": None,
    }
    model = hf.AutoModelForImageTextToText.from_pretrained(tmp_path / "base")
    trainer = sft(model, tmp_path, rows, given=given, max_length=None)
    trainer.train()
    trainer.save_model()
    assert trainer.state.log_history[0]["dloss_relay"] > 0
    assert "written into the projector" in (tmp_path / "README.md").read_text()
    assert peft.PeftConfig.from_pretrained(tmp_path).modules_to_save


def test_lora_through_peft_config_evaluates_and_keeps_the_columns(tmp_path):
    rows = [{**row, "supported": ["edema"]} for row in conversations("completion")]
    given = {"peft_config": peft.LoraConfig(r=2), "eval_dataset": datasets.Dataset.from_list(rows)}
    trainer = sft(families.build("llama"), tmp_path, rows, given=given)
    trainer.train()
    metrics = trainer.evaluate()
    assert trainer.state.log_history[0]["dloss_coverage"] == metrics["eval_dloss_coverage"] == 1
    assert torch.tensor(metrics["eval_mean_token_accuracy"]).isfinite()
    assert runs.is_fused(trainer)


@pytest.mark.parametrize(
    ("columns", "settings", "message"),
    [({"supported": ["edema"]}, {}, "Packing drops"), ({}, {"packing_strategy": "wrapped"}, "cuts reports")],
)
def test_packing_that_would_lose_something_is_refused(columns, settings, message, tmp_path):
    rows = [{**row, **columns} for row in conversations("completion")]
    with pytest.raises(DlossError, match=message):
        sft(families.build("llama"), tmp_path, rows, packing=True, **settings)


def test_a_model_that_returns_no_logits_names_the_setting_to_change(tmp_path):
    class WithoutLogits(hf.LlamaForCausalLM):
        def forward(self, input_ids, labels, **kwargs):
            return {"loss": self.model(input_ids).last_hidden_state.mean(), "logits": None}

    model = families.build("llama")
    model.__class__ = WithoutLogits
    with pytest.raises(DlossError, match="fused_linear_cross_entropy"):
        sft(model, tmp_path, conversations("messages")).train()


@pytest.mark.skipif(not hasattr(trl.SFTTrainer, "_send_telemetry"), reason="this TRL sends none")
def test_no_telemetry_is_sent(tmp_path, monkeypatch):
    sent = []
    monkeypatch.delenv("CI", raising=False)
    monkeypatch.setattr("trl.trainer.base_trainer.send_telemetry", lambda *args, **kwargs: sent.append(args))
    sft(families.build("llama"), tmp_path, conversations("messages"))
    assert not sent
    sft(families.build("llama"), tmp_path, conversations("messages"), trl.SFTTrainer)
    assert sent
