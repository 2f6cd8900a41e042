"""TRL's `SFTTrainer`: its losses and logged keys from our head. For any other trainer this part is idle."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from dloss_hf.files.errors import DlossError
from dloss_hf.heads.model_head import Forward
from dloss_hf.loss.objective import cross_entropy_sum
from dloss_hf.loss.target_batch import TargetBatch
from dloss_hf.targets.row_columns import ROW_COLUMNS
from dloss_hf.training.loss_part import LossPart
from dloss_hf.training.window import Window


class TrlPart(LossPart):
    _total_train_tokens: int

    @property
    def _wants_statistics(self) -> bool:  # type: ignore[override]
        is_sft = any(kind.__module__ == "trl.trainer.sft_trainer" for kind in type(self).__mro__)
        return is_sft and not self._has_own_loss()

    def _send_telemetry(self, *args: Any, **kwargs: Any) -> None:
        """TRL reports each trainer that is built. Machines with patient data report nothing."""

    def _prepare_dataset(
        self, dataset: Any, processing_class: Any, args: Any, packing: bool, *rest: Any
    ) -> Any:
        if packing and args.packing_strategy != "bfd":
            raise DlossError(
                f"packing_strategy={args.packing_strategy!r} cuts reports in two, which can part a finding "
                "from its negation. Use packing_strategy='bfd'."
            )
        if packing and (
            lost := [name for name in ROW_COLUMNS if name != "abnormal" and name in next(iter(dataset))]
        ):
            raise DlossError(
                f"Packing drops the columns {', '.join(lost)}. Set packing=False (padding_free=True keeps "
                "them), or remove them and let the reports be tagged."
            )
        return super()._prepare_dataset(dataset, processing_class, args, packing, *rest)

    def _model_inputs(self, inputs: dict[str, Any]) -> dict[str, Any]:
        if not self._wants_statistics:
            return inputs
        return {
            **inputs,
            "use_cache": False,
            **({"output_router_logits": True} if self.aux_loss_enabled else {}),
        }

    def _cross_entropy_sum(self, forward: Forward, targets: TargetBatch) -> Tensor:
        if not (self._wants_statistics and self.args.loss_type == "dft"):
            return super()._cross_entropy_sum(forward, targets)
        logp = forward.scores.label_logp
        scores = replace(forward.scores, label_logp=logp * logp.detach().exp())
        return cross_entropy_sum(scores, forward.scored, targets["label_weight"])

    def _extra_loss(self, forward: Forward) -> Tensor:
        router_loss = getattr(forward.outputs, "aux_loss", None)
        if not self._wants_statistics or not isinstance(router_loss, Tensor):
            return forward.extra_loss
        # The model has added its router's loss at its own weight, which SFTConfig may override.
        own_weight = getattr(self.model.config.get_text_config(), "router_aux_loss_coef", 0.0)
        return forward.extra_loss + (self.router_aux_loss_coef - own_weight) * router_loss

    def _more_shares(self, forward: Forward, window: Window) -> dict[str, Tensor]:
        scores, scored = forward.scores, forward.scored
        if scores.entropy is None or scores.is_top is None:
            return {}
        total = max(scored.label_count, 1) * window.micro_batches * window.processes
        shares = {
            "entropy": torch.where(scored.is_label, scores.entropy, 0.0).sum() / total,
            "mean_token_accuracy": (scores.is_top & scored.is_label).sum() / total,
        }
        if self.aux_loss_enabled:
            shares["aux_loss"] = forward.outputs.aux_loss / (window.micro_batches * window.processes)
        return shares

    def _more_counts(self, inputs: Mapping[str, Any]) -> dict[str, Tensor]:
        if not self._wants_statistics:
            return {}
        return {"num_tokens": inputs.get("attention_mask", torch.ones_like(inputs["labels"])).sum()}

    def _logged(self, sums: dict[str, float]) -> dict[str, float]:
        if not self._wants_statistics:
            return super()._logged(sums)
        self._total_train_tokens += round(sums.pop("num_tokens", 0))
        return {**super()._logged(sums), "num_tokens": self._total_train_tokens}
