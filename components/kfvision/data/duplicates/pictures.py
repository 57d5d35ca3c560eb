"""A sample as the search for copies sees it: its fingerprint, and a way to get its pixels."""

import re
from collections.abc import Callable, Collection, Iterator, Mapping
from functools import partial
from typing import NamedTuple

import numpy as np
from PIL import Image

from kfvision.data.duplicates.fingerprints import fingerprint
from kfvision.data.prepared.shard_reader import ShardReader
from kfvision.data.prepared.shards import Catalog, Geometry, Stored
from kfvision.data.prepared.stored_form import ReadPart, StoredForm, read_stored_frames, store_video
from kfvision.media.images import Pixels, read_image, starts_like_image
from kfvision.storage import Store
from kfvision.workspace import Workspace

_POOL_INDEX = re.compile(r"([0-9a-f]{20})/[0-9a-f]{20}\.parquet")
Size = tuple[int, int]  # height and width


class Frames(NamedTuple):
    length: int
    read: Callable[[int], Pixels]
    form_id: str  # lengths compare only within one stored form


class FingerprintedPicture(NamedTuple):
    fingerprint: bytes | None
    pixels: Callable[[], Pixels | None]  # None if they are not at hand. Of a video: four frames, one below the other
    frames: Frames | None = None  # of a video
    source_size: Size | None = None  # the more it was shrunk, the smaller the differences that can be told


def pictures_in(pool: Store, held: Mapping[bytes, Stored]) -> dict[bytes, FingerprintedPicture]:
    """Their pixels raise an error if a shard is damaged."""
    reader = ShardReader(pool, caches=False)
    return {key: _stored_picture(reader, stored, pool.name) for key, stored in held.items()}


def stored_pictures(
    workspace: Workspace, keys: Collection[bytes], prefer: str | None = None
) -> dict[bytes, FingerprintedPicture]:
    """Those of the keys that any pool holds, in any stored form. `prefer` is the id of the pool to try first."""
    found, lacking = dict[bytes, FingerprintedPicture](), set(keys)
    if not lacking:
        return found
    for name in _pool_ids(workspace, prefer):
        pool = workspace.shards(name)
        held = {key: one for key, one in Catalog(pool, len(lacking)).find(lacking).items() if isinstance(one, Stored)}
        found |= pictures_in(pool, held)
        lacking -= held.keys()
        if not lacking:
            break
    return found


def _pool_ids(workspace: Workspace, first: str | None) -> Iterator[str]:
    """The others are looked for only if that one will not do, since it takes a listing of all shards."""
    if first:
        yield first
    indexes = (_POOL_INDEX.fullmatch(entry.key) for entry in workspace.store.child("shards").walk())
    yield from sorted({index[1] for index in indexes if index and index[1] != first})


def picture_of(content: bytes, form: StoredForm) -> FingerprintedPicture:
    """For a source file that is in no pool. It holds all of a video's stored frames. Raises `UnreadableImage`."""
    if form.is_video:
        clip = store_video(content, form)

        def read_part(start: int, length: int, _: object) -> bytearray:
            return bytearray(clip.content[start : start + length])

        return _clip_picture(clip.fingerprint, clip.geometry, read_part, form.id)
    image = Image.fromarray(read_image(content))
    pixels = np.asarray(image.resize(form.size_for(image.height, image.width)[::-1], Image.Resampling.BILINEAR))
    return FingerprintedPicture(
        fingerprint(pixels), partial(read_image, form.encode(pixels)[1]), None, (image.height, image.width)
    )


def _stored_picture(reader: ShardReader, stored: Stored, form_id: str) -> FingerprintedPicture:
    if stored.sizes.frames > 1:
        return _clip_picture(stored.fingerprint, stored.sizes, partial(reader.read_part, stored.position), form_id)
    return FingerprintedPicture(
        stored.fingerprint, partial(_read_still, reader, stored), None, _source_size(stored.sizes)
    )


def _read_still(reader: ShardReader, stored: Stored) -> Pixels:
    content = bytes(reader.read(stored.position))
    if starts_like_image(content) or content.startswith(b"P6\n"):
        return read_image(content)
    return _read_frame(partial(reader.read_part, stored.position), 1, 0)  # a video of one frame


def _clip_picture(mark: bytes | None, sizes: Geometry, read: ReadPart, form_id: str) -> FingerprintedPicture:
    count, size = sizes.frames, _source_size(sizes)
    frame = partial(_read_frame, read, count)
    if count == 1:
        return FingerprintedPicture(mark, partial(frame, 0), None, size)
    numbers = [count * eighth // 8 for eighth in (1, 3, 5, 7)]
    frames = Frames(count, frame, form_id)
    return FingerprintedPicture(mark, lambda: np.concatenate([frame(number) for number in numbers]), frames, size)


def _source_size(sizes: Geometry) -> Size:
    return sizes.source_height, sizes.source_width


def _read_frame(read: ReadPart, count: int, number: int) -> Pixels:
    return read_image(bytes(read_stored_frames(read, count, [number])[0]))
