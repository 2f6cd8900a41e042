"""Tiny random models of every supported family, and one collator that feeds them all."""

from dataclasses import dataclass
from functools import cache

import peft
import torch
import transformers as hf
from torch.nn.functional import pad

from dloss_hf.models.tiny import _CHAT_TEMPLATE
from dloss_hf.models.tiny_tokenizer import train_tokenizer

PROMPT = "Describe the image."
REPORTS = [
    "There is a small left pleural effusion. No pneumothorax.",
    "The lungs are clear.",
    "Comparison is unavailable.",
    "Technique as usual.",
    "Cardiomegaly. There is a right pneumothorax and basal atelectasis. The bones are normal.",
    "Mild pulmonary edema.",
    "The heart is normal in size. There is consolidation in the right lower lobe.",
    "Emphysema.",
]
ROWS = [{"report": report, "seed": seed} for seed, report in enumerate(REPORTS)]

TEXT_FAMILIES = ["llama", "qwen2", "gemma2", "granite", "phi", "cohere"]
IMAGE_TOKENS = {
    **{"llava": 4, "llava_next": 10, "idefics3": 1, "paligemma": 4, "gemma3": 4, "qwen2_5_vl": 1},
    **{"blip2": 3, "blip2_t5": 3, "git": 0, "splicing": 1},
}
ENCODER_DECODERS = ["t5", "bart", "vision_encoder_decoder", "blip2_t5"]
FAMILIES = list(dict.fromkeys([*TEXT_FAMILIES, *IMAGE_TOKENS, *ENCODER_DECODERS]))
PAD, END, IMAGE, USER, ASSISTANT = range(5)
VOCABULARY_SIZE = 512
SPLICED = 5
IS_OLD = hf.__version__.startswith("4.")
SHIFT_TWICE = ["git", "vision_encoder_decoder"] if IS_OLD else []  # Faults of those releases.


def sound(names):
    return [name for name in names if name not in SHIFT_TWICE]


@cache
def tokenizer():
    return train_tokenizer([PROMPT, *REPORTS])


def llava_processor():
    """For `build("llava")`. Its prompts are laid out as `Collator`'s are."""
    images = (hf.CLIPImageProcessor if IS_OLD else hf.CLIPImageProcessorPil)(size=16, crop_size=16)
    return hf.LlavaProcessor(images, tokenizer(), patch_size=8, chat_template=_CHAT_TEMPLATE)


class SplicingLlama(hf.LlamaForCausalLM):
    """Replaces each row's one image token by several vectors inside `forward`, as LLaVA-Med does."""

    def __init__(self, config):
        super().__init__(config)
        self.projector = torch.nn.Linear(3 * 16 * 16, SPLICED * config.hidden_size)
        self.post_init()

    def forward(self, input_ids, attention_mask, pixel_values, labels=None, **kwargs):
        images = self.projector(pixel_values.flatten(1)).unflatten(1, (SPLICED, -1))
        places = (input_ids == IMAGE).int().argmax(1).tolist()

        def splice(rows, fillers):
            parts = zip(rows, fillers, places, strict=True)
            return torch.stack([torch.cat([row[:at], filler, row[at + 1 :]]) for row, filler, at in parts])

        ones = attention_mask.new_ones(len(images), SPLICED)
        kwargs["inputs_embeds"] = splice(self.model.embed_tokens(input_ids), images)
        labels = None if labels is None else splice(labels, -100 * ones)
        return super().forward(attention_mask=splice(attention_mask, ones), labels=labels, **kwargs)


def build(family, lora=False, **text_settings):
    hf.set_seed(0)
    model = _build(family, text_settings)
    for name, weight in model.named_parameters():
        if name.endswith(("lm_head.bias", "mm_input_projection_weight", "query_tokens")):
            torch.nn.init.normal_(weight, std=0.2)  # They start at zero, which would hide a fault.
    if family == "bart":
        model.final_logits_bias.normal_()
    for module in model.modules():
        if isinstance(module, torch.nn.Dropout):
            module.p = 0.0
    return with_lora(model) if lora else model


def with_lora(model, **settings):
    settings = {"target_modules": ["q_proj", "v_proj", "q", "v", "query", "value"], **settings}
    return peft.get_peft_model(model, peft.LoraConfig(r=2, init_lora_weights=False, **settings))


