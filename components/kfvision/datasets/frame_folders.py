"""A folder of frames as one video file: a listed entry that stands for its images, and a zip of them as its content."""

import io
import posixpath
import re
import zipfile
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence

from kfvision.identity import content_id
from kfvision.images import UnreadableImage
from kfvision.media import IMAGES, VIDEOS
from kfvision.storage import Entry
from kfvision.videos import in_frame_order

_MARK = "frames:"


def is_frame_folder(entry: Entry) -> bool:
    return entry.signature.startswith(_MARK)


def gather_frames(entries: list[Entry]) -> list[Entry]:
    """Beside video files, images are posters or thumbnails, and are left as they are."""
    if any(VIDEOS.has_suffix(entry.key) for entry in entries):
        return entries
    folders, others = defaultdict[str, list[Entry]](list), list[Entry]()
    for entry in entries:
        folder = posixpath.dirname(entry.key)
        (folders[folder] if folder and is_frame(entry.key) else others).append(entry)
    return sorted([*others, *(folder_entry(folder, frames) for folder, frames in folders.items())])


def is_frame(key: str) -> bool:
    name = posixpath.basename(key)
    return IMAGES.has_suffix(name) and not name.startswith(".") and bool(re.search(r"\d", name))


def folder_entry(folder: str, frames: Sequence[Entry]) -> Entry:
    states = sorted((posixpath.basename(frame.key), frame.signature) for frame in frames)
    return Entry(folder, sum(frame.size for frame in frames), _MARK + content_id(states))


def zipped(frames: Iterable[Entry], read: Callable[[list[Entry]], Iterable[bytes]]) -> bytes:
    """The bytes follow from the frames and their order alone, so a renamed folder keeps its key."""
    by_name = {posixpath.basename(frame.key): frame for frame in frames}
    names, file = in_frame_order(by_name), io.BytesIO()
    patterns = {re.sub(r"\d+([-.]\d+)*", "0", posixpath.splitext(name.lower())[0]): name for name in reversed(names)}
    if len(patterns) > 1:
        first, second = sorted(patterns.values())[:2]
        raise UnreadableImage(f"its frames are not one series ({first}, {second}); keep one in a folder")
    with zipfile.ZipFile(file, "w") as archive:
        for number, content in enumerate(read([by_name[name] for name in names])):
            archive.writestr(zipfile.ZipInfo(str(number)), content)
    return file.getvalue()
