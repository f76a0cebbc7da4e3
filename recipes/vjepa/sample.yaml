# V-JEPA on generated clips of Fashion-MNIST images, labelled by the way that they move: minutes on a CPU, with no network.
max_steps: 2400
per_device_train_batch_size: 32
learning_rate: 2.5e-3
# With 0.99 and above, the features still follow the garment more than its motion when the run ends.
ema_momentum: 0.97
final_ema_momentum: 0.99

data:
  train: sample:moving-fashion

model:
  size: micro
  image_size: 28
  patch_size: 7
  num_frames: 4
  # With the published 0.02, some seeds do not pick up the motion within the run.
  initializer_range: 0.08

objective:
  name: vjepa
  mask_ratio: 0.35
