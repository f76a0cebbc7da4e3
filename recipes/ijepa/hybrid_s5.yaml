# I-JEPA with three S5 layers to each of attention, in FlaxDiff's sizes. It has no published result. Give data.train.
num_train_epochs: 100
per_device_train_batch_size: 64

lr_scheduler_type: constant
learning_rate: 1.0e-3
warmup_steps: 0
ema_momentum: 0.996

data:
  train: photos/
  image_mean: 0.5
  image_std: 0.5

model:
  size: small
  image_size: 128
  patch_size: 16
  layer_norm_eps: 1.0e-5
  mixer: s5
  mixer_pattern: "3:1"

objective:
  name: ijepa
  masks: rectangles
  loss: l2
  standardize_targets: false
  crop_scale: [1, 1]
  predictor_hidden_size: 192
  predictor_num_hidden_layers: 6
  predictor_num_attention_heads: 6
