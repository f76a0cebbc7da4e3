# A classifier from random weights on the bundled sample of Fashion-MNIST: minutes on a CPU, with no network.
max_steps: 1000

data:
  train: sample:fashion-mnist

objective:
  name: classify
  horizontal_flip: true
  label_smoothing: 0.1
