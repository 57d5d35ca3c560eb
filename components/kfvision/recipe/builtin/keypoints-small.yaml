# The same with a ResNet-18 and small crops, on two CPU cores.
extends: keypoints
model:
  name: resnet18.a1_in1k
data:
  size: 128
  width: 96
augment:
  scale: 0.15
  rotation: 15
loss:
  sigma: 1.5
train:
  epochs: 400
  max_steps: 600
  batch_size: 16
optimizer:
  lr: 0.002
validation:
  every_steps: 200
select:
  step: last
checkpoint:
  every_steps: 200
