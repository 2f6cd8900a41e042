import json
import signal
import subprocess
import sys
from dataclasses import dataclass

import peft
import pytest
import torch

from dloss_hf import ConceptVocabulary, DiagnosticLossConfig, DlossError
from dloss_hf.models.tiny_tokenizer import train_tokenizer
from tests.training import families, runs

SAVING = {"save_strategy": "steps", "save_steps": 2, "per_device_train_batch_size": 3, "max_steps": 4}
SAVING |= {"optim": "adamw_torch", "learning_rate": 0.01, "train_sampling_strategy": "random"}


def adapted(projector="by_hand"):
    model = families.build("llava")
    if projector == "modules_to_save":
        return families.with_lora(model, modules_to_save=["multi_modal_projector"], lora_dropout=0.2)
    if projector == "add_adapter":
        model.add_adapter(peft.LoraConfig(r=2, target_modules=["q_proj"], init_lora_weights=False))
        model.model.multi_modal_projector.requires_grad_(True)
        return model
    lora = families.with_lora(model, lora_dropout=0.2)
    model.model.multi_modal_projector.requires_grad_(True)
    return lora


def saving_trainer(folder, model=None, **settings):
    return runs.trainer(model or adapted(), folder, "llava", **{**SAVING, **settings})


@pytest.mark.parametrize("projector", ["by_hand", "modules_to_save", "add_adapter"])
def test_two_steps_a_resume_and_two_more_equal_four(projector, tmp_path):
    straight = saving_trainer(tmp_path, adapted(projector))
    straight.train()
    resumed = saving_trainer(tmp_path / "resumed", adapted(projector))
    resumed.train(resume_from_checkpoint=tmp_path / "checkpoint-2")
    runs.assert_same_weights(resumed.model, straight.model)
    torch.testing.assert_close(*(run.optimizer.state_dict()["state"] for run in (resumed, straight)))
    assert resumed.state.log_history[:4] == straight.state.log_history[:4]

    batch = families.Collator("llava")(families.ROWS)
    reloaded = peft.PeftModel.from_pretrained(families.build("llava"), tmp_path / "checkpoint-4")
    assert torch.equal(reloaded(**batch).logits, straight.model.eval()(**batch).logits)


@pytest.mark.parametrize("second_stage", ["reloaded", "frozen"])
def test_a_second_stage_keeps_the_projector_of_the_first(second_stage, tmp_path):
    model = adapted()
    saving_trainer(tmp_path, model, max_steps=2).train()
    if second_stage == "reloaded":
        model = peft.PeftModel.from_pretrained(
            families.build("llava"), tmp_path / "checkpoint-2", is_trainable=True
        )
    else:
        model.model.model.multi_modal_projector.requires_grad_(False)
    saving_trainer(tmp_path / "second", model, max_steps=2).train()
    batch = families.Collator("llava")(families.ROWS)
    reloaded = peft.PeftModel.from_pretrained(families.build("llava"), tmp_path / "second" / "checkpoint-2")
    assert torch.equal(reloaded(**batch).logits, model.eval()(**batch).logits)


@pytest.mark.parametrize("unfrozen", ["embed_tokens.weight", "q_proj.base_layer.weight"])
def test_later_stages_keep_a_trained_weight_that_peft_cannot_list(unfrozen, tmp_path):
    model = families.build("qwen2", lora=True)  # Its embedding is tied to its output layer.
    next(weight for name, weight in model.named_parameters() if name.endswith(unfrozen)).requires_grad_()
    batch = families.Collator("llama")(families.ROWS)
    for stage in "123":
        trainer = runs.trainer(model, tmp_path / stage)
        trainer.train()
        trainer.save_model()
        model = peft.PeftModel.from_pretrained(families.build("qwen2"), tmp_path / stage, is_trainable=True)
        assert torch.equal(model(**batch).logits, trainer.model(**batch).logits)


def test_a_config_with_a_field_of_the_users_own_is_saved_and_resumed(tmp_path):
    @dataclass
    class Mine(DiagnosticLossConfig):
        offset: float = -1.0

    saving_trainer(tmp_path, loss=Mine.paper(offset=-2.0), max_steps=2).train()
    assert Mine.from_pretrained(tmp_path / "checkpoint-2") == Mine.paper(offset=-2.0)
    with pytest.warns(UserWarning, match=r"offset was -2\.0, not -1\.0"):
        saving_trainer(tmp_path, loss=Mine.paper()).train(True)
    with pytest.raises(DlossError, match="nearest valid name is 'offset'"):
        Mine().ofset = 1


def with_another_projector():
    model = families.build("llava")
    model.model.multi_modal_projector = torch.nn.Linear(16, 16)
    return model


