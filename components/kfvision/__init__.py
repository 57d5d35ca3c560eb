"""Labelled images in, a registered and servable model out."""

__version__ = "0.1.0"
