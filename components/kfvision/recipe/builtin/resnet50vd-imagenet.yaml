# ResNet-50-vd on ImageNet-1k from scratch, as PaddleClas published it (top-1 79.12).
extends: resnet50-imagenet
model:
  name: resnet50-vd
train:
  epochs: 200
optimizer:
  weight_decay: 7e-5
schedule:
  name: cosine
  milestones: []
loss:
  label_smoothing: 0.1
mix:
  mixup_alpha: 0.2
