"""Finds pictures and videos that were resized or saved again.

Fingerprints say which are worth decoding. Of those, thumbnails say which few each one is compared with, so the
thousands of scenes of a fixed camera take no more than a few comparisons each. Only the pixels confirm a copy.
"""

import hashlib
import math
from collections.abc import Iterator, Mapping, Sequence
from functools import cache, lru_cache
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from kfvision.data.duplicates.fingerprints import SURELY_ALIKE_BITS, rough_fingerprint, similarity_groups
from kfvision.data.duplicates.likeness import Decoded, picture_mismatch, video_mismatch
from kfvision.data.duplicates.pictures import FingerprintedPicture
from kfvision.storage.parallel import requests_in_order

Rows = NDArray[np.int64]
_LEAF = 4096  # up to this many are all compared
_TREES = 6
_CHUNK = 1024

_THUMBNAIL = 16
_COARSER_COLOURS = np.array([1, 3, 3], np.uint8)  # JPEG keeps brightness far better
_MOST_LEVELS_APART = 20  # in any cell of two copies' thumbnails
_NEIGHBOURS = 16
_MOST_MISSES = 2
_MOST_LEADERS_APART = 1.5  # a blurred copy may fit several scenes, and must not make them copies of each other


class Copies(NamedTuple):
    confirmed: dict[bytes, list[bytes]]  # a key of `wanted`, and the keys of `among` that it is a copy of
    unconfirmed: set[bytes]  # keys of `wanted` that only look like a picture whose pixels are not at hand


class _Thumbnail(NamedTuple):
    cells: NDArray[np.uint8]
    digest: bytes | None  # of a still picture's pixels
    area: int
    fingerprint: bytes


def copy_sets(pictures: Mapping[bytes, FingerprintedPicture]) -> list[list[bytes]]:
    """The keys of each picture that is there more than once. A copy of a copy is one too."""
    keys = sorted(pictures)
    everyone = np.ones(len(keys), bool)
    sets = _Search([pictures[key] for key in keys], everyone, everyone).run()
    return [[keys[at] for at in one] for one in sets]


def find_copies(wanted: Mapping[bytes, FingerprintedPicture], among: Mapping[bytes, FingerprintedPicture]) -> Copies:
    """The two may be in different stored forms. A key that is in both is a copy of itself."""
    pictures = {**among, **wanted}
    keys = sorted(pictures)
    is_wanted, is_among = (np.array([key in side for key in keys], bool) for side in (wanted, among))
    search = _Search([pictures[key] for key in keys], is_wanted, is_among)
    confirmed = {key: [key] for key in wanted if key in among}
    for one in search.run():
        theirs = [keys[at] for at in one if is_among[at]]
        if theirs:
            confirmed |= {keys[at]: theirs for at in one if is_wanted[at]}
    return Copies(confirmed, {keys[at] for at in search.doubtful()} - confirmed.keys())


class _Search:
    """For copies of the wanted pictures. Pictures are known by their places in the list."""

    def __init__(
        self, pictures: Sequence[FingerprintedPicture], is_wanted: NDArray[np.bool], is_among: NDArray[np.bool]
    ) -> None:
        self._pictures, self._is_wanted, self._is_among = pictures, is_wanted, is_among
        self._thumbnails: dict[int, _Thumbnail | None] = {}

    def run(self) -> list[list[int]]:
        if not self._is_wanted.any() or not self._is_among.any():
            return []
        seen = self._candidates()
        places = list(seen)
        kinds = [2 * thumbnail.area.bit_length() + int(self._is_among[at]) for at, thumbnail in seen.items()]
        clustering = _Clustering([self._pictures[at] for at in places], list(seen.values()), kinds)
        sets = clustering.sets_from([row for row, at in enumerate(places) if self._is_wanted[at]])
        return sorted(sorted(places[row] for row in one) for one in sets)

    def doubtful(self) -> list[int]:
        """The wanted pictures with a close look-alike, where the pixels of either were not at hand."""
        is_unseen = np.zeros(len(self._pictures), bool)
        is_unseen[[at for at, thumbnail in self._thumbnails.items() if thumbnail is None]] = True
        if not is_unseen.any():
            return []
        group = similarity_groups([picture.fingerprint for picture in self._pictures], SURELY_ALIKE_BITS)
        meets_unseen = np.isin(group, group[self._is_among & is_unseen])
        meets_any = np.isin(group, group[self._is_among])
        return list(np.flatnonzero(self._is_wanted & (meets_unseen | (is_unseen & meets_any))))

    def _candidates(self) -> dict[int, _Thumbnail]:
        # A video's fingerprint is of its motion, and so is mostly noise where little moves.
        unmarked = [at for at, picture in enumerate(self._pictures) if not picture.fingerprint or picture.frames]
        marks = [picture.fingerprint for picture in self._pictures]
        for at, thumbnail in self._thumbnails_at(unmarked).items():
            marks[at] = marks[at] or thumbnail.fingerprint
        group = similarity_groups(marks)
        has_both = np.isin(group, group[self._is_wanted]) & np.isin(group, group[self._is_among])
        return self._thumbnails_at(
            sorted({*unmarked, *np.flatnonzero(has_both & (np.bincount(group)[group] > 1)).tolist()})
        )

    def _thumbnails_at(self, places: Sequence[int]) -> dict[int, _Thumbnail]:
        """A picture whose pixels are not at hand is left out."""
        new = [at for at in places if at not in self._thumbnails]
        self._thumbnails.update(
            zip(new, requests_in_order(_thumbnail_of, (self._pictures[at] for at in new)), strict=True)
        )
        found = {at: self._thumbnails[at] for at in places}
        return {at: thumbnail for at, thumbnail in found.items() if thumbnail}


