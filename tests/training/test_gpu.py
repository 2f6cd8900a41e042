import pytest
import torch
import transformers as hf

from dloss_hf.generation.findings import load_calibration
from dloss_hf.generation.guide import Guide
from dloss_hf.heads.probe import uses_tf32
from tests.training import drawn, families, runs
from tests.training import test_projector_fit as fit

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")
ON_GPU = {"use_cpu": False, **runs.IN_FOURS}


@pytest.fixture(autouse=True)
def one_gpu(monkeypatch):
    monkeypatch.setattr(hf.TrainingArguments, "n_gpu", 1)


@needs_gpu
@pytest.mark.parametrize("head", ["fused", "dense"])
@pytest.mark.parametrize("family", ["llama", "gemma2", "t5"])
def test_float32_takes_the_hand_written_step(family, head, tmp_path):
    expected, model = families.build(family), families.build(family)
    runs.hand_step(expected, family)
    runs.trainer(model, tmp_path, family, loss=runs.config(head=head), **ON_GPU).train()
    runs.assert_same_weights(model.cpu(), expected)


@needs_gpu
@pytest.mark.parametrize("setting", ["bf16", "fp16", "use_liger_kernel"])
def test_mixed_precision_and_liger_log_the_hand_written_loss(setting, tmp_path):
    if setting == "use_liger_kernel":
        pytest.importorskip("liger_kernel")
    model = families.build("qwen2", lora=True)
    expected = runs.hand_terms(model)["loss"].item()
    trainer = runs.trainer(model, tmp_path, **ON_GPU, **{setting: True})
    trainer.train()
    assert trainer.state.log_history[0]["loss"] == pytest.approx(expected, rel=0.01)


@needs_gpu
@pytest.mark.parametrize("tf32", [True, False])
def test_tf32_is_noticed_and_leaves_the_shortcuts_on(tf32, tmp_path, capsys):
    model = families.build("qwen2", lora=True, hidden_size=256, intermediate_size=512)
    runs.trainer(model, tmp_path, use_cpu=False, tf32=tf32).train()
    assert uses_tf32(torch.device("cuda")) == tf32
    runs.arguments(tmp_path, use_cpu=False, tf32=False)  # The setting is the whole process's.
    assert "Padding is computed" not in capsys.readouterr().out


@needs_gpu
def test_qlora_takes_the_same_step_under_both_heads(tmp_path):
    pytest.importorskip("bitsandbytes")
    families.build("llama", hidden_size=64, intermediate_size=64).save_pretrained(tmp_path / "base")
    four_bits = {"quantization_config": hf.BitsAndBytesConfig(load_in_4bit=True), "device_map": {"": 0}}
    results = []
    for head in ("fused", "dense"):
        hf.set_seed(0)
        model = families.with_lora(hf.AutoModelForCausalLM.from_pretrained(tmp_path / "base", **four_bits))
        runs.trainer(model, tmp_path, loss=runs.config(head=head), **ON_GPU).train()
        results.append({name: weight for name, weight in runs.weights(model).items() if "lora_" in name})
    runs.assert_same_weights(*results, gradient_tolerance=1e-4)


@needs_gpu
@pytest.mark.parametrize("precision", [None, "bf16", "fp16"])
@pytest.mark.parametrize("trains", ["LoRA alone", "everything"])
def test_a_projector_is_fitted_resumed_and_guides_reports(trains, precision, tmp_path):
    data, model = fit.noisy_rows(400), fit.WHAT_TRAINS[trains]()
    expected = fit.scores_by_hand(fit.stock_model(), data)
    settings = {"use_cpu": False, "max_steps": 30, "save_strategy": "steps", "save_steps": 15}
    settings |= {precision: True} if precision else {}
    settings["given"] = {"image_cache": tmp_path / "images", "fit_projector": True}
    drawn.trainer(data, tmp_path, model=fit.WHAT_TRAINS[trains](), **settings).train()
    trainer = drawn.trainer(data, tmp_path, model=model, **settings)
    trainer.train(tmp_path / "checkpoint-15")
    assert "eval_dloss_auroc" in trainer.evaluate(fit.clear_rows())
    guide = Guide(*load_calibration(str(tmp_path / "checkpoint-30")), "f1")
    reports = fit.write(model, fit.clear_rows(), guide, "f1")
    chosen = [[f"chest/{name}" in report.findings["chosen"] for name in fit.SHOWN] for report in reports]
    assert fit.states(reports).tolist() == chosen
    model = trainer.accelerator.unwrap_model(model, keep_fp32_wrapper=False).cpu()
    assert (fit.shown_scores(model, data) - expected).abs().mean() < (0.15 if precision else 0.01)


@needs_gpu
@pytest.mark.parametrize("settings", [{}, {"bf16": True, "gradient_checkpointing": True}])
def test_without_a_fit_the_clause_term_starts_once_a_finding_is_read(settings, tmp_path, capsys):
    drawn.trainer(drawn.rows(1600, drawn.FINDINGS), tmp_path, use_cpu=False, **settings).train()
    assert "The clause term was on from step" in capsys.readouterr().out
