# The same with a ResNet-18, a narrow transformer and small panoramas, on two CPU cores.
extends: layout
model:
  name: resnet18.a1_in1k
  frozen_stages: 1
  blocks: 4
  heads: 4
  hidden: 256
  window: 8
data:
  size: 128
augment:
  max_stretch: 1.4
  max_gamma: 1.5
train:
  max_steps: 800
  batch_size: 6
optimizer:
  lr: 0.001
  clip_norm: 1
validation:
  every_steps: 100
checkpoint:
  every_steps: 100
