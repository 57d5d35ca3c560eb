"""A trained model on its way out: the bundle, prediction, scores, the comparison, the registry and serving."""
