import subprocess
import sys

import pytest
import torch
import transformers as hf

from tests.training import families, runs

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


LAUNCHED = """
import sys
import pytest
from tests.training import families, runs

model = families.build("llama", lora=True)
expected = runs.hand_terms(model)["loss"].item()
split = {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 2}
trainer = runs.trainer(model, sys.argv[1], use_cpu=False, bf16=True, optim="adamw_torch", **split)
trainer.train()
assert trainer.state.log_history[0]["loss"] == pytest.approx(expected, rel=0.02)
"""


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="fewer than two GPUs")
@pytest.mark.parametrize("name", ["ddp", "fsdp2", "deepspeed"])
def test_the_shipped_accelerate_configs_log_the_hand_written_loss(name, tmp_path, pytestconfig, monkeypatch):
    if name == "deepspeed":
        pytest.importorskip("deepspeed")
    (script := tmp_path / "script.py").write_text(LAUNCHED)
    monkeypatch.setenv("PYTHONPATH", str(pytestconfig.rootpath))
    config = pytestconfig.rootpath / "examples" / "accelerate" / f"{name}.yaml"
    launch = [sys.executable, "-m", "accelerate.commands.launch", "--config_file", config]
    subprocess.run([*launch, script, tmp_path], check=True)
