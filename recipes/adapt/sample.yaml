# Adapts DINOv2-small, a download of 88 MB, to the bundled sample of Fashion-MNIST.
max_minutes: 10
model:
  init_from: facebook/dinov2-small
objective:
  name: adapt
