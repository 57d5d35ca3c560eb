# Fine-tunes a whole detector from the Hugging Face hub on your boxes, on a GPU.
task: detect
model:
  name: hf-hub:facebook/detr-resnet-50
  pretrained: true
  keep_bn_statistics: true
data:
  val_share: 0.1
train:
  epochs: 30
  batch_size: 4
  cudnn_autotune: false  # the size changes with each batch
optimizer:
  lr: 1e-3  # of the class rows, which may be new
  layer_decay: 0.1  # so 1e-4 for the transformer and 1e-5 for the backbone
  weight_decay: 1e-4
  decay_biases: false
  decay_norms: false
  clip_norm: 0.1
schedule:
  name: cosine
  warmup_steps: 200
  warmup_epochs: 1
select:
  step: best
checkpoint:
  best_by: [ap, ap50]
