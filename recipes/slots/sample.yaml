# Slots and a decoder for the bundled sample of Fashion-MNIST: minutes on a CPU, with no network.
# Unless --model.init_from names an encoder, I-JEPA pretrains a small one first.
max_steps: 1200

data:
  train: sample:fashion-mnist

objective:
  name: slots
  encoder_steps: 1500
