"""The one training loop and its parts. Workers know torchrun, and nothing of Kubeflow or MLflow."""
