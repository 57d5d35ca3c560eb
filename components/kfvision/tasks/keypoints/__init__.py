"""Keypoints with FastPose. Its label formats, which detection shares, are in tasks/objects/formats.py."""
