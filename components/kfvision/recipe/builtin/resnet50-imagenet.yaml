# ResNet-50 on ImageNet-1k from scratch, as PaddleClas published it (top-1 76.5).
task: classify
model:
  name: resnet50
  options: {zero_init_last: false}  # timm's default is not in the published run
data:
  size: 224
  stored_size: 512  # small crops need the detail; few ImageNet files are larger
  val_share: 0  # nothing is selected, and ImageNet's val acts as test
train:
  epochs: 120
  batch_size: 256
optimizer:
  name: SGD
  lr: 0.1
  momentum: 0.9
  weight_decay: 1e-4
schedule:
  name: step
  milestones: [30, 60, 90]
checkpoint:
  every_steps: 5000
log:
  every_steps: 100
