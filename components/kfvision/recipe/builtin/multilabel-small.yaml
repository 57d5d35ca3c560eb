# As classify-small, for photos that each have any number of labels, on two CPU cores.
extends: classify-small
task: multilabel
augment:
  min_area: 0.8  # a label holds for the whole photo, so a crop must keep nearly all of it
