"""What a resumed run has to share with the run that it continues, and what it cannot change."""

import json
import os
import warnings
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from transformers import TrainingArguments

from dloss_hf.files.errors import DlossError, require
from dloss_hf.loss.config import DiagnosticLossConfig
from dloss_hf.workflows.saved_run import RUN_FILE, SavedRun
from dloss_hf.workflows.train.config import RunConfig
from dloss_hf.workflows.train.output_folder import StartingPoint
from dloss_hf.workflows.training_data import TrainingData

# With another value the stored weights, optimizer or count of steps would mean something else.
_FIXED = (
    *("lora_r", "lora_alpha", "lora_targets", "projector_modules", "projector", "resampler_tokens"),
    *("standardize_features", "small_width", "small_layers", "small_vocab_size", "undescribed_organs"),
    *("validation_fraction", "early_stopping_patience", "optim", "seed", "data_seed", "rows in each update"),
    *("load_in_4bit", "image_size"),
)
_FIXED_IN_RUN_FILE = ("prompt", "organs", "tile_images", "max_image_size", "features")
# The optimizer's state holds the first five, and a resumed run has had its reading warm-up.
_KEPT = ("learning_rate", "weight_decay", "adam_beta1", "adam_beta2", "adam_epsilon", "reading_warmup_steps")
# These apply from the resume on. They are recorded so that a finished run can say that it keeps its own.
_APPLIED = ("lr_scheduler_type", "warmup_steps", "lora_dropout", "feature_dropout", "max_report_tokens")
_WAYS_ON = "Resume with the same, or start anew in another --output-dir or with --overwrite."


def settings_to_record(config: RunConfig, arguments: TrainingArguments, data: TrainingData) -> dict[str, Any]:
    groups = (arguments, config.model, config.features, config.data, config.validation)
    values = {name: value for group in groups for name, value in vars(group).items()}
    values["rows in each update"] = (
        arguments.per_device_train_batch_size * arguments.gradient_accumulation_steps * arguments.world_size
    )
    own = {name: values[name] for name in (*_FIXED, *_KEPT, *_APPLIED)}
    return own | config.loss.to_dict() | {"concepts": data.vocabulary.fingerprint(), "rows": data.digest}


def base_sample(model: Any) -> list[float]:
    """A few of the pretrained weights, by which the model is known again wherever it has moved."""
    named = model.named_parameters()
    weights = [weight for name, weight in named if "lora_" not in name and not name.startswith("projector.")]
    return [
        value for weight in weights[:: len(weights) // 256 + 1] for value in weight.flatten()[:1].tolist()
    ]


def check_resume(run: SavedRun, start: StartingPoint, config: RunConfig) -> SavedRun:
    """Refuses what does not fit the earlier weights. What cannot be applied is named, and not recorded."""
    folder = start.earlier
    if folder is None or not (folder / RUN_FILE).is_file():
        return run
    earlier = SavedRun.load(folder / RUN_FILE)
    then = vars(earlier) | (earlier.settings or _first_release_settings(folder, config))
    now = vars(run) | run.settings
    if earlier.features and run.features and not earlier.features["weights"]:
        now["features"] = run.features | {"weights": None}  # The first release took no digest of a function.
    changes = {
        name: f"{name} {then[name]!r}, not {now[name]!r}"
        for name in (*_FIXED_IN_RUN_FILE, *run.settings)
        if name in then and then[name] != now[name]
    }
    for name in (name for name in (*_FIXED, *_FIXED_IN_RUN_FILE) if name in changes):
        raise DlossError(f"{folder} was trained with {changes[name]}. {_WAYS_ON}")
    require(
        "rows" not in changes, f"{folder} was trained on other rows, labels or splits (--data). {_WAYS_ON}"
    )
    # The tolerance lets the same weights be held in half precision.
    is_same_base = len(earlier.base_sample) == len(run.base_sample) and np.allclose(
        earlier.base_sample, run.base_sample, rtol=2**-7, atol=1e-6
    )
    require(is_same_base or not earlier.settings, f"{folder} was trained on another base model. {_WAYS_ON}")
    if unapplied := [name for name in changes if name in _KEPT or not start.has_steps_left]:
        listed = "; ".join(changes[name] for name in unapplied)
        require(
            start.has_steps_left or (start.is_finished and not config.settings.get("push_to_hub")),
            f"{folder} has taken all its steps, with {listed}. {_WAYS_ON}",
        )
        warnings.warn(f"{folder} keeps {listed}. The new values are not applied.", stacklevel=2)
    return replace(run, settings=run.settings | {name: then[name] for name in unapplied})


def _first_release_settings(folder: Path, config: RunConfig) -> dict[str, Any]:
    """That release recorded no settings of its own, so they are read from the libraries' files."""
    is_adapter = (folder / "adapter_config.json").is_file()
    saved = json.loads((folder / ("adapter_config.json" if is_adapter else "config.json")).read_bytes())
    base, now = saved.get("base_model_name_or_path") or saved.get("base_decoder"), config.base_model
    has_moved = base and os.path.isabs(base) and not os.path.exists(base)
    require(
        not base or has_moved or base == now,
        f"{folder} was trained on another base model, {base}. {_WAYS_ON}",
    )
    settings = DiagnosticLossConfig.from_pretrained(folder).to_dict()
    if lora := saved if is_adapter else saved.get("lora"):
        settings |= {"lora_r": lora["r"], "lora_alpha": lora["lora_alpha"]}
    if (folder / "scheduler.pt").is_file():
        rates = torch.load(folder / "scheduler.pt", weights_only=True).get("base_lrs")
        settings |= {"learning_rate": rates[0]} if rates else {}
    return settings | {name: saved[name] for name in ("projector", "resampler_tokens") if name in saved}
