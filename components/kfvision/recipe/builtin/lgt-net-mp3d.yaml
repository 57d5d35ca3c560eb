# LGT-Net with a ResNet-50 on MatterportLayout, as it was published (3D IoU 81.11).
task: layout
model:
  name: resnet50.tv_in1k
  pretrained: true
train:
  epochs: 1000
  batch_size: 6
  precision: fp32
optimizer:
  name: Adam
  lr: 1e-4
schedule:
  name: constant
select:
  step: best
checkpoint:
  every_steps: 2000
log:
  every_steps: 50
