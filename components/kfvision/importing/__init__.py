"""An original author's checkpoint as a bundle, for `kfvision import`."""
