# I-JEPA on the bundled sample of Fashion-MNIST: minutes on a CPU, with no network.
data:
  train: sample:fashion-mnist

model:
  size: micro
  image_size: 28
  patch_size: 7

objective:
  name: ijepa
