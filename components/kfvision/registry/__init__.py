"""MLflow: the connection, and one run for each training."""
