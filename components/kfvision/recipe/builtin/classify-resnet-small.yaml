# Fine-tunes the last two stages of a pretrained ResNet-18 on your photos, on two CPU cores.
extends: classify-resnet
model:
  name: resnet18.a1_in1k
  trained_stages: 2
  keep_bn_statistics: true
  zero_head: true
data:
  size: 160
  decoder: draft
augment:
  size_share: 0.8  # a random crop enlarges objects, so the model also suits the larger size of prediction
train:
  epochs: auto
  batch_size: 32
optimizer:
  lr: 0.001
  momentum: 0.7  # so few steps cannot wait for more
  norm_lr_scale: 10
  head_lr_scale: 10
schedule:
  name: linear
  warmup_epochs: 0.14
checkpoint:
  every_steps: 100
