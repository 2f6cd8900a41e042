"""An ordinary Trainer script: LoRA on a vision-language model, from a CSV of `image` and `findings`.

python examples/stock_script.py reports.csv out --max-steps 20
"""

import argparse
import csv
from pathlib import Path

from peft import LoraConfig, get_peft_model
from PIL import Image
from transformers import AutoModelForImageTextToText, AutoProcessor, Trainer, TrainingArguments

parser = argparse.ArgumentParser()
parser.add_argument("table", type=Path)
parser.add_argument("output_dir")
parser.add_argument("--model", default="HuggingFaceTB/SmolVLM-256M-Instruct")
parser.add_argument("--max-steps", type=int, default=-1)
flags = parser.parse_args()

with flags.table.open(encoding="utf-8-sig", newline="") as stream:
    rows = [row for row in csv.DictReader(stream) if row["image"] and row["findings"]]
rows = [row for row in rows if row.get("split", "train") == "train"]

processor = AutoProcessor.from_pretrained(flags.model, do_image_splitting=False)
model = AutoModelForImageTextToText.from_pretrained(flags.model, dtype="float32")
model = get_peft_model(model, LoraConfig(r=8, target_modules=r".*(text|language)_model.*\.[qv]_proj"))


def conversation(row):
    question = [{"type": "image"}, {"type": "text", "text": "Describe this chest X-ray."}]
    answer = [{"type": "text", "text": row["findings"]}]
    return [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]


def collate(rows):
    texts = [processor.apply_chat_template(conversation(row)) for row in rows]
    images = [[Image.open(flags.table.parent / row["image"]).convert("RGB")] for row in rows]
    batch = processor(text=texts, images=images, padding=True, return_tensors="pt")
    ignored = (batch["attention_mask"] == 0) | (batch["input_ids"] == processor.image_token_id)
    batch["labels"] = batch["input_ids"].masked_fill(ignored, -100)
    return batch


args = TrainingArguments(
    flags.output_dir,
    max_steps=flags.max_steps,
    per_device_train_batch_size=4,
    learning_rate=2e-4,
    logging_steps=1,
    remove_unused_columns=False,
    report_to="none",
)
trainer = Trainer(
    model=model,
    args=args,
    train_dataset=rows,
    data_collator=collate,
    processing_class=processor,
)
trainer.train()
trainer.save_model()
