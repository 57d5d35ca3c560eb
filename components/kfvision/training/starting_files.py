"""The files that hold a training's starting weights, and their check against the hash in the training's id."""

import hashlib
from collections.abc import Iterable

from kfvision.release.bundle import FILES, TRAINED_KEYS, WEIGHTS
from kfvision.storage import Store
from kfvision.storage.formats import Damaged
from kfvision.training.folder import StartingWeights

COPIES = "copies/"

_COPIED_FILES = {
    "file": (WEIGHTS,),
    "bundle": FILES,
    "checkpoint": (WEIGHTS, TRAINED_KEYS),
    "resume": (WEIGHTS, TRAINED_KEYS),
}


def sha256_of_copy(contents: Iterable[bytes]) -> str:
    return hashlib.sha256(b"".join(hashlib.sha256(content).digest() for content in contents)).hexdigest()


def is_whole(start: StartingWeights, weights: Store) -> bool:
    try:
        if start.key.startswith(COPIES):
            folder = weights.child(start.key).parent()
            return sha256_of_copy(map(folder.read, _COPIED_FILES[start.kind])) == start.sha256
        return hashlib.sha256(weights.read(start.key)).hexdigest() == start.sha256
    except OSError:
        return False


def check_is_whole(start: StartingWeights, weights: Store) -> None:
    if not is_whole(start, weights):
        raise Damaged(
            f"The starting weights {weights.uri_of(start.key)} are damaged or missing. "
            f"Run the same command again: it takes them anew from {start.source}."
        )
