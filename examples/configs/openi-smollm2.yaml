# A pretrained decoder with LoRA, on frozen DINOv2 features of chest X-rays. Run it as openi-small.yaml says.

concepts: chest-xray
text_column: findings
prompt: Findings

encoder: facebook/dinov2-small
pooling: quadrants
projector: aligned
feature_dropout: 0.1

decoder: HuggingFaceTB/SmolLM2-135M-Instruct
lora_dropout: 0.0
reading_warmup_steps: 200

num_train_epochs: 2
# Small batches waste little on padding, which decides the time on a CPU.
per_device_train_batch_size: 2
gradient_accumulation_steps: 4
learning_rate: 7.0e-4
warmup_steps: 0.1
weight_decay: 0.01
logging_steps: 20
save_steps: 50
