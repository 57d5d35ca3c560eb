"""Frees what no registered model and no recent run needs."""
