"""The chart's MLflow server: its login, its volume and its backups."""
