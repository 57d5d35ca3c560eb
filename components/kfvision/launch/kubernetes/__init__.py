"""Kubernetes: the chart's settings, the training job, its pods, and the checks before a run."""
