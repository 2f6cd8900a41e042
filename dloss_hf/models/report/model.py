"""The report model: projected features take the places of placeholder tokens in a decoder's prompt."""

import tempfile
from pathlib import Path
from typing import Any

import torch
from peft import LoraConfig, inject_adapter_in_model
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModel, AutoModelForCausalLM, PreTrainedModel
from transformers.modeling_outputs import CausalLMOutputWithPast
from transformers.utils import SAFE_WEIGHTS_NAME, cached_file

from dloss_hf.files.atomic import atomic_path
from dloss_hf.files.errors import DlossError
from dloss_hf.files.hub import push_files
from dloss_hf.loss.calibration import CALIBRATION_FILE, Calibration
from dloss_hf.models.loading import loading
from dloss_hf.models.lora import trainable_in_float32
from dloss_hf.models.report.config import ReportConfig
from dloss_hf.models.report.projectors import Projector

_HUB_ACCESS = ("token", "cache_dir", "local_files_only", "force_download", "proxies")
_HUB_LOCATION = ("revision", "subfolder")


class ReportModel(PreTrainedModel):
    """Writes reports from frozen features. `ReportCollator` makes its batches.

    A saved model holds the projector and whatever was trained in the decoder. Frozen decoder weights stay
    in `config.base_decoder`, and `from_pretrained` reads them from there.

    Example: `ReportModel.from_pretrained("run").generate(**collator.prompts(rows), max_new_tokens=100)`
    """

    config_class = ReportConfig
    base_model_prefix = "language_model"
    supports_gradient_checkpointing = True
    accepts_loss_kwargs = True

    def __init__(self, config: ReportConfig, decoder: Any = None) -> None:
        super().__init__(config)
        # Before any part is attached: post_init would draw new weights for a loaded decoder.
        self.post_init()
        self.loss_type = "ForCausalLM"
        self.language_model = load_decoder(config) if decoder is None else decoder
        config.text_config = self.language_model.config
        self.generation_config = self.language_model.generation_config
        self._no_split_modules = self.language_model._no_split_modules
        if config.lora:
            trainable_in_float32(inject_adapter_in_model(LoraConfig(**config.lora), self.language_model))
        with torch.no_grad():
            weight = self.get_input_embeddings().weight
            sample = torch.linspace(0, len(weight) - 1, 256, device=weight.device).long()
            embedded = self.get_input_embeddings()(sample).float()
        if config.base_decoder:
            _check_same_base(config, weight[sample[::16], 0].float().cpu())
        self.embedding_scale = embedded.std().item()
        self.projector = Projector(config, embedded.shape[1], self.embedding_scale).to(weight.device)
        self.has_linear_projector = config.projector == "linear"
        self.calibration: Calibration | None = None  # of the aligned projector's classifier
        self._own_keys = set(self.projector.state_dict(prefix="projector."))
        if config.base_decoder is None:
            self._own_keys |= {name for name, _ in self.named_buffers()} & set(self.state_dict())
        self._note_trainable_weights()

    def get_input_embeddings(self) -> Any:
        return self.language_model.get_input_embeddings()

    def get_output_embeddings(self) -> Any:
        return self.language_model.get_output_embeddings()

    def tie_weights(self, *args: Any, **kwargs: Any) -> None:
        """FSDP2 loads each weight apart, and then calls this to join the decoder's embeddings again."""
        if hasattr(self, "language_model"):  # `post_init` calls it before there is one.
            self.language_model.tie_weights()

    def forward(
        self,
        input_ids: torch.Tensor,
        features: torch.Tensor,
        placeholder_mask: torch.Tensor,
        feature_mask: torch.Tensor | None = None,
        attention_mask: torch.Tensor | None = None,
        labels: torch.Tensor | None = None,
        num_items_in_batch: torch.Tensor | int | None = None,
        **kwargs: Any,
    ) -> CausalLMOutputWithPast:
        """`input_ids`, `placeholder_mask`, `attention_mask` and the unshifted `labels` are [B, T].

        `features` is [B, N, F]. `feature_mask` [B, N] is false where a shorter set was padded.
        """
        logits = self.language_model(
            inputs_embeds=self._embed(input_ids, features, placeholder_mask, feature_mask),
            attention_mask=attention_mask,
            **{**kwargs, "use_cache": False, "return_dict": True},
        ).logits
        if labels is None:
            return CausalLMOutputWithPast(logits=logits)
        # Through `loss_function`, like a stock model, which is where the fused head takes over.
        loss = self.loss_function(
            logits=logits, labels=labels, vocab_size=logits.shape[-1], num_items_in_batch=num_items_in_batch
        )
        return CausalLMOutputWithPast(loss=loss, logits=logits)

    @torch.no_grad()
    def generate(
        self,
        input_ids: torch.Tensor,
        features: torch.Tensor,
        placeholder_mask: torch.Tensor,
        feature_mask: torch.Tensor | None = None,
        **settings: Any,
    ) -> Any:
        """The decoder's `generate` on prompts padded on the left. The result starts with `input_ids`."""
        limit = self.config.context_length()
        if limit and settings.get("max_new_tokens"):
            settings["max_new_tokens"] = min(settings["max_new_tokens"], limit - input_ids.shape[1])
        embedded = self._embed(input_ids, features, placeholder_mask, feature_mask)
        return self.language_model.generate(input_ids=input_ids, inputs_embeds=embedded, **settings)

    def _embed(
        self,
        input_ids: torch.Tensor,
        features: torch.Tensor,
        placeholder_mask: torch.Tensor,
        feature_mask: torch.Tensor | None,
    ) -> torch.Tensor:
        if feature_mask is None:
            feature_mask = torch.ones(features.shape[:2], dtype=torch.bool, device=features.device)
        projected = self.projector(features, feature_mask.bool())
        needed = [self.config.placeholders_for(count) for count in feature_mask.sum(dim=1).tolist()]
        found = placeholder_mask.sum(dim=1).tolist()
        if needed != found:
            raise DlossError(
                f"The features need {needed} placeholders, but the prompts have {found}. "
                "Make batches with ReportCollator."
            )
        embedded = self.get_input_embeddings()(input_ids)
        return embedded.masked_scatter(placeholder_mask.bool()[..., None], projected.to(embedded))

    def _note_trainable_weights(self) -> None:
        """Once trainable, a weight is always saved, even if it is frozen afterwards."""
        keys = set(self.state_dict())
        self._own_keys |= {name for name, weight in self.named_parameters() if weight.requires_grad} & keys
        # Trainer reads this when it resumes, to tell expected gaps from a damaged checkpoint.
        self._keys_to_ignore_on_save = keys - self._own_keys

    def save_pretrained(
        self,
        save_directory: str | Path,
        is_main_process: bool = True,
        state_dict: dict[str, torch.Tensor] | None = None,
        **kwargs: Any,
    ) -> None:
        if kwargs.get("push_to_hub"):
            raise DlossError("Use model.push_to_hub(repo_id), which keeps the repository private.")
        if state_dict is None:
            self._note_trainable_weights()
            state_dict = self.state_dict()
        if not is_main_process:
            return
        # No state_dict() call here: under FSDP that needs every rank, and only this one saves.
        trainable = {name for name, weight in self.named_parameters() if weight.requires_grad}
        self._own_keys |= trainable & set(state_dict)
        own = {name: state_dict[name].contiguous() for name in sorted(self._own_keys)}
        with atomic_path(Path(save_directory) / SAFE_WEIGHTS_NAME) as scratch:
            save_file(own, scratch, metadata={"format": "pt"})
        self.config.architectures = [ReportModel.__name__]
        self.config.save_pretrained(save_directory)
        if self.calibration:
            self.calibration.save(Path(save_directory))

    @classmethod
    def from_pretrained(
        cls,
        pretrained_model_name_or_path: str | Path,
        *,
        config: ReportConfig | None = None,
        base_decoder: str | None = None,
        **kwargs: Any,
    ) -> "ReportModel":
        """A saved model, in evaluation mode. `base_decoder` says where the frozen decoder is now.

        Hub arguments (`token`, `revision`, ...) work as usual. Others, like `dtype`, go to the decoder.
        """
        source = str(pretrained_model_name_or_path)
        for internal in ("_from_auto", "_commit_hash", "adapter_kwargs", "name_or_path"):
            kwargs.pop(internal, None)
        location = {name: kwargs.pop(name) for name in _HUB_LOCATION if name in kwargs}
        access = {name: kwargs.pop(name) for name in _HUB_ACCESS if name in kwargs}
        with loading(source):
            if config is None:
                stored, _ = ReportConfig.get_config_dict(source, **location, **access)
                if stored.get("model_type") != ReportConfig.model_type:
                    raise DlossError(f"{source} does not hold a report model of dloss-hf.")
                config = ReportConfig.from_dict(stored)
            path = cached_file(source, SAFE_WEIGHTS_NAME, **location, **access)
            calibration = config.left_out_reading and cached_file(
                source, CALIBRATION_FILE, _raise_exceptions_for_missing_entries=False, **location, **access
            )
        if config.base_decoder:
            config.base_decoder = base_decoder or config.base_decoder
            kwargs.update(access)
        model = cls(config, load_decoder(config, **kwargs))
        model._load_own_weights(path)
        model.calibration = Calibration.load(Path(calibration)) if calibration else None
        return model.eval()

    def _load_own_weights(self, path: str) -> None:
        try:
            weights = load_file(path)
            result = self.load_state_dict(weights, strict=False)
        except (SafetensorError, RuntimeError) as error:
            raise DlossError(f"{path} is damaged, or does not fit its decoder: {error}") from error
        if odd := sorted(self._own_keys.intersection(result.missing_keys) | set(result.unexpected_keys)):
            raise DlossError(
                f"{path} does not fit its config.json: {len(odd)} weights differ, such as {odd[0]}."
            )
        self._own_keys |= set(weights)
        self._note_trainable_weights()

    def push_to_hub(
        self, repo_id: str, *, tokenizer: Any = None, private: bool = True, token: str | None = None
    ) -> str:
        """Upload the config, the trained weights and, if given, the tokenizer. Returns the address."""
        with tempfile.TemporaryDirectory() as folder:
            self.save_pretrained(folder)
            if tokenizer is not None:
                tokenizer.save_pretrained(folder)
            files = {path.name: path for path in sorted(Path(folder).iterdir()) if path.is_file()}
            return push_files(repo_id, files, private=private, token=token, commit_message="Upload the model")


