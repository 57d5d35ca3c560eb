# The same with a frozen backbone, small images and few steps, on two CPU cores.
extends: detect-pretrained
model:
  freeze: ["*backbone*"]
  options: {dropout: 0}
data:
  size: 288
augment:
  min_scale: 0.8
  keep_aspect: true
train:
  epochs: 200
  max_steps: 160
optimizer:
  layer_decay: 0.02  # a transformer that learns faster soon overfits a few hundred photos
schedule:
  warmup_epochs: 0
  warmup_steps: 8
validation:
  every_steps: 80
checkpoint:
  every_steps: 80
