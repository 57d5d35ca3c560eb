"""Keypoints with FastPose, from the top down: one crop for each person, or whatever else has joints."""
