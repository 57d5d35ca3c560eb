# GloRe with a ResNet-50 on Kinetics-400, as it was published (clip top-1 68.0) if you give it the 2D start.
task: video
model:
  name: glore-resnet50  # `kfvision import` turns the authors' resnet50-lite.pth into a file for model.pretrained
data:
  stored_size: 288
  val_share: 0  # nothing is selected, and Kinetics' val acts as test
  max_bad: 0.25  # many of its videos are gone
train:
  epochs: 400
  epoch_share: 0.25
  batch_size: 64
  precise_bn_batches: 200
optimizer:
  name: SGD
  lr: 0.05
  options: {nesterov: true}
  weight_decay: 1e-4
  decay_biases: false
  groups:
    - {match: "*.spatial", lr_scale: 0.5}
schedule:
  name: step
  unit: samples
  milestones: [10800000, 15600000, 20400000]
  warmup_steps: 1500
  warmup_from: 0.1
checkpoint:
  every_steps: 2000
log:
  every_steps: 50
