"""Finds pictures that look alike, by a perceptual hash. The time grows as that of a sort."""

import math
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from kfvision.media.images import Pixels

_SIDE, _FREQUENCIES = 32, 16
_COSINES = np.cos(np.outer(np.arange(_FREQUENCIES), np.arange(_SIDE) + 0.5) * np.pi / _SIDE).astype(np.float32)
_GREY = np.array([0.299, 0.587, 0.114], np.float32)
_MEAN = np.full(_SIDE**2, 1 / _SIDE**2, np.float32)
_FLAT = 2.0  # grey levels; the hash of a blank picture is noise

SURELY_ALIKE_BITS, _PERHAPS_ALIKE_BITS = 32, 80  # of 256; the hashes of two photos differ in about half
_MOST_LEVELS_APART = 12
_SORTS, _NEIGHBOURS = 16, 4


def fingerprint(pixels: Pixels) -> bytes | None:
    """256 signs of low frequencies, the mean colour, and the shape. None for a picture too small or plain to tell."""
    if min(pixels.shape[:2]) < _SIDE // 2:
        return None
    small = _shrunk(pixels)
    return None if (small @ _GREY).std() < _FLAT else _hash(small, pixels.shape)


def rough_fingerprint(pixels: Pixels) -> bytes:
    """The same of any picture, though its signs may be noise."""
    return _hash(_shrunk(pixels), pixels.shape)


def _shrunk(pixels: Pixels) -> NDArray[np.float32]:
    picture = Image.fromarray(pixels).resize((_SIDE, _SIDE), Image.Resampling.BILINEAR, reducing_gap=1.5)
    return np.asarray(picture, np.float32)


def _hash(small: NDArray[np.float32], size: tuple[int, ...]) -> bytes:
    spectrum = _COSINES @ (small @ _GREY) @ _COSINES.T
    colour = (_MEAN @ small.reshape(-1, 3)).tolist()
    shape = min(255, max(0, 128 + 50 * math.log(size[1] / size[0])))
    lower_median = np.sort(spectrum, axis=None)[spectrum.size // 2 - 1]
    return np.packbits(spectrum > lower_median).tobytes() + bytes([*map(round, colour), round(shape)])


def similarity_groups(fingerprints: Sequence[bytes | None], most_bits: int = _PERHAPS_ALIKE_BITS) -> NDArray[np.int64]:
    """A number for each, which those share that a chain of likenesses links."""
    from scipy.sparse import coo_array  # slow to load, and readers of shards need none of it
    from scipy.sparse.csgraph import connected_components

    marked, count = np.flatnonzero([bool(one) for one in fingerprints]), len(fingerprints)
    first, second = marked[similar_pairs([one for one in fingerprints if one], most_bits)].T
    links = coo_array((np.ones(len(first), bool), (first, second)), (count, count))
    return np.asarray(connected_components(links, directed=False)[1], np.int64)


def similar_pairs(fingerprints: Sequence[bytes], most_bits: int = SURELY_ALIKE_BITS) -> NDArray[np.int64]:
    """(count, 2) positions. Each is compared with its neighbours in sorts by different parts of the hash.

    The shapes are not compared, since a copy may have been stretched to a square.
    """
    table = np.frombuffer(b"".join(fingerprints), np.uint8).reshape(-1, 36)
    hashes, colours = table[:, :32].copy(), table[:, 32:35].astype(np.int16)
    pairs = [np.zeros((0, 2), np.int64)]
    for start in range(0, 32, 32 // _SORTS):
        order = np.argsort(hashes.take(range(start, start + 8), 1, mode="wrap").view(">u8")[:, 0], kind="stable")
        ordered = hashes[order].view(np.uint64)
        for gap in range(1, _NEIGHBOURS + 1):
            (near,) = np.nonzero(np.bitwise_count(ordered[gap:] ^ ordered[:-gap]).sum(1) <= most_bits)
            found = np.stack([order[near], order[near + gap]], 1)
            levels_apart = abs(colours[found[:, 0]] - colours[found[:, 1]]).max(1)
            pairs.append(np.sort(found[levels_apart <= _MOST_LEVELS_APART], 1))
    joined = np.concatenate(pairs)
    return np.stack(np.divmod(np.unique(joined[:, 0] * len(table) + joined[:, 1]), max(1, len(table))), 1)