@pytest.mark.parametrize("family", ["llava", "idefics3", "gemma3", "qwen2_5_vl", "t5", "mixtral"])
def test_a_fully_tuned_model_resumes_whatever_names_it_was_saved_under(family, tmp_path):
    straight, resumed = (runs.trainer(families.build(family), tmp_path, family, **SAVING) for _ in range(2))
    straight.train()
    resumed.train(tmp_path / "checkpoint-2")
    runs.assert_same_weights(resumed.model, straight.model)


@pytest.mark.parametrize("build", [adapted, with_another_projector], ids=["lora", "full"])
def test_the_best_checkpoint_comes_back_whole(build, tmp_path):
    settings = {"load_best_model_at_end": True, "eval_strategy": "steps", "eval_steps": 2}
    settings |= {"metric_for_best_model": "loss", "greater_is_better": True}
    trainer = saving_trainer(tmp_path, build(), given={"eval_dataset": families.ROWS}, **settings)
    trainer.train()
    short = saving_trainer(tmp_path / "short", build(), max_steps=2)
    short.train()
    runs.assert_same_weights(trainer.model, short.model)


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    folder = tmp_path_factory.mktemp("run")
    saving_trainer(folder, max_steps=2).train()
    return folder / "checkpoint-2"


def test_a_checkpoint_holds_the_versioned_config_and_vocabulary(checkpoint):
    assert DiagnosticLossConfig.from_pretrained(checkpoint) == runs.config()
    assert ConceptVocabulary.from_pretrained(checkpoint) == ConceptVocabulary.from_pretrained("chest-xray")
    versions = {
        path.stem: json.loads(path.read_text())["format_version"] for path in checkpoint.glob("dloss_*.json")
    }
    assert versions == {
        "dloss_calibration": 2,
        "dloss_config": 1,
        "dloss_fingerprints": 1,
        "dloss_reading": 2,
    }


def test_other_loss_settings_are_reported(checkpoint, tmp_path):
    trainer = saving_trainer(tmp_path, loss=runs.config(tau=2), max_steps=3)
    with pytest.warns(UserWarning, match=r"tau was 8\.0, not 2\.0\. Yours apply"):
        trainer.train(checkpoint)
    assert trainer.diagnostic_config.tau == 2


def test_the_checkpoints_settings_stay_where_none_are_given(checkpoint, tmp_path):
    trainer = saving_trainer(tmp_path, given={"diagnostic_config": None}, max_steps=3)
    with pytest.warns(UserWarning, match="its own are kept"):
        trainer.train(checkpoint)
    assert trainer.diagnostic_config == trainer.data_collator.config == runs.config()


def test_another_vocabulary_is_reported(checkpoint, tmp_path):
    with pytest.warns(UserWarning, match="another vocabulary"):
        saving_trainer(tmp_path, given={"concepts": "chest-ct"}, max_steps=3).train(checkpoint)


def test_another_tokenizer_is_refused(checkpoint, tmp_path):
    other = train_tokenizer(families.REPORTS[:3])
    with pytest.raises(DlossError, match="another tokenizer"):
        saving_trainer(tmp_path, given={"processing_class": other}).train(checkpoint)


KILLED_WHILE_SAVING = """
import os, signal, sys
from tests.training.test_checkpoints import saving_trainer

trainer = saving_trainer(sys.argv[1])
save = trainer._save_optimizer_and_scheduler

def die_at_step_four(folder):
    if trainer.state.global_step == 4:
        os.kill(os.getpid(), signal.SIGKILL)
    save(folder)

trainer._save_optimizer_and_scheduler = die_at_step_four
trainer.train()
"""


def test_a_run_killed_while_saving_resumes_from_the_last_whole_checkpoint(tmp_path, pytestconfig, capsys):
    killed = subprocess.run([sys.executable, "-c", KILLED_WHILE_SAVING, tmp_path], cwd=pytestconfig.rootpath)
    assert killed.returncode == -signal.SIGKILL
    with pytest.raises(DlossError, match="not a whole checkpoint"):
        saving_trainer(tmp_path).train(tmp_path / "checkpoint-4")

    half = saving_trainer(tmp_path / "half", max_steps=2)
    half.train()
    batch = families.Collator("llava")(families.ROWS)
    reloaded = peft.PeftModel.from_pretrained(families.build("llava"), tmp_path / "checkpoint-2")
    torch.testing.assert_close(reloaded(**batch).logits, half.model.eval()(**batch).logits)

    straight = saving_trainer(tmp_path / "straight")
    straight.train()
    resumed = saving_trainer(tmp_path)
    resumed.train(resume_from_checkpoint=True)
    assert "checkpoint-4 is skipped" in capsys.readouterr().out
    runs.assert_same_weights(resumed.model, straight.model)
