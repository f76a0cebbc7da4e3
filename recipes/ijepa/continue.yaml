# Adapt the released I-JEPA ViT-H/14 to your own images. Give data.train. Our settings, untuned.
# It comes with no predictor, so a new one is trained first. For a small GPU, pass `--model.init_from facebook/dinov2-small`.
max_steps: 2000
gradient_checkpointing: true
ema_momentum: 0.998

data:
  train: photos/

model:
  init_from: facebook/ijepa_vith14_1k

objective:
  name: ijepa
