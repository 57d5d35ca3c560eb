"""Python's own settings, for the processes that are ours."""

import atexit
import gc

_YOUNG_PER_FULL_COLLECTION = 1000  # Python's default is 10


def spare_full_collections() -> None:
    """torch, timm and MLflow make a million lasting objects. Searching them took two fifths of a start and an exit."""
    gc.set_threshold(*gc.get_threshold()[:2], _YOUNG_PER_FULL_COLLECTION)
    atexit.register(gc.freeze)
