"""Copies what differs, between any two of folder, S3 and OBS."""
