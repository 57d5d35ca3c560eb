"""Video's label formats: the lists of three public data sets, and then classification's."""

from __future__ import annotations

from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING

from kfvision.data.labels.formats import Format
from kfvision.data.source.beside import left_out
from kfvision.data.source.files import Found, Source
from kfvision.data.source.gifs import is_gif
from kfvision.errors import InputError, option
from kfvision.media.videos import is_frame
from kfvision.tasks.classify.formats import find_files
from kfvision.tasks.video.kinetics import kinetics_files, read_kinetics
from kfvision.tasks.video.recordings import group_by_recording
from kfvision.tasks.video.split_lists import hmdb51_files, read_hmdb51, read_ucf101, ucf101_files

if TYPE_CHECKING:
    from kfvision.tasks.video.task import VideoData


def find_videos(source: Source, keys: VideoData) -> Found:
    if keys.fold != 1 and not ucf101_files(source) and not hmdb51_files(source):
        raise InputError(
            f"data.fold is for the lists of UCF101 or HMDB51, and there are none. Give {option('data.fold', 1)}"
        )
    formats = [
        Format("kinetics", partial(kinetics_files, keys=keys), partial(read_kinetics, keys=keys)),
        Format("ucf101", ucf101_files, partial(read_ucf101, keys=keys), is_last_resort=True),
        Format("hmdb51", hmdb51_files, partial(read_hmdb51, keys=keys), is_last_resort=True),
    ]
    found = find_files(source, keys, formats)
    if any(map(is_gif, found.missing)):
        source = replace(source, lists_gifs=True)
        found = find_files(source, keys, formats)
    if keys.group_column not in ("none", "None"):
        found.files = group_by_recording(found.files)

    videos = set(source.media)
    others = [entry.key for entry in source.entries if entry not in videos]
    if gifs := list(filter(is_gif, others)):
        remedy = "To train on them too, list them with the videos in a label file."
        found.notes.append(f"{left_out('GIFs that seem to be previews', gifs)} {remedy}")
    if frames := [key for key in others if is_frame(key) and not is_gif(key)]:
        found.notes.append(
            f"{left_out('images', frames)} Folders of frames are read only where there is no video file."
        )
    return found
