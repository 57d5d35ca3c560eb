"""Finds pictures and videos that were resized or saved again.

Fingerprints say which are worth decoding. Of those, thumbnails say which few each one is compared with, so the
thousands of scenes of a fixed camera take no more than a few comparisons each. Only the pixels confirm a copy.
"""

import hashlib
from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import Image
from scipy.cluster.hierarchy import DisjointSet

from kfvision.datasets.fingerprints import SURELY_ALIKE_BITS, crowds, rough_fingerprint
from kfvision.datasets.likeness import is_same_picture, is_same_video
from kfvision.datasets.neighbours import nearest
from kfvision.datasets.pictures import Picture, picture_of, stored_pictures
from kfvision.storage.parallel import requests_in_order

__all__ = ["Copies", "Picture", "copy_sets", "find_copies", "picture_of", "stored_pictures"]

_THUMBNAIL = 16
_MOST_LEVELS_APART = 24  # in any cell of two copies' thumbnails
_NEIGHBOURS = 16
_MOST_MISSES = 2


class Copies(NamedTuple):
    confirmed: dict[bytes, list[bytes]]  # a key of `wanted`, and the keys of `among` that it is a copy of
    unconfirmed: set[bytes]  # keys of `wanted` that only look like a picture whose pixels are not at hand


class _Glance(NamedTuple):
    thumbnail: NDArray[np.uint8]
    digest: bytes | None  # of a still picture's pixels
    area: int
    fingerprint: bytes


def copy_sets(pictures: Mapping[bytes, Picture]) -> list[list[bytes]]:
    """The keys of each picture that is there more than once. A copy of a copy is one too."""
    keys = sorted(pictures)
    everyone = np.ones(len(keys), bool)
    sets = _Search([pictures[key] for key in keys], everyone, everyone).run()
    return [[keys[at] for at in one] for one in sets]


def find_copies(wanted: Mapping[bytes, Picture], among: Mapping[bytes, Picture]) -> Copies:
    """The two may be in different stored forms. A key that is in both is a copy of itself."""
    pictures = {**among, **wanted}
    keys = sorted(pictures)
    is_wanted, is_among = (np.array([key in side for key in keys], bool) for side in (wanted, among))
    search = _Search([pictures[key] for key in keys], is_wanted, is_among)
    confirmed = {key: [key] for key in wanted if key in among}
    for one in search.run():
        if theirs := [keys[at] for at in one if is_among[at]]:
            confirmed |= {keys[at]: theirs for at in one if is_wanted[at]}
    return Copies(confirmed, {keys[at] for at in search.doubtful()} - confirmed.keys())


