"""The mixin that gives any Trainer Diagnostic Loss, and the two trainers that need only Transformers.

Every override of Trainer is here. The work is done by helpers that never call the trainer back.
"""

from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from transformers import Seq2SeqTrainer, Trainer

from dloss_hf.concepts.vocabulary import BUNDLED, ConceptVocabulary, as_vocabulary
from dloss_hf.files.errors import DlossError, require
from dloss_hf.heads.cache_folder import DEFAULT_GB
from dloss_hf.loss.config import DiagnosticLossConfig
from dloss_hf.loss.target_batch import TARGETS_KEY
from dloss_hf.targets.collator import DiagnosticDataCollator
from dloss_hf.targets.row_columns import ROW_COLUMNS
from dloss_hf.training import adapters, checkpoints, hub
from dloss_hf.training.data import DataSetup, PruningCollator, is_tokenised
from dloss_hf.training.model_card import CARD_FILE, RunFacts, is_our_card, write_model_card
from dloss_hf.training.monitor import Monitor, stock_objective
from dloss_hf.training.processes import collated_by_each_process, others_waiting
from dloss_hf.training.projector_fit import TrainingRows, fit_projector, make_projector_writable
from dloss_hf.training.restoring import restore_weights
from dloss_hf.training.saved_prompt import save_prompt
from dloss_hf.training.setups import (
    Setup,
    check_parallelism,
    check_transformers,
    is_cross_entropy,
    is_users_own,
    keep_4bit_differentiable,
)
from dloss_hf.training.sft import SftStep, check_packing, is_sft_trainer, keep_stock_forward, router_weight
from dloss_hf.training.shortcuts import Shortcuts
from dloss_hf.training.step import LossStep
from dloss_hf.training.window import WINDOW_KEY, attach_window

if TYPE_CHECKING:
    from transformers import Trainer as _Base
else:
    _Base = object


@dataclass(frozen=True)
class _Helpers:
    data: DataSetup
    step: LossStep
    monitor: Monitor
    is_config_given: bool
    fits_projector: bool | None


