"""One folder of a workspace, as gc has listed it. Any file in it may be a user's, or damaged."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from kfvision.errors import InputError
from kfvision.storage import Store
from kfvision.storage.formats import read_record

_LARGE_RECORD_BYTES = 2**20


class File(NamedTuple):
    size: int
    age_s: float
    is_linked: bool  # it is a link, or lies behind one


@contextmanager
def ignoring_bad_content() -> Iterator[None]:
    """Ends the block if a file is not what its name says. A service that fails still raises."""
    with suppress(InputError, OSError, ValueError, LookupError, TypeError, AttributeError, RecursionError):
        yield


@dataclass
class Folder:
    store: Store
    files: dict[str, File]  # only those with a name that kfvision gives here
    _records: dict[tuple[str, str], dict[str, Any]] = field(default_factory=dict)

    @property
    def name(self) -> str:
        return self.store.name

    @property
    def age_s(self) -> float:
        return min(file.age_s for file in self.files.values())

    def has_mark(self, key: str) -> bool:
        return key in self.files and self.files[key].size == 0

    def head(self, key: str, length: int) -> bytes:
        return self.part(key, 0, length)

    def tail(self, key: str, length: int) -> bytes:
        return self.part(key, max(0, self.files[key].size - length), length)

    def part(self, key: str, offset: int, length: int) -> bytes:
        return bytes(self.store.read_range(key, offset, max(0, min(length, self.files[key].size - offset))))

    def record(self, key: str, kind: str) -> dict[str, Any] | None:
        """None unless the file is a sound record of that kind."""
        with ignoring_bad_content():
            if (key, kind) not in self._records:
                if self.files[key].size > _LARGE_RECORD_BYTES and b'"kfvision.' not in self.head(key, 1024):
                    return None  # a user's annotations may be larger than the memory
                self._records[key, kind] = read_record(self.store, key, kind)
            return self._records[key, kind]
        return None

    def text(self, key: str, kind: str, *path: str) -> str | None:
        """The text at that place in a record, if it is there."""
        value: Any = self.record(key, kind)
        for name in path:
            value = value.get(name) if isinstance(value, dict) else None
        return value if isinstance(value, str) else None
