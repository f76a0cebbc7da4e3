# I-JEPA with a ViT-H/14 on ImageNet-1k, as published: a global batch of 2,048, here 16 devices of 128.
# On fewer devices, raise gradient_accumulation_steps to keep it.
num_train_epochs: 300
per_device_train_batch_size: 128
bf16: true

start_learning_rate: 2.0e-4
learning_rate: 1.0e-3
final_learning_rate: 1.0e-6
warmup_steps: 0.1333  # 40 of 300 epochs
weight_decay: 0.04
final_weight_decay: 0.4
ema_momentum: 0.996
final_ema_momentum: 1.0
eval_steps: 2500

data:
  train: ILSVRC/imagenet-1k
  shrink_to: 0
  image_mean: [0.485, 0.456, 0.406]
  image_std: [0.229, 0.224, 0.225]

model:
  size: huge
  image_size: 224
  patch_size: 14
  patch_initializer_range: 0.02

objective:
  name: ijepa
  masks: reference
  standardize_targets: false
  crop_scale: [0.3, 1.0]
  predictor_hidden_size: 384
  predictor_num_hidden_layers: 12
  predictor_num_attention_heads: 16