class _Clustering:
    """Joins copies into sets, in rounds. The largest picture of a set stands for it; one that has grown looks again."""

    def __init__(
        self, pictures: Sequence[FingerprintedPicture], thumbnails: Sequence[_Thumbnail], kinds: Sequence[int]
    ) -> None:
        """Pictures of one kind, by size and side, were perhaps saved alike. Smaller ones have lower numbers."""
        from scipy.cluster.hierarchy import DisjointSet  # slow to load, and an unchanged run needs none of it

        self._kinds = np.array(kinds)
        self._pictures, self._areas = pictures, [thumbnail.area for thumbnail in thumbnails]
        self._thumbnails = np.array([thumbnail.cells for thumbnail in thumbnails])
        self._decoded = lru_cache(maxsize=8)(lambda at: _decoded(pictures[at]))
        self._mismatch = cache(self._compare)
        self._sets, self._largest = DisjointSet(range(len(pictures))), list(range(len(pictures)))  # by a set's root
        first_with = dict[bytes, int]()
        for at, thumbnail in enumerate(thumbnails):
            if thumbnail.digest:
                self._merge(at, first_with.setdefault(thumbnail.digest, at))

    def sets_from(self, asking: Sequence[int]) -> list[set[int]]:
        while asking:
            asking = [at for at, near in self._neighbours(asking) if self._join(at, near[near >= 0])]
        return [one for one in self._sets.subsets() if len(one) > 1]

    def _neighbours(self, asking: Sequence[int]) -> Iterator[tuple[int, NDArray[np.int64]]]:
        """Other kinds are searched apart: scenes that share the flaws of one saving are nearer than their originals.

        Small pictures go first, so that a blurred copy joins the picture that it is most like.
        """
        asked = np.unique([self._leader(at) for at in asking])
        leaders = np.unique([self._leader(at) for at in range(len(self._pictures))])
        for kind in np.unique(self._kinds[asked]):
            some, is_alike = asked[self._kinds[asked] == kind], self._kinds[leaders] == kind
            for among in (leaders[~is_alike], leaders[is_alike]):
                yield from zip(some.tolist(), nearest(self._thumbnails, some, among, _NEIGHBOURS), strict=True)

    def _join(self, at: int, neighbours: NDArray[np.int64]) -> bool:
        has_grown, misses = False, 0
        for other in self._likeliest(at, neighbours):
            if self._sets.connected(at, other):
                continue
            leaders = sorted((self._leader(at), self._leader(other)))
            if self._mismatch(*sorted((at, other))) <= 1 and self._mismatch(*leaders) <= _MOST_LEADERS_APART:
                self._merge(at, other)
                has_grown = True
            else:
                misses += 1
                if misses == _MOST_MISSES:
                    break
        return has_grown

    def _likeliest(self, at: int, neighbours: NDArray[np.int64]) -> list[int]:
        """By the largest difference, since saving changes all cells a little, and an object changes a few much."""
        if self._pictures[at].frames:  # with one frame more or less, a copy's thumbnail is of other moments
            return list(map(int, neighbours))
        apart = abs(self._thumbnails[neighbours].astype(np.int16) - self._thumbnails[at]).max(1)
        return [int(neighbours[one]) for one in np.argsort(apart, kind="stable") if apart[one] <= _MOST_LEVELS_APART]

    def _compare(self, at: int, other: int) -> float:
        if self._pictures[at].frames or self._pictures[other].frames:
            return video_mismatch(self._pictures[at], self._pictures[other])
        first, second = self._decoded(at), self._decoded(other)
        return picture_mismatch(first, second) if first and second else math.inf

    def _leader(self, at: int) -> int:
        return int(self._largest[self._sets[at]])

    def _merge(self, at: int, other: int) -> None:
        largest = max(self._leader(at), self._leader(other), key=lambda one: (self._areas[one], one))
        self._sets.merge(at, other)
        self._largest[self._sets[at]] = largest


