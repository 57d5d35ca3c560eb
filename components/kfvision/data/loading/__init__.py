"""A prepared dataset to batches: the sample plan, and the two loaders that execute it."""
