# Salience-DETR with a ResNet-50 on COCO 2017, as it was published (AP 50.0).
task: detect
model:
  name: resnet50.tv2_in1k
  pretrained: true
data:
  train_on_empty: false
  pool_size: 5  # one GPU's share of the published batch
  val_share: 0  # nothing is selected, and COCO's val acts as test
train:
  epochs: 12
  batch_size: 10  # five on each of two GPUs; the author gives 1.6e-4 as the rate for 16
  sync_bn: true
  cudnn_autotune: false  # the size changes with each batch
optimizer:
  lr: 1e-4
  weight_decay: 1e-4
  decay_biases: false
  decay_norms: false
  clip_norm: 0.1
  groups:
    - {match: [backbone, "*.offsets"], lr_scale: 0.1}
schedule:
  name: step
  milestones: [10]
  warmup_steps: 1000
  warmup_epochs: 1
  warmup_from: 0.001
checkpoint:
  every_steps: 2000
  keep: 5
log:
  every_steps: 50
