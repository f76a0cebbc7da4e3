# Distils the demo's encoder into a small ResNet, on the bundled sample of Fashion-MNIST, with no network.
# First make that teacher: hf-jepa train --config recipes/lejepa/sample.yaml --output_dir runs/teacher
max_minutes: 3

data:
  train: sample:fashion-mnist

objective:
  name: distill
  teacher: runs/teacher
