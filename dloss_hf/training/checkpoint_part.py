"""Saving everything that was trained, and resuming from the last whole checkpoint."""

import warnings
from pathlib import Path
from typing import Any

from dloss_hf.files.errors import DlossError
from dloss_hf.loss.config import CONFIG_FILE, DiagnosticLossConfig
from dloss_hf.training import adapters, checkpoints
from dloss_hf.training.data_part import DataPart
from dloss_hf.training.restoring import restore_weights

_TOKEN_ARGUMENTS = ("hub_token", "push_to_hub_token")


class CheckpointPart(DataPart):
    _is_config_given: bool

    def _save(self, output_dir: str | None = None, state_dict: Any = None) -> None:
        # Trainer pickles its arguments into the checkpoint, token and all.
        tokens = {name: value for name in _TOKEN_ARGUMENTS if (value := getattr(self.args, name, None))}
        try:
            self.args.__dict__.update(dict.fromkeys(tokens))
            super()._save(output_dir, state_dict=state_dict)
        finally:
            self.args.__dict__.update(tokens)
        if self.args.should_save:
            adapters.add_to_adapter(Path(output_dir or self.args.output_dir), self._bare_model, state_dict)

    def save_model(self, output_dir: str | None = None, _internal_call: bool = False) -> None:
        # Here, and not in `_save`, which sharded checkpoints skip.
        super().save_model(output_dir, _internal_call)
        if not self.args.should_save:
            return
        folder = Path(output_dir or self.args.output_dir)
        folder.mkdir(parents=True, exist_ok=True)
        if self._processing_source:
            self._processing.save_pretrained(folder)
        self.diagnostic_config.save_pretrained(folder)
        self.concepts.save_pretrained(folder)
        checkpoints.save_fingerprints(folder, checkpoints.fingerprints(self.concepts, self._processing))

    @property
    def _bare_model(self) -> Any:
        return self.accelerator.unwrap_model(self.model, keep_torch_compile=False)

    def _save_checkpoint(self, model: Any, trial: Any) -> None:
        if self.args.should_save:
            # While an older checkpoint of this step is overwritten, it must not look whole.
            (self._checkpoint_folder(trial) / checkpoints.STATE_FILE).unlink(missing_ok=True)
        super()._save_checkpoint(model, trial)

    def _save_rng_state(self, output_dir: str) -> None:
        super()._save_rng_state(output_dir)
        self.accelerator.wait_for_everyone()  # The state file comes next, and vouches for every process.

    def _load_from_checkpoint(self, resume_from_checkpoint: str, *args: Any, **kwargs: Any) -> None:
        if not self._restore(resume_from_checkpoint):
            super()._load_from_checkpoint(resume_from_checkpoint, *args, **kwargs)

    def _load_best_model(self) -> None:
        if not self._restore(self.state.best_model_checkpoint):
            super()._load_best_model()

    def _restore(self, folder: str) -> bool:
        is_sharded = self.is_fsdp_enabled or self.is_deepspeed_enabled
        return not is_sharded and restore_weights(self._bare_model, Path(folder))

    def _check_saving(self) -> None:
        unfrozen = adapters.unfrozen_by_hand(self._bare_model)  # Always asked, since it also remembers them.
        if unfrozen and self.is_fsdp_enabled:
            raise DlossError(
                f"{next(iter(unfrozen))} is trainable but belongs to no adapter, and FSDP's checkpoints "
                "would omit it. Name its module in LoraConfig(modules_to_save=[...])."
            )

    def _checkpoint_to_resume(self, wanted: str | Path | bool | None) -> str | None:
        if not wanted:
            return None
        folder = self._last_whole_checkpoint() if wanted is True else Path(wanted)
        if not folder.is_dir():
            raise DlossError(f"The checkpoint {folder} does not exist.")
        if damage := checkpoints.what_is_damaged(folder, needs_optimizer=False):
            raise DlossError(
                f"{folder} is not a whole checkpoint: {damage}. Pass resume_from_checkpoint=True to take the "
                "last whole one."
            )
        self._compare_with(folder)
        return str(folder)

    def _last_whole_checkpoint(self) -> Path:
        for folder in checkpoints.checkpoint_folders(Path(self.args.output_dir)):
            if not (
                damage := checkpoints.what_is_damaged(folder, needs_optimizer=not self.args.save_only_model)
            ):
                return folder
            self._say(f"{folder.name} is skipped: {damage}.")
        raise DlossError(
            f"{self.args.output_dir} holds no whole checkpoint. Start without resume_from_checkpoint."
        )

    def _compare_with(self, folder: Path) -> None:
        if not (folder / CONFIG_FILE).is_file():
            _warn(f"{folder.name} was trained without Diagnostic Loss, which applies from here on.")
            return
        then, now = (
            checkpoints.read_fingerprints(folder),
            checkpoints.fingerprints(self.concepts, self._processing),
        )
        if then["tokenizer"] != now["tokenizer"]:
            raise DlossError(
                f"{folder.name} was trained with another tokenizer, so its weights do not fit these ids. "
                "Load the tokenizer from the checkpoint, or start without resume_from_checkpoint."
            )
        if then["vocabulary"] != now["vocabulary"]:
            _warn(
                f"{folder.name} was trained with another vocabulary, and {self.concepts.name!r} applies "
                f"from here on. To keep the old one, pass concepts={str(folder)!r}."
            )
        saved = DiagnosticLossConfig.from_pretrained(folder)
        settings = self.diagnostic_config.to_dict()
        changes = [
            f"{k} was {v!r}, not {settings[k]!r}" for k, v in saved.to_dict().items() if v != settings[k]
        ]
        if changes:
            outcome = "Yours apply from here on."
            if not self._is_config_given:
                self.diagnostic_config, outcome = (
                    saved,
                    "No diagnostic_config was given, so its own are kept.",
                )
            _warn(f"{folder.name} was trained with other loss settings: {'; '.join(changes)}. {outcome}")


def _warn(message: str) -> None:
    warnings.warn(message, stacklevel=2)
