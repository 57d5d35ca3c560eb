# Fine-tunes the last two stages of a pretrained ResNet-18 on your photos, on two CPU cores.
extends: classify
model:
  name: resnet18.a1_in1k
  trained_stages: 2
data:
  size: 160
train:
  epochs: 4
  batch_size: 32
optimizer:
  lr: 0.002
schedule:
  warmup_epochs: 0.5
checkpoint:
  every_steps: 100
