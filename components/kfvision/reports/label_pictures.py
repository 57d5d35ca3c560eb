"""Small pictures of stored samples with their labels drawn. They come from the shards, which is what training reads."""

import base64
import io
from collections.abc import Mapping, Sequence
from contextlib import closing
from functools import partial
from typing import NamedTuple

from PIL import Image

from kfvision.data.prepared.audit import KeptSample
from kfvision.data.prepared.shard_reader import ShardReader
from kfvision.data.prepared.shards import Geometry, Stored
from kfvision.data.prepared.snapshot import Snapshot
from kfvision.data.prepared.stored_form import StoredForm, raw_pixels, read_stored_frames
from kfvision.errors import without_secrets
from kfvision.media import VIDEOS
from kfvision.media.images import UnreadableImage, read_image
from kfvision.reports.account import one_line
from kfvision.storage.parallel import read_each
from kfvision.storage.records import Damaged
from kfvision.tasks.protocol import Task

LONGEST_TEXT = 200

# The width and height that each is fitted into.
_PLAIN, _MARKED, _FRAME = (136, 136), (480, 360), (160, 120)
_LARGEST = 660, 480  # of what a task gives back
_FRAMES, _GAP = 4, 2


class LabelPicture(NamedTuple):
    path: str
    group: str
    caption: str = ""
    jpeg_base64: str = ""  # empty if the sample could not be read
    fault: str = ""


def is_shown_large(task: Task) -> bool:
    return _has_marks(task) or task.medium is VIDEOS


def draw_samples(
    task: Task, snapshot: Snapshot, samples: Sequence[KeptSample], pixels: Mapping[bytes, Stored | str]
) -> dict[bytes, LabelPicture]:
    """By key. A sample that cannot be read or drawn has a `fault`, and stops nothing."""
    pool, form = snapshot.workspace.shards(snapshot.form.id), snapshot.form
    room = _FRAME if form.is_video else _MARKED if _has_marks(task) else _PLAIN
    held = [stored for sample in samples if isinstance(stored := pixels[sample.key], Stored)]
    with closing(ShardReader(pool, caches=False)) as reader:
        frames = read_each(pool, partial(_read_frames, reader, form, room), held)
    return {
        sample.key: _draw(task, sample, own_frames, _scale(stored.sizes, room))
        for sample, stored, own_frames in zip(samples, held, frames, strict=True)
    }


def _has_marks(task: Task) -> bool:
    return type(task).label_picture is not Task.label_picture


def _scale(sizes: Geometry, room: tuple[int, int]) -> float:
    """From the source's pixels, in which labels are given, to the picture's."""
    return min(room[0] / sizes.source_width, room[1] / sizes.source_height)


def _read_frames(reader: ShardReader, form: StoredForm, room: tuple[int, int], stored: Stored) -> list[Image.Image]:
    """An image, or frames from all over a video, fitted into the room. A damaged shard gives none."""
    sizes, scale = stored.sizes, _scale(stored.sizes, room)
    size = max(1, round(sizes.source_width * scale)), max(1, round(sizes.source_height * scale))

    def fitted(file: bytearray) -> Image.Image:
        pixels = raw_pixels(file, (sizes.height, sizes.width)) if form.encoding == "raw" else read_image(bytes(file))
        return Image.fromarray(pixels).resize(size, Image.Resampling.BILINEAR, reducing_gap=2)

    try:
        if not form.is_video:
            return [fitted(reader.read(stored.position))]
        read = partial(reader.read_part, stored.position)
        numbers = sorted({round(place * (sizes.frames - 1) / (_FRAMES - 1)) for place in range(_FRAMES)})
        # One by one, since a single read would take all that lies between them.
        return [fitted(*read_stored_frames(read, sizes.frames, [number])) for number in numbers]
    except (Damaged, UnreadableImage):
        return []


def _draw(task: Task, sample: KeptSample, frames: list[Image.Image], scale: float) -> LabelPicture:
    picture = LabelPicture(one_line(sample.path, LONGEST_TEXT), one_line(sample.group or "", LONGEST_TEXT))
    if not frames:
        return picture._replace(fault="Its shard is damaged. Run prepare again, which stores it anew.")
    try:
        picture = picture._replace(caption=one_line(task.describe_label(sample.label), LONGEST_TEXT))
        content = _as_jpeg([task.label_picture(frame.copy(), sample.label, scale) for frame in frames])
    except Exception as error:  # a user's own task may raise anything
        cause = one_line(without_secrets(repr(error)), LONGEST_TEXT)
        picture = picture._replace(fault=f"The task's label_picture or describe_label failed: {cause}")
        content = _as_jpeg(frames)
    return picture._replace(jpeg_base64=base64.b64encode(content).decode())


def _as_jpeg(frames: Sequence[Image.Image]) -> bytes:
    """Side by side."""
    width, height = frames[0].size
    strip, file = Image.new("RGB", (len(frames) * (width + _GAP) - _GAP, height), "white"), io.BytesIO()
    for place, frame in enumerate(frames):
        strip.paste(frame, (place * (width + _GAP), 0))
    strip.thumbnail(_LARGEST)
    strip.save(file, "JPEG", quality=80, subsampling=0)  # subsampling would wash out thin coloured lines
    return file.getvalue()
