"""Room layout from one panorama, with LGT-Net."""
