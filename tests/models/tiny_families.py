"""Tiny random vision-language models of several families, with processors where Pillow is enough."""

import transformers as hf

from dloss_hf.models.tiny_tokenizer import train_tokenizer

TEXTS = ["The lungs are clear.", "There is a small pleural effusion.", "Describe the image."]
SHAPE = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
VISION = {**SHAPE, "image_size": 16, "patch_size": 8}
TEXT = {**SHAPE, "num_key_value_heads": 2, "vocab_size": 400}
SMALL_IMAGES = {"size": {"height": 16, "width": 16}}


def tokenizer():
    return train_tokenizer(TEXTS)


def model(family):
    hf.set_seed(0)
    llama, clip = {**TEXT, "model_type": "llama"}, {**VISION, "model_type": "clip_vision_model"}
    image_token = tokenizer().convert_tokens_to_ids("<image>")
    configs = {
        "llava": lambda: hf.LlavaConfig(vision_config=clip, text_config=llama),
        "llava_next": lambda: hf.LlavaNextConfig(vision_config=clip, text_config=llama),
        "idefics3": lambda: hf.Idefics3Config(
            vision_config=VISION, text_config={**llama, "pad_token_id": 0}, pad_token_id=0
        ),
        "gemma3": lambda: hf.Gemma3Config(
            vision_config=VISION, text_config={**TEXT, "head_dim": 8}, mm_tokens_per_image=4
        ),
        "paligemma": lambda: hf.PaliGemmaConfig(
            vision_config={**VISION, "model_type": "siglip_vision_model"},
            text_config={**TEXT, "model_type": "gemma", "head_dim": 8, "vocab_size": 1600},
            projection_dim=16,
            hidden_size=16,
            image_token_index=image_token,
        ),
        "qwen2_5_vl": lambda: hf.Qwen2_5_VLConfig(
            vision_config={**SHAPE, "depth": 1, "num_heads": 2, "out_hidden_size": 16}, text_config=TEXT
        ),
        "blip2": lambda: hf.Blip2Config(
            vision_config=VISION,
            qformer_config={**SHAPE, "encoder_hidden_size": 16},
            text_config={**TEXT, "model_type": "opt", "ffn_dim": 32, "word_embed_proj_dim": 16},
            num_query_tokens=3,
            image_token_index=image_token,
        ),
        "git": lambda: hf.GitConfig(vision_config=VISION, **TEXT),
    }
    return hf.AutoModelForImageTextToText.from_config(configs[family]())


def processor(family):
    text = tokenizer()
    text.bos_token = "<user>"
    if family == "blip2":
        return hf.Blip2Processor(hf.BlipImageProcessorPil(**SMALL_IMAGES), text, num_query_tokens=3)
    images = hf.SiglipImageProcessorPil(**SMALL_IMAGES)
    images.image_seq_length = 4
    return hf.PaliGemmaProcessor(images, text)
