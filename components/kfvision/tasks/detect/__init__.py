"""Object detection with Salience-DETR."""
