"""The totals of one optimiser step, over all its micro-batches and processes."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from dloss_hf.files.errors import DlossError
from dloss_hf.loss.objective import as_divisor
from dloss_hf.loss.target_batch import IGNORE_INDEX, TARGETS_KEY, TargetBatch

WINDOW_KEY = "window"


@dataclass(frozen=True)
class Window:
    """A micro-batch's sums, divided by these totals, are its share of the step's loss."""

    labels: Tensor  # [2]: the summed weights of all labels, and of those after the first column
    examples: Tensor
    measured: Tensor  # the reports with a grounding position
    micro_batches: int = 1
    processes: int = 1
    trainer_divides: bool = False
    without_image: dict[tuple[int, ...], Tensor] = field(default_factory=dict)  # this step's, by prompt

    def label_total(self, shifted: bool) -> Tensor:
        return as_divisor(self.labels[int(shifted)])

    @property
    def example_total(self) -> Tensor:
        return as_divisor(self.examples)

    @property
    def parts(self) -> int:
        return self.micro_batches * self.processes

    @property
    def backward_scale(self) -> int:
        """Undoes the mean that DDP takes over processes, and the Trainer's own over micro-batches."""
        return self.processes * (self.micro_batches if self.trainer_divides else 1)


def _count(batches: Sequence[Mapping[str, Any]], device: torch.device) -> Tensor:
    """[4]: a `Window`'s labels, examples and measured reports, on this process."""
    counts = torch.zeros(4, device=device)
    for batch in batches:
        targets = batch[TARGETS_KEY]
        weights = targets["label_weight"] * (batch["labels"] != IGNORE_INDEX).to(
            targets["label_weight"].device
        )
        parts = (weights, weights[:, 1:], targets["examples"], targets["grounding_column"] > 0)
        counts += torch.stack([part.sum() for part in parts]).to(device)
    return counts


def attach_window(
    batches: Sequence[Any], accelerator: Any, pools_labels: bool, trainer_divides: bool
) -> None:
    """Every process must call this together. `pools_labels` is `average_tokens_across_devices`."""
    if any(TARGETS_KEY not in batch for batch in batches):
        raise missing_targets()
    own = _count(batches, accelerator.device)
    processes = accelerator.num_processes
    summed = accelerator.reduce(own, "sum") if processes > 1 else own
    labels = summed[:2] if pools_labels else own[:2] * processes
    window = Window(labels, summed[2], summed[3], len(batches), processes, trainer_divides)
    for batch in batches:
        batch[TARGETS_KEY] = {**batch[TARGETS_KEY], WINDOW_KEY: window}


def lone_window(labels: Tensor, targets: TargetBatch, num_items: Any) -> Window:
    """For a direct call of `compute_loss`, outside a training or evaluation loop."""
    counts = _count([{"labels": labels, TARGETS_KEY: targets}], labels.device)
    if num_items is not None:
        counts[:2] = torch.as_tensor(num_items).to(counts).reshape(())
    return Window(counts[:2], counts[2], counts[3])


def missing_targets() -> DlossError:
    return DlossError(
        f"A batch has no 'labels' or no {TARGETS_KEY!r}. The collator must return labels, and a data loader "
        "of your own must use trainer.data_collator, which adds the targets."
    )
