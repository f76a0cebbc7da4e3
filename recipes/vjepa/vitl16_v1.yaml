# V-JEPA with a ViT-L/16, as published: a global batch of 3,072, here 128 devices of 24. Give data.train.
# On fewer devices, raise gradient_accumulation_steps to keep it.
# One difference: the original clips encoder and predictor separately, and only after the warm-up.
max_steps: 90000
per_device_train_batch_size: 24
bf16: true

start_learning_rate: 2.0e-4
learning_rate: 6.25e-4
final_learning_rate: 1.0e-6
warmup_steps: 12000
weight_decay: 0.04
final_weight_decay: 0.4
ema_momentum: 0.998
final_ema_momentum: 1.0
ipe_scale: 1.25
max_grad_norm: 10
eval_steps: 3000

data:
  train: videos.csv
  frame_stride: 4
  image_mean: [0.485, 0.456, 0.406]
  image_std: [0.229, 0.224, 0.225]

model:
  size: large
  image_size: 224
  patch_size: 16
  num_frames: 16
  tubelet_size: 2
  positions: sincos
  patch_initializer_range: 0.02
  scale_init_by_depth: false

objective:
  name: vjepa
  masks: reference
  mask_token_per_group: true
  standardize_targets: false
  crop_scale: [0.3, 1.0]
  horizontal_flip: true
  predictor_hidden_size: 384
  predictor_num_hidden_layers: 12
  predictor_num_attention_heads: 16
