"""Registered versions name `kfvision.release.serving` as their loader, so this path is part of a stored format."""
