"""A folder of frames as one video file: a listed entry that stands for its images, and a zip of them as its content."""

import io
import posixpath
import zipfile
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence

from kfvision.frames import in_frame_order, is_frame
from kfvision.identity import content_id
from kfvision.media import VIDEOS
from kfvision.storage import Entry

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


def folder_entry(folder: str, frames: Sequence[Entry]) -> Entry:
    states = sorted((posixpath.basename(frame.key), frame.signature) for frame in frames)
    return Entry(folder, sum(frame.size for frame in frames), _MARK + content_id(states))


def zipped(frames: Iterable[Entry], read: Callable[[list[Entry]], Iterable[bytes]]) -> bytes:
    """The bytes follow from the frames and their order alone, so a renamed folder keeps its key."""
    by_name = {posixpath.basename(frame.key): frame for frame in frames}
    names, file = in_frame_order(by_name), io.BytesIO()
    with zipfile.ZipFile(file, "w") as archive:
        for number, content in enumerate(read([by_name[name] for name in names])):
            archive.writestr(zipfile.ZipInfo(f"{number}.jpg"), content)
    return file.getvalue()
