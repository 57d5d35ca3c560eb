# Trains Salience-DETR from a pretrained ResNet-50 on your boxes, on a GPU.
extends: salience-detr-coco
data:
  train_on_empty: true
  pool_size: null
  val_share: 0.1
train:
  epochs: 36
  batch_size: 4
schedule:
  name: cosine
  milestones: []
select:
  step: best
checkpoint:
  every_steps: 500
  keep: 2
  best_by: [ap, ap50]
log:
  every_steps: 10
