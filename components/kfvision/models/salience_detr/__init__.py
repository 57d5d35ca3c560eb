"""Salience-DETR. Boxes are (cx, cy, w, h), as shares of the unpadded image."""
