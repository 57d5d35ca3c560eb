"""Frees what is provably ours and provably unused."""
