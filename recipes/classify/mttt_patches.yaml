# MTTT's patch benchmark on ImageNet-1k: MTTT-MLP in a ViT-S/16, with a global batch of 1,024 (here 8 devices of 128).
# For its other columns, pass --model.mttt_inner_model linear, --model.mixer attention, or --model.mixer linear with
# or without --model.linear_feature_map identity.
# Unlike theirs: exact GELU, I-JEPA's sin-cos table, torchvision's set of RandAugment operations, and no margin is cut
# off for evaluation.
num_train_epochs: 90
per_device_train_batch_size: 128
bf16: true

optim: adamw
learning_rate: 1.0e-3
warmup_steps: 10000
weight_decay: 0.1  # Their 1e-4 is not multiplied by the peak learning rate.
max_grad_norm: 1
eval_steps: 5000

data:
  train: ILSVRC/imagenet-1k
  shrink_to: 0
  image_mean: 0.5
  image_std: 0.5
  knn_query_size: 50000

model:
  size: small
  image_size: 224
  patch_size: 16
  whiten_patches: false
  mixer: mttt

objective:
  name: classify
  pre_logits: true
  crop_scale: [0.08, 1.0]
  horizontal_flip: true
  randaugment_ops: 2
  randaugment_magnitude: 10
  mixup_alpha: 0.2
