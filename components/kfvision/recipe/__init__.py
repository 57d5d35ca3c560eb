"""The typed recipe: its schema, its YAML form, overrides, and the built-in recipes."""
