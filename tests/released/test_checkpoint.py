"""The folders beside this file were written by releases. Add one for a new format, and never edit them."""

from pathlib import Path

import pytest
from safetensors.torch import load_file
from transformers import PreTrainedTokenizerFast

from dloss_hf import ConceptVocabulary
from tests.training import families, runs

CHECKPOINT = Path(__file__).with_name("checkpoint-v1")


@pytest.mark.filterwarnings("error:.*another vocabulary", "ignore:.*its own are kept")
def test_a_first_version_checkpoint_resumes_whole(tmp_path):
    tokenizer = PreTrainedTokenizerFast(
        tokenizer_file=str(CHECKPOINT / "tokenizer.json"), pad_token="<pad>", eos_token="<end>"
    )
    given = {"concepts": CHECKPOINT, "diagnostic_config": None, "processing_class": tokenizer}
    trainer = runs.trainer(
        families.build("llama", lora=True), tmp_path, given=given, max_steps=2, learning_rate=0
    )
    trainer.train(CHECKPOINT)

    assert trainer.state.global_step == 2
    assert (trainer.diagnostic_config.tau, trainer.diagnostic_config.lambda_pos) == (4, 0.7)
    assert trainer.state.log_history[-2]["dloss_reading"] == 0.5
    organs = {"pleura": {"effusion": ["effusion"], "pneumothorax": ["pneumothorax"]}}
    assert trainer.concepts == ConceptVocabulary(organs, name="pleura")
    weights = {
        name.replace(".default", ""): w for name, w in runs.weights(trainer.model).items() if "lora_" in name
    }
    runs.assert_same_weights(weights, load_file(CHECKPOINT / "adapter_model.safetensors"))
