# FastPose with a ResNet-50 on COCO 2017, as MindSpore published it (AP 72.3 on true boxes).
task: keypoints
model:
  name: resnet50.tv_in1k
  pretrained: true
data:
  pixel_indices: true
  val_share: 0  # nothing is selected, and COCO's val acts as test
train:
  epochs: 270
  batch_size: 512
optimizer:
  name: Adam
  lr: 0.001
schedule:
  name: step
  milestones: [170, 200]
checkpoint:
  every_steps: 2000
log:
  every_steps: 50
