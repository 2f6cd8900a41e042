"""Pushing to the Hub: privately unless public is asked for, and only the listed model files."""

import warnings
from pathlib import Path
from typing import Any

from dloss_hf.concepts.vocabulary import VOCABULARY_FILE
from dloss_hf.files.atomic import atomic_text
from dloss_hf.files.errors import DlossError
from dloss_hf.files.hub import ensure_repository, upload_files
from dloss_hf.heads.output_layer import pretrained_models
from dloss_hf.loss.config import CONFIG_FILE
from dloss_hf.training.adapters import ADAPTER_CONFIG_FILE, ADAPTER_FILE, adapter_folders, adapter_names
from dloss_hf.training.checkpoint_part import CheckpointPart
from dloss_hf.training.checkpoints import FINGERPRINTS_FILE
from dloss_hf.training.model_card import model_card

_CARD_FILE = "README.md"
_RUN_FILE = "dloss_run.json"
_ADAPTER_FILES = (ADAPTER_CONFIG_FILE, ADAPTER_FILE)
_WEIGHT_FILES = (
    "config.json",
    "model.safetensors",
    "model.safetensors.index.json",
    "model-*-of-*.safetensors",
)
_OTHER_FILES = (
    *(CONFIG_FILE, VOCABULARY_FILE, FINGERPRINTS_FILE, "generation_config.json"),
    *("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json"),
    *("tokenizer.model", "spiece.model", "sentencepiece.bpe.model", "vocab.json", "vocab.txt", "merges.txt"),
    *("chat_template.jinja", "chat_template.json", "processor_config.json"),
    *("preprocessor_config.json", "video_preprocessor_config.json"),
)


def ensure_run_repository(
    arguments: Any, name: str | None = None, token: str | None = None, private: bool | None = None
) -> str:
    """The full id of the run's repository. What is not given comes from the training `arguments`."""
    name = name or arguments.hub_model_id or Path(arguments.output_dir).absolute().name
    asks_for_public = (arguments.hub_private_repo if private is None else private) is False
    return ensure_repository(name, private=not asks_for_public, token=token or arguments.hub_token)


class HubPart(CheckpointPart):
    hub_model_id: str | None

    def init_hf_repo(self, token: str | None = None, private: bool | None = None) -> None:
        self._check_pushing()
        if not self.is_world_process_zero():
            return
        self.hub_model_id = ensure_run_repository(self.args, self.hub_model_id, token, private)
        self.push_in_progress = None

    def _check_pushing(self) -> None:
        if self.args.push_to_hub and self.args.hub_strategy in ("checkpoint", "all_checkpoints"):
            raise DlossError(
                "This hub_strategy uploads whole checkpoints, with the optimizer's state and the script's "
                "arguments. Use hub_strategy='every_save' or 'end'."
            )
        model = self._bare_model
        if not hasattr(model, "save_pretrained") and not all(w.requires_grad for w in model.parameters()):
            raise DlossError(
                f"{type(model).__name__} is a plain nn.Module, whose file holds its frozen base weights "
                "too, so it is not pushed. Push its adapter with PEFT's own push_to_hub(private=True)."
            )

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
        return self._upload(Path(self.args.output_dir), commit_message or "Upload", token, revision, blocking)

    def _push_from_checkpoint(self, checkpoint_folder: str) -> None:
        if not self.is_world_process_zero() or self.args.hub_strategy == "end":
            return
        self.create_model_card()
        try:
            self._upload(Path(checkpoint_folder), f"Training in progress, step {self.state.global_step}")
        except Exception as error:  # No failure of the network is worth a training run.
            warnings.warn(
                f"The checkpoint is saved, but its upload failed ({type(error).__name__}).", stacklevel=2
            )

    def _upload(
        self,
        folder: Path,
        message: str,
        token: str | None = None,
        revision: str | None = None,
        blocking: bool = True,
    ) -> Any:
        assert self.hub_model_id is not None
        if hasattr(self.callback_handler, "on_push_begin"):
            self.callback_handler.on_push_begin(self.args, self.state, self.control)
        places = adapter_folders(self._bare_model)
        weights = [str(place / name) for place in places for name in _ADAPTER_FILES] or _WEIGHT_FILES
        files = {
            path.relative_to(root).as_posix(): path
            for root, patterns in (
                (folder, (*weights, *_OTHER_FILES)),
                (Path(self.args.output_dir), (_CARD_FILE, _RUN_FILE)),
            )
            for pattern in patterns
            for path in sorted(root.glob(pattern))
        }
        if not any(name.endswith(".safetensors") for name in files):
            raise DlossError(
                f"{folder} holds no safetensors weights to upload. Under FSDP, set the state dict type to "
                "FULL_STATE_DICT before pushing."
            )
        return upload_files(
            self.hub_model_id,
            files,
            commit_message=message,
            token=token or self.args.hub_token,
            revision=revision or getattr(self.args, "hub_revision", None),
            blocking=blocking,
        )

    def create_model_card(
        self,
        language: str | None = None,
        license: str | None = None,
        tags: str | list[str] | None = None,
        model_name: str | None = None,
        finetuned_from: str | None = None,
        **unused: Any,
    ) -> None:
        if not self.is_world_process_zero():
            return
        model, folder = self._bare_model, Path(self.args.output_dir)
        bases = [inner.name_or_path for inner in pretrained_models(model) if inner.name_or_path]
        own_tags = [tags] if isinstance(tags, str) else tags or []
        metadata = {
            "library_name": "peft" if adapter_names(model) else "transformers",
            "language": language,
            "license": license,
            "tags": [*own_tags, *(getattr(model, "model_tags", None) or [])],
        }
        name = model_name or (self.args.hub_model_id or folder.absolute().name).split("/")[-1]
        base = finetuned_from or (str(bases[0]) if bases else "")
        with atomic_text(folder / _CARD_FILE) as stream:
            stream.write(
                model_card(
                    name, base, self.diagnostic_config, self.concepts, self.state.log_history, metadata
                )
            )
