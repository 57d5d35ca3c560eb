# The same with a ResNet-18, a narrow transformer and small images, on two CPU cores.
extends: detect
model:
  name: resnet18.a1_in1k
  width: 128
  heads: 4
  hidden: 256
  layer_shares: [1, 0.6]
  attending: 60
  fusion_blocks: 1
  decoder_layers: 2
  queries: 100
  detections: 100
data:
  size: 192
augment:
  min_scale: 0.8
  keep_aspect: true
loss:
  denoising: 30
train:
  epochs: 200
  max_steps: 1500
optimizer:
  lr: 0.0005
  groups:
    - {match: [backbone, "*.offsets"], lr_scale: 0.3}
schedule:
  warmup_epochs: 0
  warmup_steps: 50
validation:
  every_steps: 150
checkpoint:
  every_steps: 150
