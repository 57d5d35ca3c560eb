"""Multi-label classification: a sorted list of class names for each image, which may be empty."""
