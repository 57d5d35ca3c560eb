"""Overlapping tiles of a large image, and how their boxes become the image's. All is in the source's pixels."""

import math
from collections.abc import Sequence
from itertools import pairwise, product
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from kfvision.data.loading.plan import Region
from kfvision.tasks.detect.boxes import overlaps

MOST_TILES = 1000

_SAME_OBJECT = 0.5  # IoU, within what both tiles see
_AT_THE_EDGE = 0.01  # of a tile's side


class Boxes(NamedTuple):
    corners: NDArray[np.float64]  # x1, y1, x2, y2
    scores: NDArray[np.float64]
    classes: NDArray[np.int64]


class Tiling(NamedTuple):
    side: int
    overlap: float  # the least share of a tile that its neighbour sees too

    def count(self, size: Sequence[int]) -> int:
        return math.prod(map(self._count_along, size))

    def tile_size(self, size: Sequence[int]) -> tuple[int, int]:
        return min(self.side, size[0]), min(self.side, size[1])

    def regions(self, size: Sequence[int]) -> list[Region]:
        """Row by row, all of one size, and evenly spread from edge to edge."""
        height, width = self.tile_size(size)
        return [Region(top, left, height, width) for top, left in product(*map(self._starts, size))]

    def centres_in_each(self, corners: NDArray[np.float64], size: Sequence[int]) -> NDArray[np.int64]:
        """How many of the boxes have their centre in each tile."""
        centres, tiles = (corners[:, :2] + corners[:, 2:]) / 2, _corners(self.regions(size))[:, None]
        return np.asarray(((tiles[..., :2] <= centres) & (centres <= tiles[..., 2:])).all(2).sum(1))

    def boxes_in_each(self, corners: NDArray[np.float64], size: Sequence[int]) -> NDArray[np.int64]:
        """How many of the boxes reach into each tile."""
        tiles = _corners(self.regions(size))[:, None]
        return np.asarray(((tiles[..., :2] < corners[:, 2:]) & (corners[:, :2] < tiles[..., 2:])).all(2).sum(1))

    def merge(self, found: Sequence[Boxes], size: Sequence[int]) -> Boxes:
        """`found` has each tile's boxes. Gives one box for each object, the best first.

        An object gets the box of the tile that shows it furthest from a cut, or the box around its pieces if every
        tile cuts it. One that only tiles at its far side have found is dropped: the nearest tile saw it better.
        """
        tiles, cores = _corners(self.regions(size)), self._cores(size)
        cuts = np.where(tiles == (0, 0, size[1], size[0]), np.inf * np.array([-1, -1, 1, 1]), tiles)
        corners, scores, classes = (np.concatenate(part) for part in zip(*found, strict=True))
        tile_of = np.repeat(range(len(found)), [len(one.scores) for one in found])

        objects = _objects(_links(found, tiles), tile_of)
        around = np.tile([np.inf, np.inf, -np.inf, -np.inf], (len(corners), 1))
        np.minimum.at(around[:, :2], objects, corners[:, :2])
        np.maximum.at(around[:, 2:], objects, corners[:, 2:])
        around = around[objects]

        centres, own = (around[:, :2] + around[:, 2:]) / 2, cores[tile_of]
        is_wanted = np.isin(objects, objects[((own[:, :2] <= centres) & (centres < own[:, 2:])).all(1)])
        room = ((around - cuts[tile_of]) * (1, 1, -1, -1)).min(1)
        is_whole = room > _AT_THE_EDGE * self.side
        # Of each object, the first in this order: those that are whole by their room, then pieces by their score.
        order = np.lexsort((-np.where(is_whole, room, scores), ~is_whole))
        chosen = order[np.unique(objects[order], return_index=True)[1]]
        chosen = chosen[is_wanted[chosen]]
        chosen = chosen[np.argsort(-scores[chosen], kind="stable")]
        return Boxes(np.where(is_whole[:, None], corners, around)[chosen], scores[chosen], classes[chosen])

    def _count_along(self, whole: int) -> int:
        return 1 + max(0, math.ceil((whole - self.side) / math.floor(self.side * (1 - self.overlap))))

    def _starts(self, whole: int) -> list[int]:
        count = self._count_along(whole)
        return [(whole - self.side) * number // max(1, count - 1) for number in range(count)]

    def _cores(self, size: Sequence[int]) -> NDArray[np.float64]:
        """The part of the plane that is nearer to each tile than to any other."""
        spans = []
        for whole in size:
            starts = np.array(self._starts(whole))
            borders = [-np.inf, *(starts[:-1] + self.side + starts[1:]) / 2, np.inf]
            spans.append(list(pairwise(borders)))
        return np.array([(left, top, right, bottom) for (top, bottom), (left, right) in product(*spans)])


def _corners(regions: Sequence[Region]) -> NDArray[np.float64]:
    return np.array([(left, top, left + width, top + height) for top, left, height, width in regions], float)


def _links(found: Sequence[Boxes], tiles: NDArray[np.float64]) -> list[tuple[int, int]]:
    """Pairs of boxes from two tiles that seem to be one object, the surest first. Boxes count through all tiles."""
    firsts, links = np.cumsum([0, *(len(one.scores) for one in found)]), list[tuple[float, int, int]]()
    low, high = np.maximum(tiles[:, None, :2], tiles[:, :2]), np.minimum(tiles[:, None, 2:], tiles[:, 2:])
    for one, other in np.argwhere(np.triu((low < high).all(2), 1)):
        bounds = np.tile(low[one, other], 2), np.tile(high[one, other], 2)
        ours, theirs = found[one], found[other]
        alike = overlaps(ours.corners.clip(*bounds), theirs.corners.clip(*bounds))
        alike *= ours.classes[:, None] == theirs.classes
        rows, columns = np.nonzero(alike > _SAME_OBJECT)
        sureness = alike[rows, columns] * ours.scores[rows] * theirs.scores[columns]
        links += zip(-sureness, rows + firsts[one], columns + firsts[other], strict=True)
    return [(one, other) for _, one, other in sorted(links)]


def _objects(links: Sequence[tuple[int, int]], tile_of: NDArray[np.int64]) -> NDArray[np.int64]:
    """A number for each box's object. Two boxes of one tile stay two objects, since the model told them apart."""
    objects = np.arange(len(tile_of))
    members = {box: {int(tile): box} for box, tile in enumerate(tile_of)}
    for one, other in links:
        kept, joining = int(objects[one]), int(objects[other])
        if members[kept].keys().isdisjoint(members[joining]):
            objects[list(members[joining].values())] = kept
            members[kept] |= members.pop(joining)
    return objects
