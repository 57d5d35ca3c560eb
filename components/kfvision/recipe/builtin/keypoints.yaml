# Trains FastPose from a pretrained ResNet-50 on your keypoints, on a GPU.
task: keypoints
model:
  name: resnet50.tv2_in1k
  pretrained: true
loss:
  exact_peaks: true
train:
  epochs: 100
  batch_size: 32
optimizer:
  name: Adam
  lr: 0.001
schedule:
  warmup_steps: 100
validation:
  every_epochs: 5
select:
  step: best