def _decoded(picture: FingerprintedPicture) -> Decoded | None:
    pixels = picture.pixels()
    return None if pixels is None else Decoded.of(picture, pixels)


def _thumbnail_of(picture: FingerprintedPicture) -> _Thumbnail | None:
    pixels = picture.pixels()
    if pixels is None:
        return None
    small = Image.fromarray(pixels).resize((_THUMBNAIL, _THUMBNAIL), Image.Resampling.BILINEAR)
    cells = np.asarray(small.convert("YCbCr")) // _COARSER_COLOURS
    digest = None if picture.frames else hashlib.sha256(repr(pixels.shape).encode() + pixels.tobytes()).digest()
    area = math.prod(picture.source_size or pixels.shape[:2])
    return _Thumbnail(cells.ravel(), digest, area, picture.fingerprint or rough_fingerprint(pixels))


def nearest(points: NDArray[np.uint8], asked: Rows, among: Rows, count: int) -> Rows:
    """For each row in `asked`, the nearest `count` other rows in `among`. -1 fills the places that are left.

    Many points are first halved again and again along random directions. One tree may part two neighbours, but
    hardly all do. The seed is fixed, so the answer follows from the arguments.
    """
    found, distances = np.full((len(asked), count), -1), np.full((len(asked), count), np.inf, np.float32)
    random = np.random.RandomState(0)
    for _ in range(1 if min(len(asked), len(among)) <= _LEAF else _TREES):
        for places, leaf in _leaves(points, asked, np.arange(len(asked)), among, random):
            for few in _chunks(places):
                for rows in _chunks(leaf):
                    _keep_nearer(found, distances, few, rows, _distances(points, asked[few], rows))
    return np.where(np.isfinite(distances), found, -1)


def _leaves(
    points: NDArray[np.uint8], asked: Rows, places: Rows, among: Rows, random: np.random.RandomState
) -> Iterator[tuple[Rows, Rows]]:
    if min(len(places), len(among)) <= _LEAF:
        yield places, among
        return
    direction = random.choice(np.array([-1, 1], np.float32), points.shape[1])
    rows = np.concatenate([asked[places], among])
    along = np.concatenate([points[some] @ direction for some in _chunks(rows)])
    is_low = np.zeros(len(rows), bool)
    is_low[np.lexsort((rows, along))[: len(rows) // 2]] = True
    for side in (is_low, ~is_low):
        yield from _leaves(points, asked, places[side[: len(places)]], among[side[len(places) :]], random)


def _distances(points: NDArray[np.uint8], first: Rows, second: Rows) -> NDArray[np.float32]:
    """Squared. Whole numbers near the centre keep the sums of look-alikes exact, and so equal on every machine."""
    centre = points[second].mean(0).round().astype(np.float32)
    left, right = points[first] - centre, points[second] - centre
    squared: NDArray[np.float32] = np.square(left).sum(1)[:, None] + np.square(right).sum(1) - 2 * left @ right.T
    squared[first[:, None] == second] = np.inf
    return squared


def _keep_nearer(
    found: Rows, distances: NDArray[np.float32], places: Rows, rows: Rows, new: NDArray[np.float32]
) -> None:
    count = found.shape[1]
    best = np.argpartition(new, min(count, len(rows)) - 1, 1)[:, :count]
    new_rows, new = rows[best], np.take_along_axis(new, best, 1)
    new[(new_rows[:, :, None] == found[places, None]).any(2)] = np.inf  # an earlier tree found them
    both_rows, both = np.hstack([found[places], new_rows]), np.hstack([distances[places], new])
    order = np.lexsort((both_rows, both))[:, :count]
    found[places], distances[places] = np.take_along_axis(both_rows, order, 1), np.take_along_axis(both, order, 1)


def _chunks(rows: Rows) -> list[Rows]:
    return [rows[start : start + _CHUNK] for start in range(0, len(rows), _CHUNK)]
