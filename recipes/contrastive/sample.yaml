# Generated clips of moving Fashion-MNIST images, and generated captions: minutes on a CPU.
# It downloads the text encoder, which is 90 MB.
max_steps: 300
per_device_train_batch_size: 64

data:
  train: sample:moving-fashion

model:
  size: nano
  image_size: 28
  patch_size: 7
  num_frames: 4
  initializer_range: 0.08

objective:
  name: contrastive
  text_model: sentence-transformers/all-MiniLM-L6-v2
  crop_scale: [1, 1]
  prompts: something moving {}
