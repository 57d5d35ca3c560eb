# Fine-tunes a pretrained ResNet-50 on your photos, on a GPU.
task: classify
model:
  name: resnet50.a1_in1k
  pretrained: true
data:
  size: 224
augment:
  min_area: 0.35
train:
  epochs: 15
  batch_size: 64
optimizer:
  lr: 0.0005
  weight_decay: 0.05
schedule:
  warmup_epochs: 1
