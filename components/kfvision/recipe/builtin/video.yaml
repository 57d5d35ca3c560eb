# Trains GloRe from a pretrained ResNet-50, inflated, on your videos, on a GPU.
task: video
model:
  name: resnet50.tv2_in1k
  pretrained: true
  average_places: true
data:
  frame_interval: 4
  test_clips: 5
  test_crops: 3
train:
  epochs: 40
  batch_size: 16
  balance: auto
optimizer:
  lr: 0.0004
  weight_decay: 0.05
  decay_biases: false
  groups:
    - {match: [stem, stages], lr_scale: 0.5}
schedule:
  warmup_epochs: 1
validation:
  every_epochs: 5