def tower_of(model):
    names = ("vision_tower", "vision_model", "visual", "image_encoder", "encoder")
    return next(part for name in names for path, part in model.named_modules() if path.split(".")[-1] == name)


def with_frozen_tower(family, trains_projector=True):
    model = build(family)
    tower_of(model).requires_grad_(False)
    for name, weight in model.named_parameters():
        if any(part in name for part in ("projector", "connector", "merger", "qformer", "language_proj")):
            weight.requires_grad_(trains_projector)
    return model


def count_tower_rows(model):
    """A list that grows by the length of the input whenever the tower's first block really runs."""
    blocks = next(part for part in tower_of(model).modules() if isinstance(part, torch.nn.ModuleList))
    layer = next(part for part in blocks[0].modules() if isinstance(part, torch.nn.Linear))
    lengths = []
    layer.register_forward_pre_hook(lambda _, args: lengths.append(len(args[0])))
    return lengths


def _build(family, text_settings):
    shape = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    ids = {"vocab_size": VOCABULARY_SIZE, "pad_token_id": PAD, "eos_token_id": END, "bos_token_id": USER}
    text = {**shape, **ids, "num_key_value_heads": 2, "initializer_range": 0.2, **text_settings}
    vision = {**shape, "image_size": 16, "patch_size": 8}
    llama, gemma = {**text, "model_type": "llama"}, {**text, "head_dim": 8}
    llava = {"vision_config": {**vision, "model_type": "clip_vision_model"}, "text_config": llama}
    llava |= {"image_token_index": IMAGE, "vision_feature_layer": -1}
    t5 = {**ids, "d_model": 16, "d_kv": 8, "d_ff": 32, "num_layers": 1, "num_heads": 2, "dropout_rate": 0.0}
    t5 |= {"decoder_start_token_id": PAD}
    bart = {**ids, "d_model": 16, "dropout": 0.0, "init_std": 0.2, "decoder_start_token_id": END}
    for side in ("encoder", "decoder"):
        bart |= {f"{side}_layers": 1, f"{side}_attention_heads": 2, f"{side}_ffn_dim": 32}
    qformer = {**shape, "encoder_hidden_size": 16, "attention_probs_dropout_prob": 0.0}
    blip2 = {"vision_config": {**vision, "initializer_range": 0.2}, "qformer_config": qformer}
    blip2 |= {"num_query_tokens": 3, "image_token_index": IMAGE}
    opt = {**text, "model_type": "opt", "ffn_dim": 32, "word_embed_proj_dim": 16, "dropout": 0.0}
    rope = {"rope_type": "default", "mrope_section": [2, 1, 1], "rope_theta": 1e4}
    configs = {
        "llama": lambda: hf.LlamaConfig(**text),
        "qwen2": lambda: hf.Qwen2Config(**text, tie_word_embeddings=True),
        "gemma2": lambda: hf.Gemma2Config(**gemma, final_logit_softcapping=2.0),
        "granite": lambda: hf.GraniteConfig(**text, logits_scaling=3.0),
        "phi": lambda: hf.PhiConfig(**text),
        "cohere": lambda: hf.CohereConfig(**text, logit_scale=0.5),
        "mixtral": lambda: hf.MixtralConfig(**text, num_local_experts=3, output_router_logits=True),
        "llava": lambda: hf.LlavaConfig(**llava),
        "llava_next": lambda: hf.LlavaNextConfig(**llava, image_grid_pinpoints=[[16, 16]]),
        "idefics3": lambda: hf.Idefics3Config(
            vision_config=vision, text_config=llama, pad_token_id=PAD, image_token_id=IMAGE
        ),
        "paligemma": lambda: hf.PaliGemmaConfig(
            vision_config={**vision, "model_type": "siglip_vision_model", "vision_use_head": False},
            text_config={**gemma, "model_type": "gemma"},
            projection_dim=16,
            hidden_size=16,
            image_token_index=IMAGE,
        ),
        "gemma3": lambda: hf.Gemma3Config(
            vision_config=vision, text_config=gemma, mm_tokens_per_image=4, image_token_index=IMAGE
        ),
        "qwen2_5_vl": lambda: hf.Qwen2_5_VLConfig(
            vision_config={**shape, "depth": 1, "num_heads": 2, "out_hidden_size": 16, "patch_size": 8},
            text_config={**text, "rope_scaling": rope},
            image_token_id=IMAGE,
            vision_start_token_id=USER,
        ),
        "qwen3_vl": lambda: hf.Qwen3VLConfig(
            vision_config={**shape, "depth": 2, "num_heads": 2, "out_hidden_size": 16, "patch_size": 8}
            | {"deepstack_visual_indexes": [0], "num_position_embeddings": 16},
            text_config={**gemma, "num_hidden_layers": 2, "rope_scaling": rope},
            image_token_id=IMAGE,
            vision_start_token_id=USER,
        ),
        "blip2": lambda: hf.Blip2Config(**blip2, text_config=opt),
        "blip2_t5": lambda: hf.Blip2Config(**blip2, text_config={**t5, "model_type": "t5"}),
        "git": lambda: hf.GitConfig(vision_config=vision, **text),
    }
    if family == "splicing":
        return SplicingLlama(hf.LlamaConfig(**text))
    if family == "t5":
        return hf.T5ForConditionalGeneration(hf.T5Config(**t5))
    if family == "bart":
        return hf.BartForConditionalGeneration(hf.BartConfig(**bart))
    if family == "vision_encoder_decoder":
        config = hf.VisionEncoderDecoderConfig.from_encoder_decoder_configs(
            hf.ViTConfig(**vision), hf.BertConfig(**text), pad_token_id=PAD, decoder_start_token_id=END
        )
        return hf.VisionEncoderDecoderModel(config)
    loader = (
        hf.AutoModelForImageTextToText if family in (*IMAGE_TOKENS, "qwen3_vl") else hf.AutoModelForCausalLM
    )
    return loader.from_config(configs[family]())


