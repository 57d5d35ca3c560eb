"""Decides from evidence whether a model becomes the champion."""
