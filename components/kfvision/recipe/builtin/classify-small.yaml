# Fits a head to DINOv2-S's features of your photos, and then fine-tunes its last blocks, on two CPU cores.
extends: classify
model:
  name: vit_small_patch14_dinov2.lvd142m
  trained_stages: 3
data:
  size: 154
  decoder: draft
augment:
  drop_patches: 0.5  # for the same time, this learns more than smaller crops do
train:
  epochs: 2.5
  batch_size: 32
optimizer:
  lr: 0.00007  # a higher rate undoes what the probe knows of rare classes
schedule:
  warmup_epochs: 0.25
validation:
  every_epochs: 2.5
checkpoint:
  every_steps: 100
