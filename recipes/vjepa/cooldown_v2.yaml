# V-JEPA 2's cool-down, on clips four times as long: a global batch of 3,072, here 512 devices of 6.
# Give data.train, and the main phase's output folder as model.init_from. Add `--model.image_size 384` for that variant.
# One difference: both encoders start from the exported average, with a new optimiser state.
max_steps: 12000
per_device_train_batch_size: 6
bf16: true
gradient_checkpointing: true

lr_scheduler_type: linear
learning_rate: 5.25e-4
final_learning_rate: 1.0e-6
warmup_steps: 100  # ours, for the new optimiser state
ipe_scale: 1.25
weight_decay: 0.04
ema_momentum: 0.99925
final_ema_momentum: 0.99925

data:
  train: videos.csv
  frame_rate: 4

model:
  init_from: runs/vjepa
  num_frames: 64

objective:
  name: vjepa
  masks: reference
  crop_scale: [0.3, 1.0]
  horizontal_flip: true
