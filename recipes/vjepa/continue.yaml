# Adapt the released V-JEPA 2 ViT-L, with its predictor, to your own videos. Give data.train. Our settings, untuned.
# For a small GPU, pass `--model.init_from facebook/dinov2-small`.
max_steps: 2000
gradient_checkpointing: true
ema_momentum: 0.998

data:
  train: videos/

model:
  init_from: facebook/vjepa2-vitl-fpc64-256
  num_frames: 16

objective:
  name: vjepa
  horizontal_flip: true
