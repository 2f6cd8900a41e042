"""Setups that are refused before the first step, and those that need the dense head."""

from typing import Any

import transformers
from packaging.version import Version

from dloss_hf.files.errors import DlossError

OLDEST_TRANSFORMERS = "4.56"


def check_transformers() -> None:
    if Version(transformers.__version__).release < Version(OLDEST_TRANSFORMERS).release:
        raise DlossError(
            f"The trainers need transformers {OLDEST_TRANSFORMERS} or later, and this is "
            f"{transformers.__version__}. Upgrade, or keep your Trainer and use the compute_loss recipe with "
            "DiagnosticDataCollator and diagnostic_loss (docs/setups.md)."
        )


def check_parallelism(trainer: Any) -> None:
    if trainer.args.n_gpu > 1:
        raise DlossError(
            f"This process sees {trainer.args.n_gpu} GPUs, so Trainer would use DataParallel, under which "
            "the loss is not exact. Start with `accelerate launch`, or set CUDA_VISIBLE_DEVICES=0."
        )
    parallelism = getattr(trainer.accelerator, "parallelism_config", None)
    for setting, kind in (("tp_size", "tensor"), ("cp_size", "context"), ("sp_size", "sequence")):
        size = getattr(trainer.accelerator, setting, None) or getattr(parallelism, setting, None) or 1
        if size > 1 or (setting == "tp_size" and trainer.get_tp_size() > 1):
            raise DlossError(
                f"{kind.capitalize()} parallelism spreads one row over processes, and Diagnostic Loss "
                f"needs it whole. Set {setting}=1, and use FSDP2 or DeepSpeed ZeRO to save memory."
            )


def why_setup_is_dense(trainer: Any) -> str:
    """Empty if nothing in the trainer's settings rules out the fused head."""
    state = trainer.accelerator.state
    if trainer.label_smoother is not None:
        return "label smoothing needs every logit"
    if trainer.is_deepspeed_enabled and state.deepspeed_plugin.zero_stage == 3:
        return "ZeRO-3 shards the output layer"
    if trainer.is_fsdp_enabled and getattr(state.fsdp_plugin, "fsdp_version", 1) == 1:
        return "FSDP1 shards the output layer (FSDP2 is supported)"
    return ""
