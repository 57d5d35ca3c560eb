"""Labelled files to a prepared dataset: listing, decoding, splits, audit, shards and the manifest."""
