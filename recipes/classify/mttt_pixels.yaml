# MTTT's pixel benchmark on ImageNet-1k: 50,176 tokens of one pixel each, and four steps of inner SGD.
# The global batch is 1,024, here 8 devices of 4 with 32 passes.
# Unlike theirs: exact GELU, and no margin is cut off for evaluation.
num_train_epochs: 90
per_device_train_batch_size: 4
gradient_accumulation_steps: 32
gradient_checkpointing: true
bf16: true

optim: adamw
learning_rate: 1.0e-3
warmup_steps: 10000
weight_decay: 0.1  # Their 1e-4 is not multiplied by the peak learning rate.
max_grad_norm: 1
eval_steps: 5000

data:
  train: ILSVRC/imagenet-1k
  shrink_to: 0
  image_mean: 0.5
  image_std: 0.5
  knn_query_size: 50000

model:
  size: tiny
  image_size: 224
  patch_size: 1
  learned_positions: true
  whiten_patches: false
  mixer: mttt
  mttt_steps: 4
  mttt_sgd: true

objective:
  name: classify
  pre_logits: true
  crop_scale: [0.08, 1.0]
