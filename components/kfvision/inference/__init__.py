"""A trained model in use: the bundle, prediction, scoring and export."""
