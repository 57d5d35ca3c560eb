"""The stored image files that a plan cuts from."""

from collections.abc import Sequence
from typing import NamedTuple

from kfvision.datasets.samples import Split
from kfvision.loading.plan import Planned, View


class Picture(NamedTuple):
    file: bytearray
    raw_size: tuple[int, int] | None  # None if it is compressed
    views: Sequence[View]


def read_pictures(split: Split, planned: Sequence[Planned]) -> list[Picture]:
    """One for each image, or for each view of a video."""
    sizes = [row.sample.size if split.is_raw else None for row, _ in planned]
    if not split.is_video:
        files = split.read(row for row, _ in planned)
        return [Picture(file, size, plan.views) for file, size, (_, plan) in zip(files, sizes, planned, strict=True)]
    clips = split.read_frames((row, [view.frame for view in plan.views]) for row, plan in planned)
    return [
        Picture(file, size, (view,))
        for frames, size, (_, plan) in zip(clips, sizes, planned, strict=True)
        for file, view in zip(frames, plan.views, strict=True)
    ]
