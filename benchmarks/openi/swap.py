"""The one-line swap, with its defaults, on stock SmolVLM-256M, against cross-entropy in the same script.

python benchmarks/openi/swap.py DATA --work runs/swap --arm default --seed 0 --split validation

DATA is the folder of study.py. The command resumes where it stopped. WORK holds reports: keep it private.
"""

import argparse
import csv
import json
import random
import time
from collections import Counter
from pathlib import Path
from statistics import fmean

import torch
from guide import VOCABULARY, figures_of, stated
from peft import LoraConfig, PeftModel, get_peft_model
from PIL import Image
from transformers import AutoModelForImageTextToText, AutoProcessor, TrainingArguments, set_seed

from dloss_hf import DiagnosticLossConfig, DiagnosticTrainer
from dloss_hf.files.atomic import atomic_text
from dloss_hf.generation.decoding import Decoding, open_image_cache, write_batch
from dloss_hf.generation.findings import load_calibration
from dloss_hf.generation.guide import Guide
from dloss_hf.models.image_collator import ImageCollator

MODEL, PIXELS, IMAGE_TOKENS, PROMPT = "HuggingFaceTB/SmolVLM-256M-Instruct", 256, 16, "Findings?"
QUESTION = {"role": "user", "content": [{"type": "image"}, {"type": "text", "text": PROMPT}]}
ARMS = {
    "default": {},
    # The stock Trainer's loss and gradients, with the image cache that it lacks.
    "cross-entropy": {"diagnostic_config": DiagnosticLossConfig.cross_entropy_only()},
    "not-fitted": {"fit_projector": False},
    "shuffled": {},  # Each training report gets another one's image.
}
REPORT_TOKENS, ROWS_AT_ONCE = 160, 32


def stock_model():
    return AutoModelForImageTextToText.from_pretrained(MODEL, dtype=torch.float32)


class Collator:
    def __init__(self, data):
        size = {"longest_edge": PIXELS}
        self.data = data
        self.processor = AutoProcessor.from_pretrained(
            MODEL, do_image_splitting=False, size=size, max_image_size=size, image_seq_len=IMAGE_TOKENS
        )
        self.prompt = self.processor.apply_chat_template([QUESTION], add_generation_prompt=True)

    def encode(self, rows, texts):
        images = [[Image.open(self.data / row["image"]).convert("RGB")] for row in rows]
        return self.processor(text=texts, images=images, padding=True, return_tensors="pt")

    def __call__(self, rows):
        batch = self.encode(rows, [f"{self.prompt} {row['findings']}<end_of_utterance>" for row in rows])
        batch["labels"] = batch["input_ids"].masked_fill(batch["attention_mask"] == 0, -100)
        batch["labels"][:, : self.encode(rows[:1], [self.prompt])["input_ids"].shape[1]] = -100
        return batch


def train(flags, collator, rows, folder):
    set_seed(flags.seed)
    if flags.arm == "shuffled":
        rows = [
            row | {"image": other["image"]}
            for row, other in zip(rows, random.sample(rows, len(rows)), strict=True)
        ]
    lora = LoraConfig(
        r=16, lora_alpha=32, target_modules=r".*text_model.*_proj", modules_to_save=["connector"]
    )
    args = TrainingArguments(
        str(folder),
        num_train_epochs=flags.epochs,
        per_device_train_batch_size=4,
        learning_rate=flags.learning_rate,
        lr_scheduler_type="cosine",
        use_cpu=not torch.cuda.is_available(),
        logging_steps=10,
        save_steps=50,
        save_total_limit=2,
        remove_unused_columns=False,
        disable_tqdm=True,
        report_to="none",
        seed=flags.seed,
    )
    trainer = DiagnosticTrainer(
        model=get_peft_model(stock_model(), lora),
        args=args,
        train_dataset=rows,
        data_collator=collator,
        processing_class=collator.processor,
        concepts=VOCABULARY,
        image_cache=flags.work / "images",
        **ARMS[flags.arm],
    )
    trainer.train(resume_from_checkpoint=any(folder.glob("checkpoint-*")))
    trainer.save_model(folder / "adapter")


def write_reports(adapter, processor, rows, flags, target):
    """The reports, and how long they took and how many ran to the token limit."""
    model = PeftModel.from_pretrained(stock_model(), adapter).merge_and_unload()
    model.to("cuda" if torch.cuda.is_available() else "cpu")
    collator = ImageCollator(processor, max_report_tokens=REPORT_TOKENS, max_image_size=0)
    cache = open_image_cache(model, flags.work / "images", 50)
    guide = target and Guide(*load_calibration(str(adapter)), target)
    written, start = [], time.process_time()
    for at in range(0, len(rows), ROWS_AT_ONCE):
        own = [
            {"images": [flags.data / row["image"]], "prompt": PROMPT} for row in rows[at : at + ROWS_AT_ONCE]
        ]
        batch = collator.prompts(own)
        written += write_batch(
            model, collator, batch, Decoding(guide=target), cache, guide, [None] * len(own)
        )
    at_limit = 100 * sum(report.is_cut for report in written) / len(rows)
    reports = [
        {"id": row["uid"], "prediction": report.text, "reference": row["findings"], **report.findings}
        for row, report in zip(rows, written, strict=True)
    ]
    return reports, {"CPU seconds": time.process_time() - start, "at the limit, %": at_limit}


def print_counts(reports):
    written, referenced = (
        Counter(name for row in reports for name in stated(row[side]) if not name.endswith("/normal"))
        for side in ("prediction", "reference")
    )
    print(f"{len({row['prediction'] for row in reports})} distinct reports. Stated, and in the references:")
    for finding, count in written.most_common():
        print(f"  {finding}: {count}, {referenced[finding]}")


def repeats_a_sentence(text):
    sentences = [part.strip() for part in text.split(".") if part.strip()]
    return len(set(sentences)) < len(sentences)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument(
        "--work", type=Path, required=True, help="the folder for the models and their reports"
    )
    parser.add_argument("--arm", choices=ARMS, default="default")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--epochs", type=int, default=1)
    parser.add_argument("--learning-rate", type=float, default=5e-4)
    parser.add_argument("--split", choices=["validation", "test"], default="validation")
    parser.add_argument("--guide", help="such as f1")
    flags = parser.parse_args()
    with (flags.data / "reports.csv").open(encoding="utf-8", newline="") as stream:
        rows = [row for row in csv.DictReader(stream) if row["image"] and row["findings"]]
    folder = flags.work / f"{flags.arm}-{flags.epochs}-epochs-at-{flags.learning_rate:g}-seed-{flags.seed}"
    path, collator = folder / f"{flags.split}-{flags.guide or 'plain'}.json", Collator(flags.data)
    if not (folder / "adapter" / "README.md").exists():
        train(flags, collator, [row for row in rows if row["split"] == "train"], folder)
    if not path.exists():
        scored = [row for row in rows if row["split"] == flags.split]
        written = write_reports(folder / "adapter", collator.processor, scored, flags, flags.guide)
        with atomic_text(path) as stream:
            json.dump(written, stream)
    reports, facts = json.loads(path.read_bytes())
    print_counts(reports)
    facts["repeats a sentence, %"] = 100 * fmean(repeats_a_sentence(row["prediction"]) for row in reports)
    with atomic_text(path.with_suffix(".jsonl")) as stream:  # for `dloss-hf compare` and second_reader.py
        stream.writelines(f"{json.dumps(row)}\n" for row in reports)
    for title, value in (figures_of(reports, flags.data / "labels.csv") | facts).items():
        print(f"{title}: {value:.1f}")


if __name__ == "__main__":
    main()
