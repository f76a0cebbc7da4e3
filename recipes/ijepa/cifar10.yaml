# I-JEPA on CIFAR-10, sized for one GPU. The paper has no CIFAR-10 run: these settings are ours, and untuned.
num_train_epochs: 300
per_device_train_batch_size: 256
learning_rate: 1.0e-3
weight_decay: 0.04
final_weight_decay: 0.4
ema_momentum: 0.996
eval_steps: 2500

data:
  train: uoft-cs/cifar10

model:
  size: tiny
  image_size: 32
  patch_size: 4

objective:
  name: ijepa
  masks: blocks
  crop_scale: [0.3, 1.0]
  horizontal_flip: true
