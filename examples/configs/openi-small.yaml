# A small decoder, trained from scratch on frozen DINOv2 features of chest X-rays. It needs no GPU.
#
#   dloss-hf train --config examples/configs/openi-small.yaml --data reports.csv --output-dir run
#   dloss-hf generate --model run --data reports.csv --out run/test.jsonl
#
# Add --recipe cross-entropy for the baseline, and --features DIR to embed once for several runs.

concepts: chest-xray
text_column: findings
prompt: Findings

encoder: facebook/dinov2-small
pooling: quadrants
projector: aligned
feature_dropout: 0.2

decoder: small
small_width: 128
small_layers: 2

num_train_epochs: 8
per_device_train_batch_size: 16
learning_rate: 3.0e-3
warmup_steps: 0.1
weight_decay: 0.01
logging_steps: 100
