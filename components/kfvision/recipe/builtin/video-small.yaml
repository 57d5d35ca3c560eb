# The published network, narrow and short, on small maps of what moves. For few clips and two CPU cores.
extends: video
model:
  name: glore-resnet50
  pretrained: false
  options: {width: 16, blocks: [1, 1]}  # a deeper one learns the recordings by heart
data:
  size: 32
  stored_size: 48
  encoding: raw  # in dark footage, JPEG's noise would look like motion
  motion_only: true
  frame_interval: 8
  test_clips: 3
  test_crops: 1
augment:
  max_zoom: 1.3
  max_stretch: 1.1
  hls: [0, 0, 0]
  noise: 0
loss:
  label_smoothing: 0.2
train:
  epochs: 45
  max_steps: 600
optimizer:
  lr: 0.004
  weight_decay: 0.3
  groups: []
checkpoint:
  every_steps: 100
