# Fits a head to DINOv2-B's features of your photos, and then fine-tunes all of it, on a GPU.
task: classify
model:
  name: vit_base_patch14_reg4_dinov2.lvd142m
  pretrained: true
  probe: true
  mean_of_patches: true
data:
  size: 224
augment:
  min_area: 0.35
train:
  epochs: 10
  batch_size: 64
  balance: auto
optimizer:
  lr: 0.0001
  layer_decay: 0.75
  weight_decay: 0.05
  decay_biases: false
  decay_norms: false
  clip_norm: 1
schedule:
  warmup_epochs: 1
