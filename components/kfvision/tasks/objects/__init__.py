"""What detection and keypoints share: label formats (see formats.py), COCO's metrics, and drawing.

A label is `{"objects": [...]}`. An object has a `label`, a `box` as x1, y1, x2, y2 in the upright image's pixels, and
perhaps `area`, `crowd`, `difficult` and `joints`. Those are the labelled ones by name, as x, y, visibility and sigma.
"""
