# LeJEPA on ImageNet-1k with the authors' recommended settings: a global batch of 512, here 8 devices of 64.
# The loss compares samples, so accumulation cannot stand in for devices.
num_train_epochs: 100
per_device_train_batch_size: 64
bf16: true

optim: adamw
learning_rate: 5.0e-4
final_learning_rate: 5.0e-7
weight_decay: 0.05
eval_steps: 2500

data:
  train: ILSVRC/imagenet-1k
  shrink_to: 0
  image_mean: [0.485, 0.456, 0.406]
  image_std: [0.229, 0.224, 0.225]

model:
  size: large
  image_size: 224
  patch_size: 14
  patch_initializer_range: 0.02
  drop_path_rate: 0.1
  whiten_patches: false
  whiten_features: false

objective:
  name: lejepa
  sigreg_weight: 0.05
  sigreg_slices: 1024
  num_global_views: 2
  patch_dropout: 0
  crop_scale: [0.3, 1.0]
  num_local_views: 6
  local_size: 98
  local_crop_scale: [0.05, 0.3]
  horizontal_flip: true
  color_distortion: 0.5  # Theirs varies saturation half as much.
  gaussian_blur: true
  solarize: true
  projector_hidden_size: 2048
  projector_output_size: 512
