# The same with a ResNet-18 and small frames, led by what moves, on two CPU cores.
extends: video
model:
  name: resnet18.a1_in1k
  frozen_stages: 2
  flat_stages: 2
data:
  size: 96
  frame_interval: 6
  test_clips: 3
  test_crops: 1
  levels: clip
  fade_still: 0.9
augment:
  max_zoom: 1.3
  max_stretch: 1.1
  hls: [0, 0, 0]
  noise: 0
train:
  epochs: 15
  max_steps: 400
  batch_size: 8
optimizer:
  lr: 0.001
checkpoint:
  every_steps: 100
