# Only fits a head to DINOv2-S's features of your photos. A later run computes the features of new photos alone.
extends: classify-small
train:
  epochs: 0
