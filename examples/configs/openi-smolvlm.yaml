# SmolVLM with LoRA on chest X-rays, as in benchmarks/openi/swap_run.py. It needs no GPU.
# Run it as openi-small.yaml says. Add --bf16 on a GPU, or on a CPU with avx512_bf16.

concepts: chest-xray
text_column: findings
prompt: Findings?

model: HuggingFaceTB/SmolVLM-256M-Instruct
image_size: 256
image_cache: image-cache
lora_dropout: 0

num_train_epochs: 1
per_device_train_batch_size: 4
learning_rate: 2.0e-3
lr_scheduler_type: cosine
warmup_steps: 0
logging_steps: 10
