"""Puts the clips of one recording into a group, where their names or folders say which that is."""

import posixpath
import re
from collections import Counter, defaultdict

from kfvision.data.source.beside import is_plain_name
from kfvision.data.source.files import LabelledFile
from kfvision.data.source.splits import split_named
from kfvision.media import VIDEOS

UCF101_CLIP = re.compile(r"(v_.*_g\d+)_c\d+")
_NAMED_CLIPS = (
    re.compile(r"(.+)_[fhul]_[cn]m_np\d+_(fr|ba|le|ri)_(goo|med|bad)_\d+$"),  # HMDB51
    re.compile(r"([\w-]{11})_\d{6}_\d{6}$"),  # Kinetics
    re.compile(r"(.+?)[ _.-]+(clip|scene|seg(ment)?|chunk|part|shot)[ _-]?\d+(?![a-z\d])", re.IGNORECASE),
)
_NO_RECORDING = re.compile(r"clip|(19|20)\d\d")


def clip_name(key: str) -> str:
    """A folder of frames has no extension to lose."""
    name = posixpath.basename(key)
    return posixpath.splitext(name)[0] if VIDEOS.has_suffix(name) else name


def group_by_recording(files: list[LabelledFile]) -> list[LabelledFile]:
    """A group in the labels comes first."""
    recordings = {file.entry: name for file in files if not _has_stated_group(file) and (name := _recording(file))}
    members = defaultdict(list)
    for file in files:
        if file.entry in recordings:
            members[recordings[file.entry]].append(file)
    in_class, groups = Counter(file.label for file in files), {}
    for name, clips in members.items():
        is_ucf101 = UCF101_CLIP.match(clip_name(clips[0].entry.key))
        # A name that all clips of their classes have says what they show, and a group of them could not be split.
        if not is_ucf101 and len(clips) == sum(in_class[label] for label in {clip.label for clip in clips}):
            continue
        # If two folders have a video1_clip1, each numbers its own recordings.
        is_local = not is_ucf101 and len({clip_name(clip.entry.key) for clip in clips}) < len(clips)
        for clip in clips:
            groups[clip.entry] = f"{name} in {posixpath.dirname(clip.entry.key)}" if is_local else name
    return [file._replace(group=groups.get(file.entry, file.group)) for file in files]


def _has_stated_group(file: LabelledFile) -> bool:
    """The group of a clip's augmented versions, CLASS/CLIP, is not: it lies within the recording's."""
    label, _, clip = (file.group or "").partition("/")
    is_of_versions = label == file.label and clip in clip_name(file.entry.key) and clip != _recording(file)
    return bool(file.group) and not is_of_versions


def _recording(file: LabelledFile) -> str | None:
    name, folder = clip_name(file.entry.key), posixpath.basename(posixpath.dirname(file.entry.key))
    if ucf101 := UCF101_CLIP.match(name):
        return ucf101[1]
    stated = [named[1] for pattern in _NAMED_CLIPS if (named := pattern.match(name))]
    if folder and name.startswith(folder) and not name[len(folder) : len(folder) + 1].isalnum():  # as in UCF11
        stated.append(folder)
    return next((one for one in stated if _says_more(one, file.label)), None)


def _says_more(name: str, label: str) -> bool:
    """Than its class, its split, a year, or that it is a video."""
    words = set(_words(name)) - set(_words(label))
    return any(not (_NO_RECORDING.fullmatch(word) or split_named(word) or is_plain_name(word)) for word in words)


def _words(text: str) -> list[str]:
    return re.findall(r"[^\W_]+", text.casefold())
