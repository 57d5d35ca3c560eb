"""Finds pictures and videos that are copies of each other, though resized or saved again."""