class _Search:
    """For copies of the wanted pictures. Pictures are known by their places in the list."""

    def __init__(self, pictures: Sequence[Picture], is_wanted: NDArray[np.bool], is_among: NDArray[np.bool]) -> None:
        self._pictures, self._is_wanted, self._is_among = pictures, is_wanted, is_among
        self._glances: dict[int, _Glance | None] = {}
        self._pixels = lru_cache(maxsize=32)(lambda at: pictures[at].pixels())

    def run(self) -> list[list[int]]:
        if not self._is_wanted.any() or not self._is_among.any():
            return []
        seen = self._candidates()
        sets, first_with = DisjointSet(seen), dict[bytes, int]()
        for at, glance in seen.items():
            if glance.digest:
                sets.merge(at, first_with.setdefault(glance.digest, at))
        self._join_copies(seen, sets)
        return sorted(sorted(one) for one in sets.subsets() if len(one) > 1)

    def doubtful(self) -> list[int]:
        """The wanted pictures with a close look-alike, where the pixels of either were not at hand."""
        is_unseen = np.zeros(len(self._pictures), bool)
        is_unseen[[at for at, glance in self._glances.items() if glance is None]] = True
        if not is_unseen.any():
            return []
        crowd = crowds([picture.fingerprint for picture in self._pictures], SURELY_ALIKE_BITS)
        meets_unseen = np.isin(crowd, crowd[self._is_among & is_unseen])
        meets_any = np.isin(crowd, crowd[self._is_among])
        return list(np.flatnonzero(self._is_wanted & (meets_unseen | (is_unseen & meets_any))))

    def _candidates(self) -> dict[int, _Glance]:
        # A video's fingerprint is of its motion, and so is mostly noise where little moves.
        unmarked = [at for at, picture in enumerate(self._pictures) if not picture.fingerprint or picture.frames]
        marks = [picture.fingerprint for picture in self._pictures]
        for at, glance in self._glance_at(unmarked).items():
            marks[at] = marks[at] or glance.fingerprint
        crowd = crowds(marks)
        has_both = np.isin(crowd, crowd[self._is_wanted]) & np.isin(crowd, crowd[self._is_among])
        return self._glance_at(
            sorted({*unmarked, *np.flatnonzero(has_both & (np.bincount(crowd)[crowd] > 1)).tolist()})
        )

    def _glance_at(self, places: Sequence[int]) -> dict[int, _Glance]:
        """Of those whose pixels are at hand."""
        new = [at for at in places if at not in self._glances]
        self._glances.update(zip(new, requests_in_order(_glance, (self._pictures[at] for at in new)), strict=True))
        return {at: glance for at in places if (glance := self._glances[at])}

    def _join_copies(self, seen: Mapping[int, _Glance], sets: DisjointSet) -> None:
        """In rounds. The largest picture of each set stands for it, and a set that has grown looks again."""
        places = np.array(list(seen), np.int64)
        thumbnails = np.array([glance.thumbnail for glance in seen.values()])
        asking, differing = [at for at in seen if self._is_wanted[at]], set[frozenset[int]]()
        while asking:
            largest = {sets[at]: at for at in sorted(seen, key=lambda at: seen[at].area)}
            asked = np.searchsorted(places, sorted({largest[sets[at]] for at in asking}))
            found = nearest(thumbnails, asked, np.searchsorted(places, sorted(largest.values())), _NEIGHBOURS)
            asking = []
            for row, neighbours in zip(asked, found, strict=True):
                at, misses = int(places[row]), 0
                for other in places[self._likeliest(at, thumbnails, row, neighbours)].tolist():
                    if sets.connected(at, other):
                        continue
                    if frozenset((at, other)) not in differing and self._are_copies(at, other):
                        sets.merge(at, other)
                        asking.append(at)
                    else:
                        differing.add(frozenset((at, other)))
                        misses += 1
                        if misses == _MOST_MISSES:
                            break

    def _likeliest(
        self, at: int, thumbnails: NDArray[np.uint8], row: int, neighbours: NDArray[np.int64]
    ) -> NDArray[np.int64]:
        """By the largest difference, since saving changes all cells a little, and an object changes a few much."""
        neighbours = neighbours[neighbours >= 0]
        if self._pictures[at].frames:  # with one frame more or less, a copy's thumbnail is of other moments
            return neighbours
        apart = abs(thumbnails[neighbours].astype(np.int16) - thumbnails[row]).max(1)
        order = np.argsort(apart, kind="stable")
        return neighbours[order[apart[order] <= _MOST_LEVELS_APART]]

    def _are_copies(self, at: int, other: int) -> bool:
        at, other = sorted((at, other))
        mine, theirs = self._pictures[at].frames, self._pictures[other].frames
        if mine or theirs:
            return bool(mine and theirs and is_same_video(mine, theirs))
        first, second = self._pixels(at), self._pixels(other)
        return first is not None and second is not None and is_same_picture(first, second)


def _glance(picture: Picture) -> _Glance | None:
    pixels = picture.pixels()
    if pixels is None:
        return None
    small = Image.fromarray(pixels).resize((_THUMBNAIL, _THUMBNAIL), Image.Resampling.BILINEAR)
    digest = None if picture.frames else hashlib.sha256(repr(pixels.shape).encode() + pixels.tobytes()).digest()
    area = pixels.shape[0] * pixels.shape[1]
    return _Glance(np.array(small).ravel(), digest, area, picture.fingerprint or rough_fingerprint(pixels))
