"""A plain script for stock SmolVLM-256M, in which only the trainer differs between arms. swap.py runs it."""

import csv
import gc
import random
from dataclasses import dataclass, fields

import torch
from peft import LoraConfig, PeftModel, get_peft_model
from PIL import Image
from transformers import AutoModelForImageTextToText, AutoProcessor, Trainer, TrainingArguments, set_seed

from dloss_hf import ConceptVocabulary, DiagnosticLossConfig, DiagnosticTrainer, DiagnosticTrainerMixin
from dloss_hf.files.tables import write_jsonl
from dloss_hf.generation.decoding import Decoding, open_image_cache, write_batch
from dloss_hf.generation.findings import load_calibration
from dloss_hf.generation.guide import Guide
from dloss_hf.models.image_collator import ImageCollator
from dloss_hf.training.checkpoints import last_whole_checkpoint

MODEL, PROMPT, REPORT_TOKENS = "HuggingFaceTB/SmolVLM-256M-Instruct", "Findings?", 160
QUESTION = {"role": "user", "content": [{"type": "image"}, {"type": "text", "text": PROMPT}]}
VOCABULARY = ConceptVocabulary.from_pretrained("chest-xray")
HAS_GPU = torch.cuda.is_available()
HAS_BF16 = HAS_GPU or torch.cpu.get_capabilities().get("avx512_bf16", False)
DECODER = r".*text_model.*_proj"
ADAPTERS = {
    "lora-and-projector": {"target_modules": DECODER, "modules_to_save": ["connector"]},
    "lora": {"target_modules": DECODER},
    "all-linear": {"target_modules": "all-linear"},
    "everything": None,
}
NEXT_TO_NOTHING = 1e-12  # At 0 the projector would not be fitted.
SWAPS = {
    "default": {},
    "shuffled": {},  # Each training report gets another one's image.
    "not-fitted": {"fit_projector": False},
    "no-clause": {"diagnostic_config": DiagnosticLossConfig(lambda_clause=NEXT_TO_NOTHING)},
    "no-grounding": {"diagnostic_config": DiagnosticLossConfig(lambda_grounding=NEXT_TO_NOTHING)},
}


@dataclass(frozen=True)
class Run:
    arm: str  # "cross-entropy", "weighted-words", or one of SWAPS
    seed: int = 0
    rate: float = 2e-3
    epochs: int = 1
    trains: str = "lora-and-projector"
    pixels: int = 256
    word_weight: int = 1

    @classmethod
    def named(cls, name):
        arm, *changes = name.split(",")
        if arm not in (*SWAPS, "cross-entropy", "weighted-words"):
            raise ValueError(arm)
        kinds = {one.name: one.type for one in fields(cls)}
        return cls(arm, **{key: kinds[key](value) for key, value in (one.split("=") for one in changes)})

    @property
    def name(self):
        changed = (one.name for one in fields(self)[1:] if getattr(self, one.name) != one.default)
        return ",".join([self.arm, *(f"{name}={getattr(self, name)}" for name in changed)])

    def reports(self, work, split, guide=None):
        return work / self.name / f"{split}-{guide or 'plain'}.jsonl"

    def finish(self, data, work, split, guides=(None,), cache=None):
        """Trains, as far as that has not been done, and writes the reports. `cache` is a folder."""
        with (data / "reports.csv").open(encoding="utf-8", newline="") as stream:
            rows = [row for row in csv.DictReader(stream) if row["image"] and row["findings"]]
        collator, saved = Collator(data, self), work / self.name / "model"
        if not saved.exists():
            train(self, collator, [row for row in rows if row["split"] == "train"], saved, cache)
            release_memory()
        model, scored = load(self, saved), [row for row in rows if row["split"] == split]
        for guide in guides:
            if not (path := self.reports(work, split, guide)).exists():
                write_jsonl(path, write(model, saved, collator, scored, guide, cache))


