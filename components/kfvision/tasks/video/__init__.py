"""Video classification with GloRe."""
