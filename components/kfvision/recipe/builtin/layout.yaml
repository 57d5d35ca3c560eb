# Trains LGT-Net from a pretrained ResNet-50 on your panoramas, on a GPU.
task: layout
model:
  name: resnet50.tv2_in1k
  pretrained: true
  walls: manhattan
train:
  epochs: 300
  batch_size: 6
optimizer:
  name: Adam
  lr: 1e-4
schedule:
  warmup_steps: 50
validation:
  every_epochs: 5
select:
  step: best