class Collator:
    def __init__(self, data, run):
        size, tokens = {"longest_edge": run.pixels}, (run.pixels // 64) ** 2
        self.data, self.word_weight = data, run.word_weight
        self.processor = AutoProcessor.from_pretrained(
            MODEL, do_image_splitting=False, size=size, max_image_size=size, image_seq_len=tokens
        )
        self.prompt = self.processor.apply_chat_template([QUESTION], add_generation_prompt=True)
        self.start = len(self.processor(text=self.prompt, images=[Image.new("RGB", (64, 64))]).input_ids[0])

    def __call__(self, rows):
        images = [[Image.open(self.data / row["image"]).convert("RGB")] for row in rows]
        texts = [f"{self.prompt} {row['findings']}<end_of_utterance>" for row in rows]
        batch = self.processor(text=texts, images=images, padding=True, return_tensors="pt")
        batch["labels"] = batch["input_ids"].masked_fill(batch["attention_mask"] == 0, -100)
        batch["labels"][:, : self.start] = -100
        if self.word_weight != 1:
            batch["weights"] = (batch["labels"] != -100).float()
            for weights, row in zip(batch["weights"], rows, strict=True):
                weights[self.finding_words(f" {row['findings']}")] = self.word_weight
        return batch

    def finding_words(self, text):
        """The positions of the tokens that name a finding, whether the report affirms or denies it."""
        spans = [(one.start, one.end) for one in VOCABULARY.tag(text) if one.concept != "normal"]
        encoded = self.processor.tokenizer(text, add_special_tokens=False, return_offsets_mapping=True)
        return [
            position
            for position, (first, last) in enumerate(encoded["offset_mapping"], self.start)
            if any(first < end and start < last for start, end in spans)
        ]


class WeightedWordsTrainer(Trainer):
    """Cross-entropy with finding words weighted up, after Weers, Rueckert and Menten (arXiv 2604.21082)."""

    def compute_loss(self, model, inputs, **_):
        labels, weights = (inputs[name][:, 1:].flatten() for name in ("labels", "weights"))
        given = {name: value for name, value in inputs.items() if name not in ("labels", "weights")}
        logits = model(**given).logits[:, :-1].flatten(0, 1)
        return torch.nn.functional.cross_entropy(logits, labels, reduction="none") @ weights / weights.sum()


def stock_model(run, source=MODEL):
    dtype = torch.bfloat16 if HAS_BF16 and ADAPTERS[run.trains] else torch.float32
    attention = {"text_config": "sdpa" if HAS_GPU else "eager", "vision_config": "sdpa"}  # the faster ones
    return AutoModelForImageTextToText.from_pretrained(source, dtype=dtype, attn_implementation=attention)


def train(run, collator, rows, saved, cache):
    set_seed(run.seed)
    if run.arm == "shuffled":
        others = random.sample(rows, len(rows))
        rows = [row | {"image": other["image"]} for row, other in zip(rows, others, strict=True)]
    model = stock_model(run)
    if adapter := ADAPTERS[run.trains]:
        model = get_peft_model(model, LoraConfig(r=16, lora_alpha=32, **adapter))
    args = TrainingArguments(
        str(saved.parent),
        num_train_epochs=run.epochs,
        per_device_train_batch_size=4,
        learning_rate=run.rate,
        lr_scheduler_type="cosine",
        use_cpu=not HAS_GPU,
        bf16=HAS_BF16,
        logging_steps=50,
        save_steps=50,
        save_total_limit=1,
        remove_unused_columns=False,
        disable_tqdm=True,
        report_to="none",
        seed=run.seed,
    )
    given = {"train_dataset": rows, "data_collator": collator, "processing_class": collator.processor}
    ours = {"concepts": VOCABULARY, "image_cache": cache}
    baseline = WeightedWordsTrainer if run.arm == "weighted-words" else Trainer
    if run.arm in SWAPS:
        ours |= {"fit_projector": True} if run.trains == "everything" else {}
        trainer = DiagnosticTrainer(model, args, **given, **ours | SWAPS[run.arm])
    elif cache:  # With every lambda at 0, the mixin adds the cache and leaves the loss as it is.
        cached = type("Cached", (DiagnosticTrainerMixin, baseline), {})
        trainer = cached(
            model, args, **given, **ours, diagnostic_config=DiagnosticLossConfig.cross_entropy_only()
        )
    else:
        trainer = baseline(model, args, **given)
    checkpoint = last_whole_checkpoint(saved.parent, needs_optimizer=True)
    trainer.train(resume_from_checkpoint=checkpoint and str(checkpoint))
    trainer.save_model(str(saved.with_name("unfinished")))
    saved.with_name("unfinished").rename(saved)


def release_memory():
    """For the other jobs on this GPU."""
    gc.collect()
    torch.cuda.empty_cache()


def load(run, saved):
    """With Transformers and PEFT alone."""
    if ADAPTERS[run.trains]:
        model = PeftModel.from_pretrained(stock_model(run), saved).merge_and_unload()
    else:
        model = stock_model(run, saved)
    # On a slice of the prompt's states, a CPU would copy the output layer once for each row.
    model.lm_head.register_forward_pre_hook(lambda _, args: args[0].contiguous())
    return model.to("cuda" if HAS_GPU else "cpu")


def write(model, saved, collator, rows, target, cache):
    cache = cache and open_image_cache(model, cache, limit_gb=50)
    prompts = ImageCollator(collator.processor, max_report_tokens=REPORT_TOKENS, max_image_size=0)
    guide, at_once = target and Guide(*load_calibration(str(saved)), target), 165 if HAS_GPU else 32
    for own in (rows[at : at + at_once] for at in range(0, len(rows), at_once)):
        batch = prompts.prompts([{"images": [collator.data / row["image"]], "prompt": PROMPT} for row in own])
        written = write_batch(model, prompts, batch, Decoding(guide=target), cache, guide, [None] * len(own))
        release_memory()
        for row, report in zip(own, written, strict=True):
            texts = {"id": row["uid"], "prediction": report.text, "reference": row["findings"]}
            yield texts | report.findings | {"is_cut": report.is_cut}
