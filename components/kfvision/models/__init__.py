"""Plain torch modules, and where their published weights come from."""
