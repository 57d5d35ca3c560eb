"""Which keys a sync looks at, and which it refuses to write."""

import fnmatch
import re
from collections.abc import Callable, Sequence

_DRAFT = re.compile(r"(^|/)\.(kfvision-[0-9a-f-]+|[0-9a-f]{32})\.partial$")


class Selection:
    def __init__(self, include: Sequence[str], exclude: Sequence[str]) -> None:
        self._is_included = _matcher(include) if include else lambda _: True
        self.is_excluded = _matcher(exclude) if exclude else lambda _: False

    def has(self, key: str) -> bool:
        return self._is_included(key) and not self.is_excluded(key) and not _DRAFT.search(key)

    @classmethod
    def of_files(cls, keys: Sequence[str]) -> "Selection":
        selection = cls((), ())
        selection._is_included = frozenset(keys).__contains__
        return selection


def is_plain(key: str) -> bool:
    """Whether it names one place below the target, on a disk as in a bucket."""
    return "\0" not in key and not {"", ".", ".."} & set(key.split("/"))


def _matcher(patterns: Sequence[str]) -> Callable[[str], bool]:
    """A pattern stands for a file, or a folder with all in it. Without a slash inside, it does so at any depth."""
    patterns = [patterns] if isinstance(patterns, str) else patterns
    names = [pattern.removeprefix("./").removesuffix("/") for pattern in patterns]
    starts = [start for name in names for start in ([name.lstrip("/")] if "/" in name else [name, f"*/{name}"])]
    starts += [re.sub(r"(^|/)\*\*/", r"\1", start) for start in starts if "**/" in start]  # also no folder at all
    pattern = re.compile("|".join(fnmatch.translate(start + end) for start in starts for end in ("", "/*")))
    return lambda key: pattern.match(key) is not None
