"""A TRL script for SmolVLM, from a CSV of `image` and `findings`. The marked lines are all that differ.

python examples/trl_smolvlm.py reports.csv out --max-steps 20
"""

import argparse
from pathlib import Path

from datasets import Image, load_dataset
from peft import LoraConfig
from transformers import AutoProcessor
from trl import SFTConfig

from dloss_hf import DiagnosticSFTTrainer  # was: from trl import SFTTrainer

parser = argparse.ArgumentParser()
parser.add_argument("table", type=Path)
parser.add_argument("output_dir")
parser.add_argument("--model", default="HuggingFaceTB/SmolVLM-256M-Instruct")
parser.add_argument("--max-steps", type=int, default=-1)
flags = parser.parse_args()


def conversation(row):
    return {
        "image": str(flags.table.parent / row["image"]),
        "prompt": [{"role": "user", "content": "Describe this chest X-ray."}],
        "completion": [{"role": "assistant", "content": row["findings"]}],
    }


rows = load_dataset("csv", data_files=str(flags.table), split="train")
rows = rows.filter(
    lambda row: bool(row["image"] and row["findings"]) and row.get("split", "train") == "train"
)
rows = rows.map(conversation, remove_columns=rows.column_names).cast_column("image", Image(mode="RGB"))

args = SFTConfig(
    flags.output_dir,
    model_init_kwargs={"dtype": "float32"},
    max_steps=flags.max_steps,
    max_length=None,
    per_device_train_batch_size=4,
    learning_rate=2e-4,
    bf16=False,
    logging_steps=1,
    report_to="none",
)
trainer = DiagnosticSFTTrainer(  # was: SFTTrainer
    model=flags.model,
    args=args,
    train_dataset=rows,
    processing_class=AutoProcessor.from_pretrained(flags.model, do_image_splitting=False),
    peft_config=LoraConfig(r=8, target_modules=r".*(text|language)_model.*\.[qv]_proj"),
    concepts="chest-xray",  # new
)
trainer.train()
trainer.save_model()
