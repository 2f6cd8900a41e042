"""One trainer's steps, in a process of its own. `step.py` runs this, and reads the last line as JSON."""

import argparse
import json
import re
import tempfile
import time
from itertools import pairwise
from pathlib import Path
from typing import Any

import torch
import transformers as hf
from step_cases import Case, build_case

from dloss_hf import DiagnosticLossConfig, DiagnosticTrainer

HAS_GPU = torch.cuda.is_available()


class HeadlessTrainer(hf.Trainer):
    """The floor: the same step with no output layer and no loss."""

    def compute_loss(self, model: Any, inputs: Any, *args: Any, **kwargs: Any) -> torch.Tensor:
        inputs.pop("labels")
        return model.get_base_model().model(**inputs).last_hidden_state.mean()


class Clock(hf.TrainerCallback):
    def __init__(self) -> None:
        self.ticks: list[float] = []

    def on_step_end(self, *args: Any, **kwargs: Any) -> None:
        if HAS_GPU:
            torch.cuda.synchronize()
        self.ticks.append(time.perf_counter())


def build_trainer(variant: str, case: Case, folder: str) -> hf.Trainer:
    settings = {
        "per_device_train_batch_size": case.batch,
        "num_train_epochs": 1,
        "bf16": case.model.dtype == torch.bfloat16,
        "gradient_checkpointing": False,
        "use_liger_kernel": variant == "liger",
        "train_sampling_strategy": "sequential",
        "remove_unused_columns": False,
        "save_strategy": "no",
        "report_to": "none",
        "disable_tqdm": True,
        "use_cpu": not HAS_GPU,
    }
    given = {"data_collator": case.collate, "train_dataset": case.rows, "processing_class": case.processing}
    if variant == "trl":
        import datasets
        import trl

        given["train_dataset"] = datasets.Dataset.from_list(case.rows)
        unprepared = {"skip_prepare_dataset": True}
        args = trl.SFTConfig(folder, max_length=None, dataset_kwargs=unprepared, **settings)
        return trl.SFTTrainer(case.model, args, **given)
    args = hf.TrainingArguments(folder, **settings)
    if variant in ("dloss", "dloss-dense"):
        config = DiagnosticLossConfig(head="dense" if variant == "dloss-dense" else "auto")
        return DiagnosticTrainer(case.model, args, concepts=case.concepts, diagnostic_config=config, **given)
    return (HeadlessTrainer if variant == "floor" else hf.Trainer)(case.model, args, **given)


def reset_peak_memory() -> int:
    """The bytes in use now."""
    if HAS_GPU:
        torch.cuda.reset_peak_memory_stats()
    else:
        Path("/proc/self/clear_refs").write_text("5")
    return peak_memory()


def peak_memory() -> int:
    if HAS_GPU:
        return torch.cuda.max_memory_allocated()
    return 1024 * int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0])


def seconds_building_targets(trainer: Any, case: Case) -> float:
    """For each batch, through a new collator, so that nothing is cached from training."""
    batches = [case.collate(case.rows[at : at + case.batch]) for at in range(0, len(case.rows), case.batch)]
    remaining = iter(batches)
    concepts = type(case.concepts)(case.concepts.organs)
    collator = type(trainer.data_collator)(lambda rows: next(remaining), case.processing, concepts)
    collator([{}] * case.batch)
    start = time.perf_counter()
    for _ in batches[1:]:
        collator([{}] * case.batch)
    return (time.perf_counter() - start) / len(batches[1:])


def main() -> None:
    parser = argparse.ArgumentParser()
    for name, kind in (("case", str), ("variant", str), ("steps", int), ("warmup", int), ("--data", Path)):
        parser.add_argument(name, type=kind)
    flags = parser.parse_args()
    case = build_case(flags.case, flags.steps + flags.warmup, flags.data)
    with tempfile.TemporaryDirectory() as folder:
        trainer = build_trainer(flags.variant, case, folder)
        trainer.add_callback(clock := Clock())
        weights = reset_peak_memory()
        trainer.train()
    result = {
        "seconds": [end - start for start, end in pairwise(clock.ticks[flags.warmup - 1 :])],
        "bytes": peak_memory() - weights,
    }
    if flags.variant == "dloss":
        result["target_seconds"] = seconds_building_targets(trainer, case)
    print(json.dumps(result))


if __name__ == "__main__":
    main()
