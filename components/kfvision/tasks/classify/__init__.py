"""Image classification: one class name for each image."""
