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
  max_steps: 260
schedule:
  warmup_steps: 20
validation:
  every_steps: 130
checkpoint:
  every_steps: 130
