"""A toy text model under Trainer, with the callback. As a script, it is one of several processes."""

import json
import sys
from pathlib import Path

import torch
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import (
    EarlyStoppingCallback,
    LlamaConfig,
    LlamaForCausalLM,
    PreTrainedTokenizerFast,
    Trainer,
    TrainingArguments,
    set_seed,
)

from dloss_hf import DlossError, ReportScoresCallback
from dloss_hf.cli.main import _leave_process_group

REPORTS = {
    "a": "small pneumothorax .",
    "b": "mild cardiomegaly .",
    "c": "small effusion .",
    "d": "no pneumothorax .",
}
ROWS = [{"id": number, "cue": cue, "text": REPORTS[cue]} for number, cue in enumerate("abcdabcdabc")]
_WORDS = ["<pad>", "<end>", "<unk>", ":", *REPORTS, *sorted(set(" ".join(REPORTS.values()).split()))]
_core = Tokenizer(models.WordLevel({word: number for number, word in enumerate(_WORDS)}, "<unk>"))
_core.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
TOKENIZER = PreTrainedTokenizerFast(
    tokenizer_object=_core, pad_token="<pad>", eos_token="<end>", unk_token="<unk>"
)


def collate(rows):
    ids = torch.tensor(TOKENIZER([f"{row['cue']} : {row['text']} <end>" for row in rows])["input_ids"])
    return {"input_ids": ids, "labels": ids.masked_fill(torch.arange(ids.shape[1]) < 2, -100)}


def generate(model, rows):
    ids = torch.tensor(TOKENIZER([f"{row['cue']} :" for row in rows])["input_ids"])
    written = model.generate(input_ids=ids, attention_mask=torch.ones_like(ids), max_new_tokens=4)
    return TOKENIZER.batch_decode(written[:, 2:], skip_special_tokens=True)


def toy_trainer(folder, kind=Trainer, keywords=None, **settings):
    set_seed(0)
    config = LlamaConfig(
        vocab_size=len(_WORDS),
        hidden_size=32,
        intermediate_size=32,
        num_hidden_layers=1,
        num_attention_heads=2,
        attention_dropout=0.1,
        pad_token_id=0,
        eos_token_id=1,
        bos_token_id=None,
    )
    defaults = {
        "max_steps": 4,
        "eval_strategy": "steps",
        "eval_steps": 2,
        "save_strategy": "no",
        "learning_rate": 1e-2,
        "per_device_eval_batch_size": 4,
        "remove_unused_columns": False,
        "use_cpu": True,
        "disable_tqdm": True,
        "report_to": "none",
    }
    return kind(
        model=LlamaForCausalLM(config),
        args=TrainingArguments(str(folder), **defaults | settings),
        train_dataset=ROWS * 2,
        data_collator=collate,
        processing_class=TOKENIZER,
        **{"eval_dataset": ROWS} | (keywords or {}),
    )


def train_until_no_better(folder, write=generate, **trainer_choice):
    trainer = toy_trainer(
        folder,
        **trainer_choice,
        max_steps=200,
        eval_steps=10,
        save_strategy="steps",
        save_steps=10,
        metric_for_best_model="finding_f1",
        load_best_model_at_end=True,
    )
    trainer.add_callback(EarlyStoppingCallback(early_stopping_patience=2))
    trainer.add_callback(ReportScoresCallback(trainer, ROWS, write, concepts="chest-xray"))
    trainer.train()
    return trainer


def _one_process(folder):
    seen = []

    def write(model, rows):
        seen.append([row["id"] for row in rows])
        # Rows 4 and 9 lie in the two processes' shares, so the scores show that both were gathered.
        texts = zip(rows, generate(model, rows), strict=True)
        return ["" if row["id"] in (4, 9) else text for row, text in texts]

    trainer = train_until_no_better(folder / "run", write)
    seen.clear()
    result = {"steps": trainer.state.global_step, "metrics": trainer.evaluate(), "seen": seen}
    try:
        ReportScoresCallback(trainer, ROWS, write, concepts="chest-xray", metrics="green")
    except DlossError as error:
        result["refusal"] = str(error)
    (folder / f"{trainer.args.process_index}.json").write_text(json.dumps(result))


if __name__ == "__main__":
    sys.modules["radeval"] = None  # not installed
    _one_process(Path(sys.argv[1]))
    _leave_process_group()
