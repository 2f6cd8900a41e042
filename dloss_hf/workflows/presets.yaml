# The six set-ups of arXiv 2610.30980, by the source of each value:
#   paper     the authors' configs (github.com/gmum/DLoss)
#   upstream  the backbone's own repository; that the paper used these is not confirmed
#   ours      not published, so chosen here and not tuned
# Sizes and spacings are X Y Z in RAS order.

all:
  paper:
    recipe: paper
    tau: 8.0
    organ_rows: true
    lora_dropout: 0.05
    lora_targets: [q_proj, k_proj, v_proj, o_proj, gate_proj, up_proj, down_proj]
  ours:
    concepts: abdominal-ct
    prompt: "Write the findings for the {organ}."
    crop: organ
    feature_dtype: float16
    learning_rate: 2.0e-4
    num_train_epochs: 3
    per_device_train_batch_size: 4
    gradient_accumulation_steps: 4

merlin:
  feature_shape: [490, 2048]
  paper:
    decoder: StanfordAIMI/RadLLaMA-7b
    lora_r: 512
    lora_alpha: 16
    lora_dropout: 0.1
    lora_targets: [q_proj, v_proj]
    lambda_pos: 0.001
    lambda_neg: 0.0005
  upstream:
    encoder: merlin
    projector: linear
    spacing: [1.5, 1.5, 3.0]
    window: [-1000, 1000]
    value_range: [0, 1]
    volume_size: [224, 224, 160]
  ours: {}

fvlm:
  feature_shape: [1232, 768]
  paper:
    decoder: Qwen/Qwen2.5-0.5B
    lora_r: 16
    lora_alpha: 32
    lambda_pos: 0.001
    lambda_neg: 0.00025
  upstream:
    spacing: [1.0, 1.0, 3.0]
    window: [-1150, 350]
    value_range: [0, 1]
    volume_size: [352, 256, 112]
  ours:
    encoder: features
    projector: resampler
    resampler_tokens: 64

hlip:
  feature_shape: [2745, 768]
  paper:
    decoder: Qwen/Qwen2.5-0.5B
    lora_r: 16
    lora_alpha: 32
    lambda_pos: 0.001
    lambda_neg: 0.00025
  upstream:
    spacing: [1.0, 1.0, 3.0]
    window: [-1150, 350]
    value_range: [0, 1]
    volume_size: [336, 336, 112]
  ours:
    encoder: features
    projector: resampler
    resampler_tokens: 64

btb3d:
  feature_shape: [31744, 18]
  paper:
    decoder: meta-llama/Llama-3.1-8B-Instruct
    lora_r: 128
    lora_alpha: 256
    lambda_pos: 0.001
    lambda_neg: 0.00025
  upstream:
    spacing: [0.75, 0.75, 1.5]
    window: [-1000, 1000]
    value_range: [-1, 1]
    volume_size: [512, 512, 241]
    learning_rate: 2.0e-5
  ours:
    encoder: features
    # Upstream's MLP gives the decoder all 31,744 vectors, which an organ row would pay for each time.
    projector: resampler
    resampler_tokens: 128

spectre:
  # One vector for the scan and one for each 128 x 128 x 64 block, so the count varies.
  feature_shape: [19, 1080]
  paper:
    decoder: Qwen/Qwen2.5-0.5B
    lora_r: 16
    lora_alpha: 32
    lambda_pos: 0.01
    lambda_neg: 0.005
  upstream:
    encoder: spectre
    spacing: [0.5, 0.5, 1.0]
    window: [-1000, 1000]
    value_range: [-1000, 1000]
  ours:
    projector: mlp

radfm:
  feature_shape: [4096, 768]
  paper:
    # The paper says MedLLaMA-13B; the Hub id is our reading of that.
    decoder: chaoyi-wu/MedLLaMA_13B
    lora_r: 16
    lora_alpha: 32
    lambda_pos: 0.01
    lambda_neg: 0.01
  upstream:
    projector: resampler
    resampler_tokens: 32
  ours:
    encoder: features
    # Upstream has no window: it scales each volume by its own least and greatest value.
    window: [-1024, 3071]
    value_range: [0, 1]
