"""`kfvision serve`: a model behind HTTP."""
