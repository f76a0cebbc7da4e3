# The sizes and settings of Semanticist's released L prior. Not trained here.
# Give --data.train, and --objective.tokenizer with a slots export of at least 32 slots. The published batch is 2,048.
num_train_epochs: 400
per_device_train_batch_size: 256
optim: adamw
adam_beta2: 0.95
base_learning_rate: 1.0e-4
lr_scheduler_type: constant
warmup_steps: 0.25
weight_decay: 0.05
max_grad_norm: 1
ema_momentum: 0.999
final_ema_momentum: 0.999

objective:
  name: prior
  num_slots: 32
  hidden_size: 1024
  num_hidden_layers: 24
  num_attention_heads: 16
  head_hidden_size: 1536
  head_layers: 12
  views: ten_crop
  latent_cache: runs/latents
  guidance: 6
  sampling_steps: 250
