"""All that is kept in MLflow: a run for each training, and a model's versions, aliases and files."""
