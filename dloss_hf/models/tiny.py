"""A tiny LLaVA with random weights and a tokenizer of its own, built without a download."""

from collections.abc import Iterable
from pathlib import Path

import transformers
from transformers import (
    CLIPVisionConfig,
    LlamaConfig,
    LlavaConfig,
    LlavaForConditionalGeneration,
    LlavaProcessor,
    set_seed,
)

from dloss_hf.models.tiny_tokenizer import train_tokenizer

_CHAT_TEMPLATE = (
    "{% for message in messages %}<{{ message.role }}>{% for part in message.content %}"
    "{% if part.type == 'image' %}<image>{% else %} {{ part.text }}{% endif %}{% endfor %}<end>{% endfor %}"
    "{% if add_generation_prompt %}<assistant>{% endif %}"
)


def save_tiny_model(folder: Path, texts: Iterable[str], *, image_size: int, seed: int) -> None:
    """Saves a model and processor that `AutoModelForImageTextToText` and `AutoProcessor` load."""
    tokenizer = train_tokenizer(texts)
    patch_size = image_size // 3
    shape = {"hidden_size": 64, "intermediate_size": 128, "num_attention_heads": 4}
    config = LlavaConfig(
        vision_config=CLIPVisionConfig(
            **shape, num_hidden_layers=1, image_size=image_size, patch_size=patch_size
        ),
        text_config=LlamaConfig(
            **shape,
            num_hidden_layers=2,
            vocab_size=len(tokenizer),
            bos_token_id=None,
            eos_token_id=tokenizer.eos_token_id,
            pad_token_id=tokenizer.pad_token_id,
        ),
        image_token_index=tokenizer.convert_tokens_to_ids("<image>"),
        vision_feature_layer=-1,
    )
    set_seed(seed)
    LlavaForConditionalGeneration(config).save_pretrained(folder)
    # Transformers 4 has the Pillow one under the plain name.
    image_processor = getattr(transformers, "CLIPImageProcessorPil", None) or transformers.CLIPImageProcessor
    LlavaProcessor(
        image_processor=image_processor(size={"shortest_edge": image_size}, crop_size=image_size),
        tokenizer=tokenizer,
        patch_size=patch_size,
        num_additional_image_tokens=1,
        vision_feature_select_strategy="default",
        chat_template=_CHAT_TEMPLATE,
    ).save_pretrained(folder)
