# LeJEPA on the bundled sample of Fashion-MNIST: minutes on a CPU, with no network.
data:
  train: sample:fashion-mnist

objective:
  name: lejepa
