"""The user's data as it lies: its files, archives and splits."""
