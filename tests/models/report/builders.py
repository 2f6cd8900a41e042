"""Tiny decoders and organ rows for the report model's tests."""

import numpy as np
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from dloss_hf.models.report.build import build_report_model
from dloss_hf.models.report.collator import ReportCollator
from dloss_hf.models.report.small_decoder import train_tokenizer

REPORTS = [
    ("liver", "The liver contains a simple cyst."),
    ("liver", "The liver is normal."),
    ("kidneys", "One kidney contains a stone. No hydronephrosis."),
    ("kidneys", "The kidneys are unremarkable."),
]
_LLAMA = {
    "hidden_size": 32,
    "intermediate_size": 32,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
}
FAMILIES = {
    "llama": _LLAMA,
    "qwen2": {**_LLAMA, "tie_word_embeddings": True},
    "gemma2": {**_LLAMA, "head_dim": 16, "final_logit_softcapping": 0.3},
    "gpt2": {"n_embd": 32, "n_layer": 1, "n_head": 2},
}


def organ_rows(counts=(3, 3, 3, 3), width=6):
    random = np.random.default_rng(0)
    return [
        {"organ": organ, "text": text, "features": random.normal(5, 2, (count, width)).astype(np.float32)}
        for (organ, text), count in zip(REPORTS, counts, strict=True)
    ]


def save_decoder(folder, family="llama", seed=0, **changes):
    tokenizer = train_tokenizer([text for _, text in REPORTS] * 2, 400)
    ids = {name: getattr(tokenizer, name) for name in ("pad_token_id", "bos_token_id", "eos_token_id")}
    settings = {**FAMILIES.get(family, _LLAMA), "vocab_size": len(tokenizer) + 1, **ids, **changes}
    torch.manual_seed(seed)
    AutoModelForCausalLM.from_config(AutoConfig.for_model(family, **settings)).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return str(folder)


def built(rows, **settings):
    torch.manual_seed(0)
    model, tokenizer = build_report_model(rows, **{"small_width": 32, "small_layers": 1, **settings})
    return model, ReportCollator(tokenizer, model.config)


def nudge(model):
    """Stands in for training: a new LoRA layer changes nothing, so losing it would go unseen."""
    with torch.no_grad():
        for weight in model.parameters():
            if weight.requires_grad:
                weight += 0.05 * torch.randn_like(weight)
    return model.eval()
