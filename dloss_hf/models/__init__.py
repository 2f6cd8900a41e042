"""Loading models, LoRA, prompts, generation, and the projector + decoder report model."""
