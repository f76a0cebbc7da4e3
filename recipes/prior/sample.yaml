# A prior over the slots of recipes/slots/sample.yaml, which must have run: minutes on a CPU, with no network.
max_steps: 600

data:
  train: sample:fashion-mnist

objective:
  name: prior
  tokenizer: runs/slots
  latent_cache: runs/latents
