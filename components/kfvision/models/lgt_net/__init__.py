"""LGT-Net: from a panorama to the distance of the walls in each direction, and the height of the ceiling."""