def load_decoder(config: ReportConfig, **options: Any) -> Any:
    """The frozen decoder that `config` names, or else one of its shape with random weights."""
    dtype = options.pop("dtype", None) or options.pop("torch_dtype", None)
    if dtype in (None, "auto"):
        dtype = config.text_config.dtype or torch.float32
    if config.base_decoder:
        if Path(config.base_decoder).is_absolute() and not Path(config.base_decoder).is_dir():
            raise DlossError(
                f"The model's frozen decoder is no longer in {config.base_decoder}. Give its folder or Hub "
                "id as --base-model, or as base_decoder in from_pretrained or the model's config.json."
            )
        with loading(config.base_decoder):
            return AutoModelForCausalLM.from_pretrained(config.base_decoder, dtype=dtype, **options)
    device = options.pop("device_map", None) or "cpu"
    if device == "auto":
        device = "cuda" if torch.cuda.is_available() else "cpu"
    dtype = getattr(torch, dtype) if isinstance(dtype, str) else dtype
    return AutoModelForCausalLM.from_config(config.text_config, dtype=dtype, **options).to(device)


@torch.no_grad()
def _check_same_base(config: ReportConfig, sample: torch.Tensor) -> None:
    """LoRA fits any decoder of the same shape, and writes nonsense on the wrong one."""
    if config.base_sample is None:
        config.base_sample = sample.tolist()
    # The tolerance lets the same weights be held in half precision.
    elif not torch.allclose(sample, torch.tensor(config.base_sample), rtol=2**-7, atol=1e-6):
        raise DlossError(
            f"{config.base_decoder} is not the decoder that the model was trained on: its weights differ. "
            "Set base_decoder, in the model's config.json or in from_pretrained, to the original."
        )


AutoConfig.register(ReportConfig.model_type, ReportConfig, exist_ok=True)
AutoModel.register(ReportConfig, ReportModel, exist_ok=True)
