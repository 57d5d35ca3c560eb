"""What a name says of the labels under it: that they are predictions or a backup, or that there are none to have."""

import posixpath
import re
from collections.abc import Collection
from functools import lru_cache

from kfvision.data.source.beside import left_out
from kfvision.storage import Entry

# Both are narrower than `is_derived`: true labels may well lie in ground_truth/ or with_mask/.
_STRAY_WORD = re.compile(
    r"(?<![a-z])(pred(ict(ion|ed)?)?s?|previews?|visuali[sz]\w+|bak|inference"
    r"|backups?(?![-_ ](?!label|annot|data|of|old|copy|train|val|test)[a-z]))(?![a-z])"  # not a car's backup_camera
)
_SECOND_BEST = re.compile(r"(?<![a-z])(old|copy|results?|outputs?|runs|detections?)(?![a-z])", re.IGNORECASE)
_NEGATIVES = re.compile(
    r"((hard|train|val|valid|test)[-_ ]?)?(backgrounds?|bg|negatives?|neg|empty|no[-_ ]?objects?)"
    r"([-_ ]?(images?|imgs?|samples?|photos?|train|val|valid|test|\d+))?",
    re.IGNORECASE,
)


def is_named_like_negatives(name: str) -> bool:
    """By its whole name: "empty shelves" may be what is to be found."""
    return _NEGATIVES.fullmatch(name) is not None


@lru_cache(maxsize=4096)
def stray_words(path: str) -> int:
    """How often the path says predictions, previews or backup."""
    return len(_STRAY_WORD.findall(path.lower()))


def is_second_best(path: str) -> bool:
    """Whether it is named like an old copy or a model's output. That counts only where another file has its images."""
    return bool(stray_words(path) or _SECOND_BEST.search(path))


def are_strays(label_files: Collection[Entry]) -> bool:
    return all(map(_strayness, label_files))


def without_strays(label_files: Collection[Entry], notes: list[str], usable: Collection[Entry] = ()) -> list[Entry]:
    """Leaves out the folders of predictions and backups, unless all label files, or all `usable` ones, lie in such."""
    least = min(map(_strayness, usable or label_files), default=0)
    if strays := [entry.key for entry in label_files if _strayness(entry) > least]:
        notes.append(left_out("label files in folders of predictions or backups", strays))
    return [entry for entry in label_files if _strayness(entry) <= least]


def _strayness(entry: Entry) -> int:
    return stray_words(posixpath.dirname(entry.key))
