"""Finds pictures that were resized or saved again, by a perceptual hash. The time grows as that of a sort."""

import math
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from kfvision.images import Pixels

_SIDE, _FREQUENCIES = 32, 16
_COSINES = np.cos(np.outer(np.arange(_FREQUENCIES), np.arange(_SIDE) + 0.5) * np.pi / _SIDE).astype(np.float32)
_GREY = np.array([0.299, 0.587, 0.114], np.float32)
_MEAN = np.full(_SIDE**2, 1 / _SIDE**2, np.float32)
_FLAT = 2.0  # grey levels; the hash of a blank picture is noise

_MOST_BITS_APART, _MOST_LEVELS_APART, _MOST_SHAPE_APART = 32, 6, 3
_SORTS, _NEIGHBOURS = 16, 4


def fingerprint(pixels: Pixels) -> bytes | None:
    """256 signs of low frequencies, the mean colour, and the shape. None for a picture too small or plain to tell."""
    height, width, _ = pixels.shape
    if min(height, width) < _SIDE // 2:
        return None
    picture = Image.fromarray(pixels).resize((_SIDE, _SIDE), Image.Resampling.BILINEAR, reducing_gap=1.5)
    small = np.asarray(picture, np.float32)
    if (grey := small @ _GREY).std() < _FLAT:
        return None
    spectrum = _COSINES @ grey @ _COSINES.T
    colour = (_MEAN @ small.reshape(-1, 3)).tolist()
    shape = min(255, max(0, 128 + 50 * math.log(width / height)))
    lower_median = np.sort(spectrum, axis=None)[spectrum.size // 2 - 1]
    return np.packbits(spectrum > lower_median).tobytes() + bytes([*map(round, colour), round(shape)])


def similar_pairs(fingerprints: Sequence[bytes]) -> NDArray[np.int64]:
    """(count, 2) positions. Each is compared with its neighbours in sorts by different parts of the hash."""
    table = np.frombuffer(b"".join(fingerprints), np.uint8).reshape(-1, 36)
    hashes, traits = table[:, :32].copy(), table[:, 32:].astype(np.int16)
    limits, pairs = [_MOST_LEVELS_APART] * 3 + [_MOST_SHAPE_APART], [np.zeros((0, 2), np.int64)]
    for start in range(0, 32, 32 // _SORTS):
        order = np.argsort(hashes.take(range(start, start + 8), 1, mode="wrap").view(">u8")[:, 0], kind="stable")
        ordered = hashes[order].view(np.uint64)
        for gap in range(1, _NEIGHBOURS + 1):
            (near,) = np.nonzero(np.bitwise_count(ordered[gap:] ^ ordered[:-gap]).sum(1) <= _MOST_BITS_APART)
            found = np.stack([order[near], order[near + gap]], 1)
            pairs.append(np.sort(found[(abs(traits[found[:, 0]] - traits[found[:, 1]]) <= limits).all(1)], 1))
    joined = np.concatenate(pairs)
    return np.stack(np.divmod(np.unique(joined[:, 0] * len(table) + joined[:, 1]), max(1, len(table))), 1)