@dataclass(frozen=True)
class Collator:
    family: str
    left: bool = False
    width: int = 0

    def __call__(self, rows):
        rows = [self._encode(row) for row in rows]
        batch = {}
        for name in rows[0]:
            values = [row[name] for row in rows]
            if values[0].ndim == 1:
                width, fill = max(self.width, *map(len, values)), -100 if name == "labels" else 0
                gaps = [(width - len(v), 0) if self.left else (0, width - len(v)) for v in values]
                values = [pad(v, gap, value=fill)[None] for v, gap in zip(values, gaps, strict=True)]
            batch[name] = torch.cat(values)
        return batch

    def _encode(self, row):
        family, encode = self.family, tokenizer().encode
        prompt = [USER, *[IMAGE] * IMAGE_TOKENS.get(family, 0), *encode(f" {PROMPT}"), END, ASSISTANT]
        report = [*encode(f" {row['report']}"), END]
        joined = family not in ENCODER_DECODERS
        ids = torch.tensor(prompt + report * joined)
        labels = torch.tensor([-100] * len(prompt) * joined + report)
        pixels = torch.randn(1, 3, 16, 16, generator=torch.Generator().manual_seed(row["seed"]))
        pixels[:, 0] += row.get("redness", 0)
        if family == "vision_encoder_decoder":
            return {"pixel_values": pixels, "labels": labels}
        images = {
            "llava_next": {
                "pixel_values": torch.stack([pixels] * 2, 1),
                "image_sizes": torch.tensor([[16, 16]]),
            },
            "idefics3": {"pixel_values": pixels[None]},
            "paligemma": {"pixel_values": pixels, "token_type_ids": (labels != -100).long()},
            "gemma3": {"pixel_values": pixels, "token_type_ids": (ids == IMAGE).long()},
            "qwen2_5_vl": {
                "pixel_values": pixels.reshape(4, -1).repeat(1, 2),
                "image_grid_thw": torch.tensor([[1, 2, 2]]),
                "mm_token_type_ids": (ids == IMAGE).long(),
            },
        }.get(family, {"pixel_values": pixels} if family in IMAGE_TOKENS else {})
        return {"input_ids": ids, "attention_mask": torch.ones_like(ids), "labels": labels, **images}


def predicting_logits(family, model, batch):
    """[T, V] for a batch of one unpadded row: entry t predicts label t. Each family's layout is spelt out."""
    inputs = {name: value for name, value in batch.items() if name != "dloss_targets"}
    length = batch["labels"].shape[1]
    logits = model(**inputs).logits[0]
    # What GIT and the splicing model add lies before every scored position.
    return logits if family in ENCODER_DECODERS else pad(logits, (0, 0, 1, 0))[-length - 1 : -1]
