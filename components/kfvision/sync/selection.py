"""Which keys a sync looks at, and which it refuses to write."""

import fnmatch
import re
from collections.abc import Callable, Sequence

_DRAFT = re.compile(r"(^|/)\.(kfvision-[0-9a-f-]+|[0-9a-f]{32})\.partial$")


def selector(include: Sequence[str], exclude: Sequence[str]) -> Callable[[str], bool]:
    included, excluded = _matcher(include), _matcher(exclude)
    return lambda key: (not include or included(key)) and not (exclude and excluded(key)) and not _DRAFT.search(key)


def is_plain(key: str) -> bool:
    """Whether it names one place below the target, on a disk as in a bucket."""
    return "\0" not in key and not {"", ".", ".."} & set(key.split("/"))


def _matcher(patterns: Sequence[str]) -> Callable[[str], bool]:
    """A pattern stands for a file, or a folder with all in it. Without a slash inside, it does so at any depth."""
    names = [pattern.removeprefix("./").removesuffix("/") for pattern in patterns]
    starts = [start for name in names for start in ([name.lstrip("/")] if "/" in name else [name, f"*/{name}"])]
    pattern = re.compile("|".join(fnmatch.translate(start + end) for start in starts for end in ("", "/*")))
    return lambda key: pattern.match(key) is not None