class DiagnosticTrainerMixin(_Base):
    """Adds Diagnostic Loss to a trainer of your own. It takes that trainer's arguments, and these keywords:

    - `concepts`: a bundled vocabulary's name, a path, a Hub id or a `ConceptVocabulary`.
    - `diagnostic_config`: a `DiagnosticLossConfig`, if the defaults will not do.
    - `image_cache`: a folder for a frozen vision tower's outputs, so that it runs once for each image.
    - `image_cache_gb`: the size at which that folder stops growing.
    - `fit_projector`: whether a classifier of findings is written into the projector before step 1. By
      default it is, where it can be and there are at most 20,000 rows.

    ```python
    class Mine(DiagnosticTrainerMixin, MyTrainer):
        pass
    ```
    """

    data_collator: Any
    hub_model_id: str | None
    _signature_columns: list[str]

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        order = cls.__mro__
        if Trainer in order and order.index(Trainer) < order.index(DiagnosticTrainerMixin):
            raise DlossError(
                f"DiagnosticTrainerMixin must come before the Trainer in {cls.__name__}'s bases."
            )

    def __init__(
        self,
        *args: Any,
        concepts: str | Path | ConceptVocabulary | None = None,
        diagnostic_config: DiagnosticLossConfig | None = None,
        image_cache: str | Path | None = None,
        image_cache_gb: float = DEFAULT_GB,
        fit_projector: bool | None = None,
        **kwargs: Any,
    ) -> None:
        check_transformers()
        if (tokenizer := kwargs.pop("tokenizer", None)) is not None:
            if kwargs.get("processing_class") not in (None, tokenizer):
                raise DlossError("tokenizer is the older name of processing_class. Pass only one of them.")
            kwargs["processing_class"] = tokenizer
        for given in (*args, kwargs.get("data_collator")):
            if isinstance(given, DiagnosticDataCollator):
                concepts = concepts or given.token_map.vocabulary
                diagnostic_config = diagnostic_config or given.config
        if concepts is None:
            raise DlossError(
                f"Say which findings to teach: add concepts=, with one of {', '.join(BUNDLED)} or a file."
            )
        if not isinstance(diagnostic_config, DiagnosticLossConfig | None):
            raise DlossError(
                f"diagnostic_config must be a DiagnosticLossConfig, not a {type(diagnostic_config).__name__}."
            )
        self.concepts = as_vocabulary(concepts)
        self.diagnostic_config = diagnostic_config or DiagnosticLossConfig()
        keep_stock_forward(*args, kwargs.get("args"))
        super().__init__(*args, **kwargs)
        check_parallelism(self.args, self)
        keep_4bit_differentiable(self.model)
        monitor, shortcuts = Monitor(), Shortcuts(Setup.of(self), image_cache, image_cache_gb)
        step = LossStep(monitor, shortcuts)
        has_own_loss = bool(self.compute_loss_func) or not is_cross_entropy(super().compute_loss)
        if is_sft_trainer(self) and not has_own_loss:
            step = SftStep(monitor, shortcuts, router_weight(self))
        data = DataSetup(self.processing_class, self.data_collator, self.model, has_own_loss)
        self._dloss = _Helpers(data, step, monitor, diagnostic_config is not None, fit_projector)
        self.data_collator = data.wrap(Setup.of(self), self.data_collator)

    def train(
        self, resume_from_checkpoint: str | Path | bool | None = None, *args: Any, **kwargs: Any
    ) -> Any:
        own, setup, folder = self._dloss, Setup.of(self), None
        adapters.check_saveable(setup.bare_model, self.is_fsdp_enabled)
        if resume_from_checkpoint:
            folder = checkpoints.checkpoint_to_resume(setup, resume_from_checkpoint)
            self.diagnostic_config = checkpoints.config_on_resuming(
                setup, folder, own.data.processing, own.is_config_given
            )
            setup = Setup.of(self)
        self.data_collator = own.data.wrap(setup, self.data_collator)
        collator = self._get_collator_with_removed_columns(self.data_collator)
        has_targets = own.data.survey(setup, self.train_dataset, collator)
        own.step.head = None  # Adapters may have been added since the model was last probed.
        own.step.shortcuts.begin(setup, self.train_dataset, collator)
        own.monitor.begin(
            setup, folder, has_targets, self.train_dataset, is_new_model=self.model_init is not None
        )
        result = super().train(folder and str(folder), *args, **kwargs)
        own.monitor.end(setup)
        return result

    def _inner_training_loop(self, *args: Any, **kwargs: Any) -> Any:
        # Here, and not in `train`, `model_init` has made the model.
        own, collator = self._dloss, self._get_collator_with_removed_columns(self.data_collator)
        rows = TrainingRows(
            self.train_dataset, collator, self._prepare_inputs, is_users_own(self.get_train_dataloader)
        )
        fit_projector(Setup.of(self), own.monitor.gate, rows, own.step.shortcuts, own.fits_projector)
        return super()._inner_training_loop(*args, **kwargs)

    # The data

    def _get_dataloader(self, dataset: Any, *args: Any, **kwargs: Any) -> Any:
        self.data_collator = self._dloss.data.wrap(Setup.of(self), self.data_collator)
        if not kwargs.get("is_training"):  # Only dispatch drops the rows that fill a stream's last batch.
            return super()._get_dataloader(dataset, *args, **kwargs)
        with collated_by_each_process(self.accelerator, dataset) as rows:
            return super()._get_dataloader(rows, *args, **kwargs)

    def _set_signature_columns_if_needed(self) -> None:
        super()._set_signature_columns_if_needed()
        self._signature_columns = list(dict.fromkeys([*self._signature_columns, *ROW_COLUMNS]))

    def _remove_unused_columns(self, dataset: Any, *args: Any, **kwargs: Any) -> Any:
        if not is_tokenised(dataset.column_names):
            return dataset
        return super()._remove_unused_columns(dataset, *args, **kwargs)

    def _get_collator_with_removed_columns(self, data_collator: Any, description: str | None = None) -> Any:
        if not self.args.remove_unused_columns:
            return data_collator
        self._set_signature_columns_if_needed()
        return PruningCollator(data_collator, frozenset(self._signature_columns))

    def _prepare_dataset(
        self, dataset: Any, processing_class: Any, args: Any, packing: bool, *rest: Any
    ) -> Any:
        """Only TRL calls this."""
        if packing:
            check_packing(dataset, args.packing_strategy)
        return super()._prepare_dataset(dataset, processing_class, args, packing, *rest)

    # The step

    def get_batch_samples(self, *args: Any, **kwargs: Any) -> tuple[list[Any], Any]:
        batches, num_items = super().get_batch_samples(*args, **kwargs)
        is_scaled = getattr(self, "loss_is_scaled_for_ga", None)
        if is_scaled is None:
            counts_labels = self.model_accepts_loss_kwargs and num_items is not None
            is_scaled = counts_labels or self.compute_loss_func is not None
        attach_window(batches, self.accelerator, self.args.average_tokens_across_devices, not is_scaled)
        return batches, num_items

    def training_step(self, model: Any, inputs: Any, *args: Any, **kwargs: Any) -> torch.Tensor:
        with self._dloss.step.holding_targets(inputs) as (held, rest):
            require(
                not self.is_in_train or WINDOW_KEY in (held.targets or {}),
                "Your get_batch_samples must call super(), which counts each step's reports.",
            )
            is_ours = type(self).compute_loss is DiagnosticTrainerMixin.compute_loss
            held.has_one_pass = is_ours and not is_users_own(super().training_step)
            loss = super().training_step(model, rest, *args, **kwargs)
        if (gate := self._dloss.monitor.gate) and gate.showing:
            gate.showing.hold_image_side()
        require(
            held.was_scored,
            f"{type(self).__name__} trained a step without Diagnostic Loss: its compute_loss does not call "
            "super(). Call it, or keep your class on Trainer and put the mixin in front: "
            "class Mine(DiagnosticTrainerMixin, YourTrainer).",
        )
        return loss

    def prediction_step(
        self, model: Any, inputs: Any, prediction_loss_only: bool, *args: Any, **kwargs: Any
    ) -> Any:
        if TARGETS_KEY in inputs:
            inputs = dict(inputs)
            attach_window([inputs], self.accelerator, self.args.average_tokens_across_devices, False)
        with self._dloss.step.holding_targets(inputs) as (held, rest):
            # A subclass's compute_loss may read the logits even when the evaluation loop does not.
            is_ours = type(self).compute_loss is DiagnosticTrainerMixin.compute_loss
            held.loss_only = prediction_loss_only and is_ours
            held.has_one_pass = is_ours and not is_users_own(super().prediction_step)
            loss, *others = super().prediction_step(model, rest.copy(), prediction_loss_only, *args, **kwargs)
            if held.targets is not None and loss is not None and not held.was_scored:
                # predict_with_generate bypasses compute_loss, but eval_loss should mean one thing.
                with torch.no_grad(), self.compute_loss_context_manager():
                    loss = self.compute_loss(model, self._prepare_inputs(rest)).detach()
        return loss, *others

    def compute_loss(
        self, model: Any, inputs: Any, return_outputs: bool = False, num_items_in_batch: Any = None
    ) -> Any:
        inherited = super().compute_loss

        def own_loss(model: Any, inputs: Any, return_outputs: bool) -> Any:
            return inherited(
                model, inputs, return_outputs=return_outputs, num_items_in_batch=num_items_in_batch
            )

        own = own_loss if self.compute_loss_func or not is_cross_entropy(inherited) else None
        return self._dloss.step.loss(Setup.of(self), model, inputs, return_outputs, num_items_in_batch, own)

    # The log

    def _maybe_log_save_evaluate(self, *args: Any, **kwargs: Any) -> Any:
        # Here, and not in `log`, every process is sure to take part.
        self._dloss.monitor.end_step(Setup.of(self), self.state, self.control)
        return super()._maybe_log_save_evaluate(*args, **kwargs)

    def log(self, logs: dict[str, float], *args: Any, **kwargs: Any) -> None:
        if "loss" in logs:
            logs.update(self._dloss.monitor.take_logs())
        super().log(logs, *args, **kwargs)

    def evaluation_loop(
        self,
        dataloader: Any,
        description: str,
        prediction_loss_only: bool | None = None,
        ignore_keys: list[str] | None = None,
        metric_key_prefix: str = "eval",
    ) -> Any:
        with self._dloss.monitor.evaluating(self.gather_function, self.args.eval_batch_size) as metrics:
            output = super().evaluation_loop(
                dataloader, description, prediction_loss_only, ignore_keys, metric_key_prefix
            )
        output.metrics.update({f"{metric_key_prefix}_{name}": value for name, value in metrics.items()})
        return output

    def hyperparameter_search(
        self, hp_space: Any = None, compute_objective: Any = None, *args: Any, **kwargs: Any
    ) -> Any:
        return super().hyperparameter_search(hp_space, compute_objective or stock_objective, *args, **kwargs)

    def _send_telemetry(self, *args: Any, **kwargs: Any) -> None:
        """TRL reports each trainer that is built. Machines with patient data report nothing."""

    # Checkpoints

    def _save(self, output_dir: str | None = None, state_dict: Any = None) -> None:
        with checkpoints.without_hub_tokens(self.args):
            super()._save(output_dir, state_dict=state_dict)
        if self.args.should_save:
            adapters.add_to_adapter(
                Path(output_dir or self.args.output_dir), Setup.of(self).bare_model, state_dict
            )

    def save_model(self, output_dir: str | None = None, _internal_call: bool = False) -> None:
        folder, data = Path(output_dir or self.args.output_dir), self._dloss.data
        # Asked first, since PEFT saves a blank card where there is none.
        writes_card = not (folder / CARD_FILE).exists() or is_our_card(folder / CARD_FILE)
        # Here, and not in `_save`, which sharded checkpoints skip.
        super().save_model(output_dir, _internal_call)
        if self.args.should_save:
            checkpoints.save_settings(Setup.of(self), folder, data.processing)
            save_prompt(folder, data.prompt)
            self._dloss.monitor.save_calibration(Setup.of(self), folder)
            if data.source:
                data.processing.save_pretrained(folder)
            if writes_card:
                write_model_card(Setup.of(self), _run_facts(self), folder)

    def _save_checkpoint(self, model: Any, trial: Any) -> None:
        if self.args.should_save:
            folder = Path(self._get_output_dir(trial), f"checkpoint-{self.state.global_step}")
            # While an older checkpoint of this step is overwritten, it must not look whole.
            (folder / checkpoints.STATE_FILE).unlink(missing_ok=True)
            if gate := self._dloss.monitor.gate:
                gate.save(folder)
        super()._save_checkpoint(model, trial)

    def _save_rng_state(self, output_dir: str) -> None:
        super()._save_rng_state(output_dir)
        self.accelerator.wait_for_everyone()  # The state file comes next, and vouches for every process.

    def _load_from_checkpoint(self, resume_from_checkpoint: str, *args: Any, **kwargs: Any) -> None:
        if self._dloss.monitor.note_weights_from(Path(resume_from_checkpoint)):
            make_projector_writable(self.model)
        if not restore_weights(Setup.of(self), Path(resume_from_checkpoint)):
            super()._load_from_checkpoint(resume_from_checkpoint, *args, **kwargs)

    def _load_best_model(self) -> None:
        self._dloss.monitor.note_weights_from(Path(self.state.best_model_checkpoint))
        if not restore_weights(Setup.of(self), Path(self.state.best_model_checkpoint)):
            super()._load_best_model()

    # The Hub

    def init_hf_repo(self, token: str | None = None, private: bool | None = None) -> None:
        replaced = super().init_hf_repo, super().push_to_hub, super()._push_from_checkpoint
        hub.check_pushing(
            self.args, self.accelerator.unwrap_model(self.model, keep_torch_compile=False), replaced
        )
        if self.is_world_process_zero():
            self.hub_model_id = hub.ensure_run_repository(self.args, self.hub_model_id, token, private)
            self.push_in_progress = None

    def push_to_hub(
        self,
        commit_message: str | None = "End of training",
        blocking: bool = True,
        token: str | None = None,
        revision: str | None = None,
        private: bool | None = None,
        **card_arguments: Any,
    ) -> Any:
        """Upload the adapter or weights, the processor, the loss's files and a card. Nothing else goes up."""
        if self.hub_model_id is None or private:
            self.init_hf_repo(token=token, private=private)
        self.save_model(_internal_call=True)
        if not self.is_world_process_zero():
            return None
        self.create_model_card(**card_arguments)
        hub.announce_push(self.callback_handler, self.args, self.state, self.control)
        folder, message = Path(self.args.output_dir), commit_message or "Upload"
        return hub.upload(Setup.of(self), str(self.hub_model_id), folder, message, token, revision, blocking)

    def _push_from_checkpoint(self, checkpoint_folder: str) -> None:
        with others_waiting():
            if self.is_world_process_zero() and self.args.hub_strategy != "end":
                self.create_model_card()
                hub.announce_push(self.callback_handler, self.args, self.state, self.control)
                hub.upload_checkpoint(
                    Setup.of(self), str(self.hub_model_id), Path(checkpoint_folder), self.state.global_step
                )

    def create_model_card(self, *args: Any, **kwargs: Any) -> None:
        if is_users_own(super().create_model_card):
            super().create_model_card(*args, **kwargs)
        elif self.is_world_process_zero():
            write_model_card(Setup.of(self), _run_facts(self), Path(self.args.output_dir), *args, **kwargs)


def _run_facts(trainer: DiagnosticTrainerMixin) -> RunFacts:
    data, monitor = trainer._dloss.data, trainer._dloss.monitor
    repository = getattr(trainer, "hub_model_id", None)
    history, is_fitted = trainer.state.log_history, bool(monitor.gate and monitor.gate.fitted)
    return RunFacts(history, monitor.ever_nonzero, data.processing, data.prompt, repository, is_fitted)


class DiagnosticTrainer(DiagnosticTrainerMixin, Trainer):
    """`Trainer` with Diagnostic Loss. It takes the same arguments, plus `concepts` and `diagnostic_config`.

    ```python
    trainer = DiagnosticTrainer(model=model, args=args, train_dataset=data, data_collator=collate,
                                processing_class=processor, concepts="chest-xray")
    ```
    """


class DiagnosticSeq2SeqTrainer(DiagnosticTrainerMixin, Seq2SeqTrainer):
    """`Seq2SeqTrainer` with Diagnostic Loss. `eval_loss` is the total, with or without generation.

    ```python
    trainer = DiagnosticSeq2SeqTrainer(model, args, collate, data, processing_class=tokenizer,
                                       concepts="chest-xray")
    ```
    """
