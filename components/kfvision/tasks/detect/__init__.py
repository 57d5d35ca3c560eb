"""Object detection with Salience-DETR. Its label formats, which keypoints shares, are in tasks/objects/formats.py."""
