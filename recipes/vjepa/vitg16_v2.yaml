# The main phase of V-JEPA 2 with a ViT-g/16, as published: a global batch of 3,072, here 128 devices of 24.
# Give data.train; the original draws Kinetics-710, SSv2 and HowTo100M with data.weights 0.335 0.100 0.565.
# With `--model.size large --model.num_attention_heads 16` it trains a ViT-L on the same schedule.
max_steps: 240000
per_device_train_batch_size: 24
bf16: true
gradient_checkpointing: true

lr_scheduler_type: constant
start_learning_rate: 1.0e-4
learning_rate: 5.25e-4
warmup_steps: 12000
weight_decay: 0.04
ema_momentum: 0.99925
final_ema_momentum: 0.99925
eval_steps: 6000

data:
  train: videos.csv
  frame_rate: 4
  image_mean: [0.485, 0.456, 0.406]
  image_std: [0.229, 0.224, 0.225]

model:
  size: giant
  num_attention_heads: 22
  image_size: 256
  patch_size: 16
  num_frames: 16
  tubelet_size: 2
  positions: rope
  patch_initializer_range: 0.02

objective:
  name: vjepa
  masks: reference
  standardize_targets: false
  crop_scale: [0.3, 1.0]
  horizontal_flip: true
  predictor_hidden_size: 384
  predictor_num_hidden_layers: 12
  predictor_num_attention_heads: 12
