# EgoHOD's B/16, on 16 GPUs: CLIP extended to four frames. Not trained here.
# Give --data.train with a table of video_id, start_second, end_second and text, and --data.root with the videos.
num_train_epochs: 15
per_device_train_batch_size: 128
gradient_accumulation_steps: 1
optim: adamw
learning_rate: 4.0e-5
lr_scheduler_type: constant
warmup_steps: 0
weight_decay: 0.01

data:
  media: video
  spread_frames: true

model:
  init_from: openai/clip-vit-base-patch16
  num_frames: 4
  # The published code trains with this, although OpenAI's weights were made with quick_gelu.
  hidden_act: gelu

objective:
  name: contrastive
  projection_dim: 512
  new_projections: true
  head_learning_rate_factor: 1
  learn_temperature: false
  crop_scale: [0.5, 1]
  # Turn this off if captions name a left or a right hand.
  horizontal_flip: true
