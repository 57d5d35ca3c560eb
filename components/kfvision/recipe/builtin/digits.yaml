# A first run: scikit-learn's handwritten digits, from scratch, with nothing to download.
task: classify
model:
  name: test_resnet  # the smallest ResNet in timm
data:
  example: digits
  size: 32
  crop_share: 1
augment:
  min_area: 0.8
  flip: false
train:
  epochs: 15
  batch_size: 64
optimizer:
  lr: 0.005
  weight_decay: 0.05
schedule:
  warmup_epochs: 1
checkpoint:
  every_steps: 100
