# SmolVLM with LoRA on chest X-rays, for one GPU. Run it as openi-small.yaml says.
# These settings have not been tuned, or run on a GPU.

concepts: chest-xray
text_column: findings

model: HuggingFaceTB/SmolVLM-256M-Instruct

num_train_epochs: 6
per_device_train_batch_size: 16
learning_rate: 5.0e-4
warmup_steps: 0.1
weight_decay: 0.01
bf16: true
dataloader_num_workers: 4
logging_steps: 20
